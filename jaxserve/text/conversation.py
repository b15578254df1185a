"""From a conversation to its prompt, and to the structure that its reply must have."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxserve.request import Grammar, Structure, Thinking
from jaxserve.text.chat_template import ChatTemplate
from jaxserve.text.grammar import GrammarCompiler
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.text.tools.call_format import CLOSE_TAG, OPEN_TAG
from jaxserve.text.tools.call_grammar import CallGrammars, ToolUse
from jaxserve.text.tools.call_parser import CallParser
from jaxserve.text.tools.json_format import JsonFormat
from jaxserve.text.tools.prompting import Message, native_format, spell_out_tools

THINK_TAGS = ("<think>", "</think>")


class ChatFormat:
    def __init__(
        self, template: ChatTemplate, tokenizer: Tokenizer, compiler: GrammarCompiler
    ) -> None:
        self.template = template
        self._tokenizer = tokenizer
        self._compiler = compiler
        open_id, close_id = map(tokenizer.token_id, THINK_TAGS)
        self.think_ids = None if open_id is None or close_id is None else (open_id, close_id)
        self._native = native_format(template)
        self._call_format = self._native or JsonFormat()
        self._call_grammars = CallGrammars(self._call_format, tokenizer, compiler)

    def render(
        self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], **options: Any
    ) -> str:
        if self._native:
            return self.template.render(messages, tools=tools or None, **options)
        return self.template.render(spell_out_tools(messages, tools), **options)

    def structure(
        self,
        prompt_ids: Sequence[int],
        content: Grammar | None,
        use: ToolUse | None,
        thinking_budget: int | None,
    ) -> Structure:
        """`content` is the grammar of an answer that is not tool calls."""
        structure = self._compiler.structure(content)  # first, so that its own field gets the blame
        call_id = None
        if use:
            structure = self._compiler.structure(self._call_grammars.answer(use, content))
            tags = [self._tokenizer.added_token_id(tag) for tag in (OPEN_TAG, CLOSE_TAG)]
            call_id = None if use.choice == "none" else tags[0]
            structure = structure._replace(
                needs_answer=bool(content) or use.choice == "required",
                visible_ids=frozenset(tag for tag in tags if tag is not None),
            )
        return structure._replace(thinking=self._thinking(prompt_ids, thinking_budget, call_id))

    def call_parser(self, use: ToolUse, content: Grammar | None) -> CallParser:
        tools = {tool.name: tool for tool in use.tools}
        return CallParser(self._call_format, tools, calls_or_content=content is not None)

    def _thinking(
        self, prompt_ids: Sequence[int], budget: int | None, call_id: int | None
    ) -> Thinking | None:
        """Only the prompt's end counts, so a tag that a user quotes changes nothing."""
        words = (i for i in reversed(prompt_ids) if self._tokenizer.token_bytes(i).strip())
        last = next(words, None)
        if self.think_ids is None or last == self.think_ids[1]:
            return None
        return Thinking(*self.think_ids, last == self.think_ids[0], budget, call_id)
