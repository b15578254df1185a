"""From a conversation to its prompt, and to the structure that its reply must have."""

import functools
import itertools
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxserve.errors import RequestError
from jaxserve.request import CallStart, Grammar, Structure, Thinking
from jaxserve.text.chat_template import ChatTemplate
from jaxserve.text.grammar_checker import GrammarChecker
from jaxserve.text.history import render_whole
from jaxserve.text.schemas.answers import JsonAnswer
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.text.tools.call_format import CLOSE_TAG, OPEN_TAG
from jaxserve.text.tools.call_grammar import CallGrammars, ToolUse
from jaxserve.text.tools.call_parser import CallParser
from jaxserve.text.tools.json_format import JsonFormat
from jaxserve.text.tools.prompting import Message, joined, native_format, spell_out_tools

THINK_TAGS = ("<think>", "</think>")
_NO_THOUGHT = "<think>\n\n</think>\n\n"


class Chat(NamedTuple):
    """What a prompt is made from."""

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]]
    variables: Mapping[str, Any]  # of the template
    add_generation_prompt: bool = True
    add_special_tokens: bool = False
    continues: bool = False  # the reply goes on from the last message's text

    @property
    def ends_in_thought(self) -> bool:
        text = str(self.messages[-1]["content"]) if self.continues else ""
        return text.rfind(THINK_TAGS[0]) > text.rfind(THINK_TAGS[1])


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

    def encode(self, chat: Chat, window: int | None, *, trusts_special_tokens: bool) -> list[int]:
        def render(messages: Sequence[Message]) -> str:
            return self.template.render(
                messages,
                tools=chat.tools if self._native and chat.tools else None,
                add_generation_prompt=chat.add_generation_prompt,
                variables=chat.variables,
            )

        messages = chat.messages if trusts_special_tokens else self._quoted(chat.messages, window)
        if not self._native:
            messages = spell_out_tools(messages, chat.tools)
        prompt = (_continued if chat.continues else render_whole)(render, messages)
        return self._tokenizer.encode(
            _mended(prompt),
            add_special_tokens=chat.add_special_tokens,
            param="messages",
            window=window,
        )

    def _quoted(self, messages: Sequence[Message], window: int | None) -> list[Message]:
        """With the special tokens of users and tools as text."""
        copies = [dict(message) for message in messages]
        places: list[tuple[dict[str, Any], str]] = []
        for message in (each for each in copies if each["role"] in ("user", "tool")):
            places += [(message, key) for key, value in message.items() if isinstance(value, str)]
            if isinstance(message["content"], list):
                message["content"] = _with_runs_joined(message["content"])
                places += [(part, "text") for part in message["content"] if "text" in part]
        texts = [holder[key] for holder, key in places]
        shown = (len(holder[key]) for holder, key in places if key in ("content", "text"))
        self._tokenizer.check_length(sum(shown), "messages", window)
        self._tokenizer.check_length(sum(map(len, texts)), "messages", None)
        quoted = self._tokenizer.quoting.quoted([*map(_mended, texts)])
        for (holder, key), text in zip(places, quoted, strict=True):
            holder[key] = text
        return [*copies]

    def answer(self, content: Grammar | JsonAnswer | None, use: ToolUse | None) -> Structure:
        """`content` is the grammar of an answer that is not tool calls. This may take seconds."""
        structure = self._checker.structure(content)  # first, so that its own field gets the blame
        if not use:
            return structure
        write = functools.partial(self._call_grammars.answer, use, structure.grammar)
        tags = [self._tokenizer.added_token_id(tag) for tag in (OPEN_TAG, CLOSE_TAG)]
        return self._checker.written("tools", write)._replace(
            needs_answer=bool(content) or use.choice == "required",
            visible_ids=frozenset(tag for tag in tags if tag is not None),
            call_start=None if use.choice == "none" else CallStart(OPEN_TAG, bool(content)),
        )

    def with_thinking(
        self,
        answer: Structure,
        prompt_ids: Sequence[int],
        budget: int | None,
        is_open: bool = False,
    ) -> Structure:
        """Only the prompt's end counts, so a tag that a user quotes changes nothing."""
        words = (i for i in reversed(prompt_ids) if self._tokenizer.token_bytes(i).strip())
        last = next(words, None)
        if self.think_ids is None or last == self.think_ids[1]:
            return answer
        call_id = self._tokenizer.added_token_id(OPEN_TAG) if answer.call_start else None
        thinking = Thinking(*self.think_ids, is_open or last == self.think_ids[0], budget, call_id)
        return answer._replace(thinking=thinking)

    def call_parsers(self, use: ToolUse, start: CallStart, count: int) -> list[CallParser]:
        """One for each choice."""
        readers = {tool.name: self._call_format.reader(tool) for tool in use.tools}
        return [CallParser(self._call_format, readers, start) for _ in range(count)]


def _continued(render: Callable[[Sequence[Message]], str], messages: Sequence[Message]) -> str:
    """The prompt up to the end of the last message's text."""
    *earlier, last = messages
    mark = secrets.token_hex(8)
    # The space shows whether the template trims, as it would have trimmed the text's own end.
    last = {**last, "content": joined([last["content"], f"{mark} "], "")}
    prompt, found, rest = render_whole(render, [*earlier, last]).rpartition(mark)
    if not found:
        raise RequestError("continue_final_message", "the chat template leaves that message out")
    if isinstance(text := messages[-1]["content"], str) and text.startswith(THINK_TAGS[0]):
        before, empty, own = prompt.rpartition(_NO_THOUGHT + THINK_TAGS[0])
        if empty and (THINK_TAGS[0] + own).strip() == text.strip():  # the template's own block
            prompt = before + THINK_TAGS[0] + own
    return prompt if rest.startswith(" ") or not text else prompt.rstrip()


def _with_runs_joined(parts: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """A template writes neighbouring texts end to end, where two halves could make a token."""
    result: list[dict[str, Any]] = []
    for is_text, run in itertools.groupby(parts, lambda part: "text" in part):
        if is_text:
            result.append({"type": "text", "text": "".join(part["text"] for part in run)})
        else:
            result += map(dict, run)
    return result


def _mended(text: str) -> str:
    """With U+FFFD for the half of a surrogate pair that a client's cut has left."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
