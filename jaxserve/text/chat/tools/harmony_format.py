"""gpt-oss: a call is a message to a function. It is read as `ChannelReader` hands it on."""

import copy
import json
from collections.abc import Sequence
from typing import Any, Self

from jaxserve.text.chat.tools.call_format import Message, ToolUse, one_by_one
from jaxserve.text.chat.tools.json_formats import JsonFormat
from jaxserve.text.grammar.channels import CALL, CHANNEL, END, MESSAGE, START

_CONSTRAIN = "<|constrain|>"


class HarmonyFormat(JsonFormat):
    tags = stop_words = (CALL,)
    close_tag = before_name = ending = ""
    after_name = MESSAGE
    words = (START, CHANNEL, MESSAGE, END, _CONSTRAIN)
    efforts = ("low", "medium", "high")
    _is_in_body = False

    def continuing(self) -> Self:
        twin = copy.copy(self)
        twin._is_in_body = True
        return twin

    def framed(self, rule: str) -> list[str]:
        return self._start(rule, None)

    def answer_rules(self, use: ToolUse, has_content: bool) -> list[str]:
        if use.choice == "required":
            return self._start(None, "call")
        if has_content:
            return self._start("@content", "call")
        preamble = f"{self.spell(f'{CHANNEL}commentary{MESSAGE}')} TEXT next_message"
        final = f"{self.spell(CHANNEL + 'final')} header_end TEXT"
        return self._start("TEXT", f"call | {preamble} (call | {final})")

    def _start(self, content: str | None, call: str | None) -> list[str]:
        """After reasoning, the grammar has been given that header but for its last token."""
        spell, again = self.spell, self.spell(f"{START}assistant")
        lines = [
            f"next_message: {spell(END)} {again}",
            f'header_end: (" "? {spell(_CONSTRAIN + "json")} | " json")? {spell(MESSAGE)}',
        ]
        if self._is_in_body:
            options = [content, call and f"{'TEXT' * (content == 'TEXT')} next_message call"]
            return [f"start: {' | '.join(filter(None, options))}", *lines]
        options = [content and f"{spell(CHANNEL + 'final')} header_end {content}", call]
        return [
            f"thought: ({spell(CHANNEL + 'analysis')})? {again}",
            f"start: thought? ({' | '.join(filter(None, options))})",
            *lines,
        ]

    def call_rule(self, name: str, arguments: str) -> str:
        """The model also calls from its `analysis` channel."""
        recipient = f" to=functions.{name}"
        channel = f'{self.spell(CHANNEL)} ("commentary" | "analysis")'
        orders = f"{channel} {self.spell(recipient)}", f"{self.spell(recipient)} {channel}"
        return f"({' | '.join(orders)}) header_end {arguments}"

    def for_template(
        self, messages: Sequence[Message], tools: Sequence[Message]
    ) -> tuple[Sequence[Message], Sequence[Message]]:
        described = [{**tool, "function": _printable(tool["function"])} for tool in tools]
        return [*map(_with_thinking, one_by_one(messages))], described


def _printable(function: Message) -> Message:
    """The template joins a description to a string, and so the default of an enum or a oneOf."""

    def mended(schema: Any) -> Any:
        if isinstance(schema, list):
            return [*map(mended, schema)]
        if not isinstance(schema, dict):
            return schema
        own = {key: mended(value) for key, value in schema.items()}
        if schema.keys() & {"enum", "oneOf"} and not isinstance(schema.get("default", ""), str):
            own["default"] = json.dumps(schema["default"])
        return own

    return {**mended(function), "description": str(function.get("description") or "")}


def _with_thinking(message: Message) -> Message:
    """Beside a call, the template takes reasoning or content, and shows either as reasoning."""
    turn = {key: value for key, value in message.items() if key != "thinking"}
    if not (reasoning := turn.get("reasoning_content")):
        return turn
    if turn.get("tool_calls") and turn["content"]:
        return turn | {"content": "", "thinking": f"{reasoning}\n\n{turn['content']}"}
    return turn | {"thinking": reasoning}
