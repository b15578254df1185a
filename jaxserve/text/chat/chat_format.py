"""From a conversation to its prompt, and to the structure that its reply must have."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxserve.errors import RequestError
from jaxserve.request import CallStart, Channels, Grammar, Structure
from jaxserve.text.chat.prompt import Chat, FittedTemplate, mended
from jaxserve.text.chat.reasoning import find_thoughts
from jaxserve.text.chat.template import ChatTemplate
from jaxserve.text.chat.tools.call_format import Message, ToolUse
from jaxserve.text.chat.tools.call_grammar import CallGrammars
from jaxserve.text.chat.tools.call_parser import CallParser
from jaxserve.text.chat.tools.harmony_format import HarmonyFormat
from jaxserve.text.chat.tools.json_formats import JsonFormat
from jaxserve.text.grammar.checker import GrammarChecker
from jaxserve.text.grammar.schemas.json_grammar import JsonAnswer
from jaxserve.text.tokenizer.tokenizer import Tokenizer


class ChatFormat:
    """`tool_template` is one that a checkpoint keeps for conversations with tools."""

    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        checker: GrammarChecker,
        tool_template: ChatTemplate | None = None,
    ) -> None:
        self.template = template
        self._tokenizer = tokenizer
        self._checker = checker
        self._plain = self._with_tools = FittedTemplate(template, tokenizer)
        if tool_template and (for_tools := FittedTemplate(tool_template, tokenizer)).native:
            self._with_tools = for_tools
        self.call_format = self._with_tools.native or JsonFormat(tokenizer.added_token_id)
        self._channels = None
        if isinstance(form := self.call_format, HarmonyFormat):
            start, channel, message, end = (form.token_ids[word] for word in form.words[:4])
            self._channels = Channels(start, channel, message, end)
        self.thoughts = find_thoughts(tokenizer, is_harmony=bool(self._channels))

    def encode(self, chat: Chat, window: int | None, *, trusts_special_tokens: bool) -> list[int]:
        chat = chat if trusts_special_tokens else self._quoted(chat, window)

        def prompt_of(template: FittedTemplate) -> str:
            if trusts_special_tokens:
                return template.prompt(chat, template.plain)
            return template.guarded.prompt(functools.partial(template.prompt, chat), window)

        chosen = self._with_tools if chat.tools else self._plain
        try:
            prompt = prompt_of(chosen)
        except RequestError:  # Hermes's template for tools wants every description, for one
            if chosen is self._plain or type(self.call_format) is not JsonFormat:
                raise
            prompt = prompt_of(self._plain)
        return self._tokenizer.encode(
            prompt, add_special_tokens=chat.add_special_tokens, param="messages", window=window
        )

    def _quoted(self, chat: Chat, window: int | None) -> Chat:
        """With every special token as text, but for the think tags of a reply that is begun."""
        tokenizer, messages = self._tokenizer, [*map(_with_runs_joined, chat.messages)]
        shown = (each["content"] for each in messages if each["role"] in ("user", "tool"))
        tokenizer.check_length(sum(map(_length, shown)), "messages", window)
        given: Any = [messages, chat.tools, chat.variables]
        strings = {*_strings(given)}
        if any(map(tokenizer.quoting.has_quotes, strings)):
            raise RequestError("messages", "hold a placeholder of this server's own")
        texts = [*filter(tokenizer.quoting.may_hold_token, strings)]
        tokenizer.check_length(sum(map(len, texts)), "messages", None)
        quoted = zip(texts, tokenizer.quoting.quoted([*map(mended, texts)]), strict=True)
        changes = {old: new for old, new in quoted if old != new}
        messages, tools, variables = _changed(given, changes) if changes else given
        if chat.continues and self.thoughts and not self._channels:
            for tag in self.thoughts.tags[:2]:
                if isinstance(text := messages[-1]["content"], str):
                    text = text.replace(tokenizer.quoting.placeholder(tag), tag)
                    messages[-1] = {**messages[-1], "content": text}
        return chat._replace(messages=messages, tools=tools, variables=variables)

    def answer(
        self, content: Grammar | JsonAnswer | None, use: ToolUse | None, continues: bool = False
    ) -> Structure:
        """`content` is the grammar of an answer that is not tool calls. This may take seconds."""
        structure = self._checker.structure(content)  # first, so that its own field gets the blame
        form = self.call_format.continuing() if continues else self.call_format
        grammars = CallGrammars(form)
        if use:
            write = functools.partial(grammars.answer, use, structure.grammar)
            start = CallStart(
                sorted(form.starts(use.tools)), bool(content) or not form.follows_text
            )
            structure = self._checker.written("tools", write)._replace(
                needs_answer=bool(content) or use.choice == "required",
                visible_ids=frozenset(() if self._channels else form.token_ids.values()),
                call_start=None if use.choice == "none" else start,
            )
        elif self._channels and (grammar := structure.grammar):
            structure = self._checker.written(
                grammar.param, functools.partial(grammars.framed, grammar)
            )
        channels = self._channels and self._channels._replace(is_in_header=not continues)
        return structure._replace(channels=channels)

    def with_thinking(
        self, answer: Structure, prompt_ids: Sequence[int], budget: int | None, begun: str = ""
    ) -> Structure:
        """`begun` is the text that the reply goes on from."""
        thoughts, form = self.thoughts, self.call_format
        if thoughts and thoughts.tags.may_recur:
            answer = answer._replace(late_thinking=thoughts.closed)
        thinking = thoughts and thoughts.after(prompt_ids, self._tokenizer)
        if not (thoughts and thinking) or (answer.channels and not answer.channels.is_in_header):
            return answer
        call_id = (
            form.token_ids.get(form.tags[-1]) if answer.call_start and not answer.channels else None
        )
        is_open = thinking.is_open or thoughts.is_open_in(begun)
        return answer._replace(
            thinking=thinking._replace(is_open=is_open, budget=budget, call_id=call_id)
        )

    def call_parsers(self, use: ToolUse, start: CallStart, count: int) -> list[CallParser]:
        """One for each choice."""
        readers = {tool.name: self.call_format.reader(tool) for tool in use.tools}
        return [CallParser(self.call_format, readers, start) for _ in range(count)]


def _with_runs_joined(message: Message) -> Message:
    """A template writes neighbouring texts end to end, where two halves could make a token."""
    if not isinstance(message["content"], list):
        return message
    parts: list[Any] = []
    for is_text, run in itertools.groupby(message["content"], lambda part: "text" in part):
        same = [*run]
        parts += [{"type": "text", "text": "".join(p["text"] for p in same)}] if is_text else same
    return {**message, "content": parts}


def _length(content: Any) -> int:
    return (
        len(content) if isinstance(content, str) else sum(len(p.get("text", "")) for p in content)
    )


def _strings(value: Any) -> Iterator[str]:
    """Keys too."""
    pending = [value]
    while pending:
        if isinstance(part := pending.pop(), str):
            yield part
        elif isinstance(part, dict):
            pending += [*part, *part.values()]
        elif isinstance(part, list | tuple):
            pending += part


def _changed(value: Any, changes: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {changes.get(key, key): _changed(each, changes) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_changed(each, changes) for each in value]
    return changes.get(value, value) if isinstance(value, str) else value
