"""Turn a conversation into its prompt, and into the structure that its reply must have."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxserve.errors import RequestError
from jaxserve.request import CallStart, Channels, Grammar, Structure
from jaxserve.text.chat.prompt import AdaptedTemplate, Chat, fix_surrogates
from jaxserve.text.chat.reasoning import find_reasoning_format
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
    """One model's chat conventions: its templates, tool call format and reasoning tags.

    `tool_template` is a second template, which some checkpoints keep for conversations with tools.
    """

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
        self._plain = self._with_tools = AdaptedTemplate(template, tokenizer)
        if tool_template and (for_tools := AdaptedTemplate(tool_template, tokenizer)).native:
            self._with_tools = for_tools
        self.call_format = self._with_tools.native or JsonFormat(tokenizer.added_token_id)
        self._channels = None
        if isinstance(harmony := self.call_format, HarmonyFormat):
            start, channel, message, end = (harmony.token_ids[word] for word in harmony.words[:4])
            self._channels = Channels(start, channel, message, end)
        self.thoughts = find_reasoning_format(
            tokenizer, is_harmony=bool(self._channels), lead=self.call_format.before_thinking
        )

    def encode(
        self,
        chat: Chat,
        window: int | None,
        *,
        trusts_special_tokens: bool,
        amend: Callable[[str], str] = str,
    ) -> list[int]:
        """Render a chat, `amend` the text, and tokenize it.

        A client's special tokens stay text unless trusted.
        """
        chat = chat if trusts_special_tokens else self._quoted(chat, window)

        def prompt_of(template: AdaptedTemplate) -> str:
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
            amend(prompt),
            add_special_tokens=chat.add_special_tokens,
            param="messages",
            window=window,
        )

    def _quoted(self, chat: Chat, window: int | None) -> Chat:
        """Quote every special token in the chat, except the think tags of a continued reply."""
        tokenizer, messages = self._tokenizer, [*map(_with_texts_joined, chat.messages)]
        contents = (each["content"] for each in messages if each["role"] in ("user", "tool"))
        tokenizer.check_length(sum(map(_length, contents)), "messages", window)
        client_values: Any = [messages, chat.tools, chat.variables]
        strings = {*_strings(client_values)}
        if any(map(tokenizer.quoting.has_quotes, strings)):
            raise RequestError("messages", "hold a placeholder of this server's own")
        texts = [*filter(tokenizer.quoting.may_hold_token, strings)]
        tokenizer.check_length(sum(map(len, texts)), "messages", None)
        quoted = zip(texts, tokenizer.quoting.quoted([*map(fix_surrogates, texts)]), strict=True)
        changes = {old: new for old, new in quoted if old != new}
        messages, tools, variables = (
            _with_strings_replaced(client_values, changes) if changes else client_values
        )
        if chat.continues and self.thoughts and not self._channels:
            for tag in self.thoughts.tags[:2]:
                if isinstance(text := messages[-1]["content"], str):
                    text = text.replace(tokenizer.quoting.placeholder(tag), tag)
                    messages[-1] = {**messages[-1], "content": text}
        return chat._replace(messages=messages, tools=tools, variables=variables)

    def answer(
        self, content: Grammar | JsonAnswer | None, use: ToolUse | None, continues: bool = False
    ) -> Structure:
        """Build the structure of a reply's answer, with its grammar. This may take seconds.

        `content` is the grammar of an answer that is not tool calls.
        """
        structure = self._checker.structure(content)  # first, so that its own field gets the blame
        call_format = self.call_format.continuing() if continues else self.call_format
        grammars = CallGrammars(call_format)
        if use:
            write = functools.partial(grammars.answer, use, structure.grammar)
            start = CallStart(
                sorted(call_format.starts(use.tools)), bool(content) or not call_format.follows_text
            )
            structure = self._checker.written("tools", write)._replace(
                needs_answer=bool(content) or use.choice == "required",
                visible_ids=frozenset(() if self._channels else call_format.token_ids.values()),
                call_start=None if use.choice == "none" else start,
            )
        elif self._channels and (grammar := structure.grammar):
            structure = self._checker.written(
                grammar.param, functools.partial(grammars.framed, grammar)
            )
        channels = self._channels and self._channels._replace(is_in_header=not continues)
        return structure._replace(channels=channels)

    def with_thinking(
        self,
        answer: Structure,
        prompt_ids: Sequence[int],
        budget: int | None,
        continued_text: str = "",
    ) -> Structure:
        """Add the reasoning block, if the reply may have one, to an answer's structure."""
        thoughts, call_format = self.thoughts, self.call_format
        if thoughts and thoughts.tags.may_recur:
            answer = answer._replace(late_thinking=thoughts.closed)
        thinking = thoughts and thoughts.after(prompt_ids, self._tokenizer)
        if not (thoughts and thinking) or (answer.channels and not answer.channels.is_in_header):
            return answer
        call_id = (
            call_format.token_ids.get(call_format.tags[-1])
            if answer.call_start and not answer.channels
            else None
        )
        is_open = thinking.is_open or thoughts.is_open_in(continued_text)
        return answer._replace(
            thinking=thinking._replace(is_open=is_open, budget=budget, call_id=call_id)
        )

    def call_parsers(self, use: ToolUse, start: CallStart, count: int) -> list[CallParser]:
        """Make a tool call parser for each of `count` choices."""
        readers = {tool.name: self.call_format.reader(tool) for tool in use.tools}
        return [CallParser(self.call_format, readers, start) for _ in range(count)]


def _with_texts_joined(message: Message) -> Message:
    """Join adjacent text parts, so that a special token that is split across two is quoted."""
    if not isinstance(message["content"], list):
        return message
    parts: list[Any] = []
    for is_text, run in itertools.groupby(message["content"], lambda part: "text" in part):
        run_parts = [*run]
        parts += (
            [{"type": "text", "text": "".join(p["text"] for p in run_parts)}]
            if is_text
            else run_parts
        )
    return {**message, "content": parts}


def _length(content: Any) -> int:
    return (
        len(content) if isinstance(content, str) else sum(len(p.get("text", "")) for p in content)
    )


def _strings(value: Any) -> Iterator[str]:
    """Every string in a JSON value, keys included."""
    pending = [value]
    while pending:
        if isinstance(part := pending.pop(), str):
            yield part
        elif isinstance(part, dict):
            pending += [*part, *part.values()]
        elif isinstance(part, list | tuple):
            pending += part


def _with_strings_replaced(value: Any, changes: Mapping[str, str]) -> Any:
    """Copy a JSON value, replacing each string or key that is in `changes`."""
    if isinstance(value, dict):
        return {
            changes.get(key, key): _with_strings_replaced(item, changes)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_with_strings_replaced(item, changes) for item in value]
    return changes.get(value, value) if isinstance(value, str) else value
