"""From a conversation to its prompt, and to the structure that its reply must have."""

import functools
import itertools
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxserve.errors import RequestError
from jaxserve.request import CallStart, Channels, Grammar, Structure
from jaxserve.text.chat_template import ChatTemplate
from jaxserve.text.grammar_checker import GrammarChecker
from jaxserve.text.history import render_whole
from jaxserve.text.schemas.answers import JsonAnswer
from jaxserve.text.thoughts import THINK, find_thoughts
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.text.tools.call_format import CallFormat, Message, ToolUse
from jaxserve.text.tools.call_grammar import CallGrammars
from jaxserve.text.tools.call_parser import CallParser
from jaxserve.text.tools.harmony_format import HarmonyFormat
from jaxserve.text.tools.json_format import JsonFormat
from jaxserve.text.tools.prompting import joined, native_format, spell_out_tools, with_calls_as_text

_NO_THOUGHT = "<think>\n\n</think>\n\n"


class Chat(NamedTuple):
    """What a prompt is made from."""

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]]
    variables: Mapping[str, Any]  # of the template
    add_generation_prompt: bool = True
    add_special_tokens: bool = False
    continues: bool = False  # the reply goes on from the last message's text
    images: Sequence[tuple[str, str]] = ()  # the URL and the `detail` of each image part

    @property
    def begun(self) -> str:
        return str(self.messages[-1]["content"]) if self.continues else ""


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
        self._plain = self._with_tools = template, native_format(template, tokenizer)
        if tool_template and (native := native_format(tool_template, tokenizer)):
            self._with_tools = tool_template, native
        self.call_format = self._with_tools[1] or JsonFormat(tokenizer.added_token_id)
        self._channels = None
        if isinstance(form := self.call_format, HarmonyFormat):
            start, channel, message, end = (form.token_ids[word] for word in form.words[:4])
            self._channels = Channels(start, channel, message, end)
        self.thoughts = find_thoughts(tokenizer, is_harmony=bool(self._channels))

    def encode(self, chat: Chat, window: int | None, *, trusts_special_tokens: bool) -> list[int]:
        messages = chat.messages if trusts_special_tokens else self._quoted(chat.messages, window)
        chat, chosen = (
            chat._replace(messages=messages),
            self._with_tools if chat.tools else self._plain,
        )
        try:
            prompt = self._prompt(chat, *chosen)
        except RequestError:  # Hermes's template for tools wants every description, for one
            if chosen is self._plain or type(self.call_format) is not JsonFormat:
                raise
            prompt = self._prompt(chat, *self._plain)
        return self._tokenizer.encode(
            _mended(prompt),
            add_special_tokens=chat.add_special_tokens,
            param="messages",
            window=window,
        )

    def _prompt(self, chat: Chat, template: ChatTemplate, native: CallFormat | None) -> str:
        messages, variables = chat.messages, chat.variables
        if effort := dict(self.call_format.efforts).get(str(variables.get("reasoning_effort"))):
            variables = {**variables, "reasoning_effort": effort}

        def render(messages: Sequence[Message]) -> str:
            return template.render(
                messages,
                tools=tools or None,
                add_generation_prompt=chat.add_generation_prompt,
                variables=variables,
            )

        if native and "tool_calls" not in template.source:
            messages = with_calls_as_text(messages, native)
        messages, tools = (
            native.for_template(messages, chat.tools)
            if native
            else (spell_out_tools(messages, chat.tools), ())
        )
        return (_continued if chat.continues else render_whole)(render, messages)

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


def _continued(render: Callable[[Sequence[Message]], str], messages: Sequence[Message]) -> str:
    """The prompt up to the end of the last message's text."""
    *earlier, last = messages
    mark = secrets.token_hex(8)
    # The space shows whether the template trims, as it would have trimmed the text's own end.
    last = {**last, "content": joined([last["content"], f"{mark} "], "")}
    prompt, found, rest = render_whole(render, [*earlier, last]).rpartition(mark)
    if not found:
        raise RequestError("continue_final_message", "the chat template leaves that message out")
    if isinstance(text := messages[-1]["content"], str) and text.startswith(THINK.open):
        before, empty, own = prompt.rpartition(_NO_THOUGHT + THINK.open)
        if empty and (THINK.open + own).strip() == text.strip():  # the template's own block
            prompt = before + THINK.open + own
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
