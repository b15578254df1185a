"""The grammar of an answer when there are tools: text, calls, or a choice between them."""

from jaxserve.errors import RequestError
from jaxserve.request import Grammar
from jaxserve.text.chat.tools.call_format import CallFormat, Tool, ToolUse
from jaxserve.text.grammar.compiler import GrammarCompiler
from jaxserve.text.grammar.lark_writer import check_width, literal
from jaxserve.text.grammar.schemas.rewriting import enforced
from jaxserve.text.grammar.schemas.unions import Schema


class CallGrammars:
    """Writes the answer grammars of one call format. It is pickled, and runs in the sandbox."""

    def __init__(self, call_format: CallFormat) -> None:
        self._format = call_format

    def framed(self, content: Grammar, compiler: GrammarCompiler) -> Grammar:
        """The grammar of an answer that has this content, and no calls."""
        lines = self._format.framed("@content")
        return content if lines == ["start: @content"] else _checked(lines, content, compiler)

    def answer(self, use: ToolUse, content: Grammar | None, compiler: GrammarCompiler) -> Grammar:
        """The grammar of an answer with tools. `content` is what it must be if it is not calls."""
        if use.choice == "none":
            if content:
                return self.framed(content, compiler)
            return _checked([*self._format.framed("TEXT"), self._text_rule(use)], None, compiler)
        tools = [self._constrained(tool, use, compiler) for tool in use.tools]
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
        call_format, is_auto, options = self._format, use.choice == "auto", []
        if is_auto and content and content.is_exact:  # it could spell a call, which JSON cannot
            raise RequestError(content.param, "with tool_choice auto, it must be JSON")
        lines = [*call_format.answer_rules(use, bool(content)), self._text_rule(use)]
        for index, tool in enumerate(use.tools):
            options.append(call_format.call_rule(tool.name, rule := f"arguments_{index}"))
            if tool.parameters:
                lines += call_format.argument_rules(rule, tool)
            else:
                lines.append(f"{rule}: {literal(call_format.no_arguments)}")
        lines.append(f"call: {' | '.join(options)}")
        return _checked(lines, content if is_auto else None, compiler, "tools")

    def _text_rule(self, use: ToolUse) -> str:
        return f"TEXT: {self._format.text_rule(use.tools)}"

    def _constrained(self, tool: Tool, use: ToolUse, compiler: GrammarCompiler) -> Tool:
        """The tool with the rewritten parameters that its calls must fit; empty if it takes none.

        A strict tool is held to its schema. So is any tool of a required call, as far as possible.
        """

        def compiled(parameters: Schema) -> Tool:
            constrained = tool._replace(parameters=parameters)
            lines = self._format.argument_rules("arguments", constrained)
            compiler.compile(Grammar("tools", "\n".join(["start: arguments", *lines])))
            return constrained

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


def _checked(
    lines: list[str], content: Grammar | None, compiler: GrammarCompiler, param: str | None = None
) -> Grammar:
    lark = "\n".join(lines)
    if not content:
        return compiler.checked(Grammar("tools", lark))
    parts = (("content", content.lark),)
    return compiler.checked(content._replace(param=param or content.param, lark=lark, parts=parts))
