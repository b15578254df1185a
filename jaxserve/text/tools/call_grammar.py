"""The grammar of an answer when there are tools: text, calls, or a choice between them."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from jaxserve.errors import RequestError
from jaxserve.request import Grammar
from jaxserve.text.grammar import ANY_TEXT, check_width, literal
from jaxserve.text.grammar_compiler import GrammarCompiler
from jaxserve.text.schemas.alternatives import Schema
from jaxserve.text.schemas.rewriting import enforced
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.text.tools.call_format import CLOSE_TAG, OPEN_TAG, CallFormat, Tool


class ToolUse(NamedTuple):
    """A named function is `required`, with that tool alone and no parallel calls."""

    tools: Sequence[Tool]
    choice: Literal["none", "auto", "required"]
    is_parallel: bool


class CallGrammars:
    """It is sent to the sandbox, and writes its grammars there."""

    def __init__(self, call_format: CallFormat, tokenizer: Tokenizer) -> None:
        self._format = call_format
        # No grammar can spell an added token, and a tag that is not one has to be spelt.
        self._open, self._close = (
            literal(tag)
            if (token_id := tokenizer.added_token_id(tag)) is None
            else f"<[{token_id}]>"
            for tag in (OPEN_TAG, CLOSE_TAG)
        )

    def answer(self, use: ToolUse, content: Grammar | None, compiler: GrammarCompiler) -> Grammar:
        """`content` is what the answer must be if it is not calls."""
        if use.choice == "none":
            lark = "\n".join(["start: TEXT", *self._text_rules()])
            return content or compiler.checked(Grammar("tools", lark))
        tools = [self._held(tool, use, compiler) for tool in use.tools]
        try:
            return self._with_calls(use._replace(tools=tools), content, compiler)
        except RequestError:
            if use.choice != "required" or all(tool.is_strict for tool in tools):
                raise
        # Keys in any order take many symbols, and llguidance has 16 bits for those of all tools.
        tools = [tool._replace(keeps_order=True) for tool in tools]
        return self._with_calls(use._replace(tools=tools), content, compiler)

    def _with_calls(
        self, use: ToolUse, content: Grammar | None, compiler: GrammarCompiler
    ) -> Grammar:
        more = f"(SPACE? {self._open} call)* SPACE?" if use.is_parallel else ""
        options = [f"SPACE? {self._open} calls"]
        lines = [f"calls: call {more}", "SPACE: /\\n\\n?/", *self._call_rules(use)]
        if use.choice == "auto" and content:
            if content.is_exact:  # it could spell a call, which JSON cannot
                raise RequestError(content.param, "with tool_choice auto, it must be JSON")
            options.append("@content")
        elif use.choice == "auto" and self._open == literal(OPEN_TAG):
            options = ["TEXT", "opening calls"]
            lines += [f"opening[lazy]: {ANY_TEXT} {self._open}", *self._text_rules()]
        elif use.choice == "auto":
            options = [f"TEXT? ({self._open} calls)?"]
            lines += self._text_rules()
        lark = "\n".join([f"start: {' | '.join(options)}", *lines])
        if content and "@content" in options:
            parts = (("content", content.lark),)
            return compiler.checked(content._replace(param="tools", lark=lark, parts=parts))
        return compiler.checked(Grammar("tools", lark))

    def _text_rules(self) -> list[str]:
        return [f"TEXT: {ANY_TEXT} & ~/(?s:.*)<\\/?tool_call>(?s:.*)/"]

    def _call_rules(self, use: ToolUse) -> list[str]:
        form, options, lines = self._format, [], []
        for index, tool in enumerate(use.tools):
            rule = f"arguments_{index}"
            options.append(f"{literal(form.before_name + tool.name + form.after_name)} {rule}")
            if tool.parameters:
                lines += form.argument_rules(rule, tool)
            else:
                lines.append(f"{rule}: {literal(form.no_arguments)}")
        return [f"call: ({' | '.join(options)}) {literal(form.ending)} {self._close}", *lines]

    def _held(self, tool: Tool, use: ToolUse, compiler: GrammarCompiler) -> Tool:
        """The tool with the rewritten parameters that its calls must fit, or none if it takes none.

        A model that is made to call is held to the schema too, as far as that can be done.
        """

        def compiled(parameters: Schema) -> Tool:
            own = tool._replace(parameters=parameters)
            lines = self._format.argument_rules("arguments", own)
            compiler.compile(Grammar("tools", "\n".join(["start: arguments", *lines])))
            return own

        if tool.takes_nothing:
            return Tool(tool.name, {})
        if tool.is_strict or use.choice == "required":
            try:
                check_width("tools", tool.parameters)
                return enforced(tool.parameters, tool.policy, compiled)
            except RequestError as error:  # if it is not strict, it is too large or has no value
                if tool.is_strict:
                    reason = f"the parameters of {tool.name}: {error.reason}"
                    raise RequestError("tools", reason) from error
        return Tool(tool.name, {"$defs": {}})
