"""From a conversation to its prompt, and to the structure that its reply must have."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from jaxserve.request import Grammar, Structure, Thinking
from jaxserve.text.chat_template import ChatTemplate
from jaxserve.text.grammar_checker import GrammarChecker
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.text.tools.call_format import CLOSE_TAG, OPEN_TAG
from jaxserve.text.tools.call_grammar import CallGrammars, ToolUse
from jaxserve.text.tools.call_parser import CallParser
from jaxserve.text.tools.json_format import JsonFormat
from jaxserve.text.tools.prompting import Message, native_format, spell_out_tools

THINK_TAGS = ("<think>", "</think>")


class ChatFormat:
    def __init__(
        self, template: ChatTemplate, tokenizer: Tokenizer, checker: GrammarChecker
    ) -> None:
        self.template = template
        self._tokenizer = tokenizer
        self._checker = checker
        open_id, close_id = map(tokenizer.token_id, THINK_TAGS)
        self.think_ids = None if open_id is None or close_id is None else (open_id, close_id)
        self._native = native_format(template)
        self._call_format = self._native or JsonFormat()
        self._call_grammars = CallGrammars(self._call_format, tokenizer)

    def render(
        self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], **options: Any
    ) -> str:
        if self._native:
            return self.template.render(messages, tools=tools or None, **options)
        return self.template.render(spell_out_tools(messages, tools), **options)

    def answer(self, content: Grammar | None, use: ToolUse | None) -> Structure:
        """`content` is the grammar of an answer that is not tool calls. This may take seconds."""
        structure = self._checker.structure(content)  # first, so that its own field gets the blame
        if not use:
            return structure
        write = functools.partial(self._call_grammars.answer, use, structure.grammar)
        tags = [self._tokenizer.added_token_id(tag) for tag in (OPEN_TAG, CLOSE_TAG)]
        return self._checker.written("tools", write)._replace(
            needs_answer=bool(content) or use.choice == "required",
            visible_ids=frozenset(tag for tag in tags if tag is not None),
        )

    def with_thinking(
        self, answer: Structure, prompt_ids: Sequence[int], use: ToolUse | None, budget: int | None
    ) -> Structure:
        """Only the prompt's end counts, so a tag that a user quotes changes nothing."""
        words = (i for i in reversed(prompt_ids) if self._tokenizer.token_bytes(i).strip())
        last = next(words, None)
        if self.think_ids is None or last == self.think_ids[1]:
            return answer
        may_call = use and use.choice != "none"
        call_id = self._tokenizer.added_token_id(OPEN_TAG) if may_call else None
        thinking = Thinking(*self.think_ids, last == self.think_ids[0], budget, call_id)
        return answer._replace(thinking=thinking)

    def call_parser(self, use: ToolUse, *, has_grammar: bool = False) -> CallParser:
        """`has_grammar` is for an answer that is either calls or a match of another grammar."""
        tools = {tool.name: tool for tool in use.tools}
        return CallParser(self._call_format, tools, calls_or_content=has_grammar)
