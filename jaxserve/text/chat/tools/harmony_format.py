"""gpt-oss: a call is a message to a function. It is parsed from `ChannelReader`'s output."""

import copy
import json
from collections.abc import Sequence
from typing import Any, Self

from jaxserve.text.chat.tools.call_format import Message, ToolUse, one_call_per_message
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
        continued = copy.copy(self)
        continued._is_in_body = True
        return continued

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
        """Lark that defines `start` as a final message with `content`, or as `call`.

        After reasoning, the grammar has been fed the reasoning's header except for its last token.
        """
        spell, new_header = self.spell, self.spell(f"{START}assistant")
        lines = [
            f"next_message: {spell(END)} {new_header}",
            f'header_end: (" "? {spell(_CONSTRAIN + "json")} | " json")? {spell(MESSAGE)}',
        ]
        if self._is_in_body:
            options = [content, call and f"{'TEXT' * (content == 'TEXT')} next_message call"]
            return [f"start: {' | '.join(filter(None, options))}", *lines]
        options = [content and f"{spell(CHANNEL + 'final')} header_end {content}", call]
        return [
            f"thought: ({spell(CHANNEL + 'analysis')})? {new_header}",
            f"start: thought? ({' | '.join(filter(None, options))})",
            *lines,
        ]

    def call_rule(self, name: str, arguments: str) -> str:
        """A call on the `commentary` channel or on `analysis`, which the model also uses."""
        recipient = f" to=functions.{name}"
        channel = f'{self.spell(CHANNEL)} ("commentary" | "analysis")'
        orders = f"{channel} {self.spell(recipient)}", f"{self.spell(recipient)} {channel}"
        return f"({' | '.join(orders)}) header_end {arguments}"

    def for_template(
        self, messages: Sequence[Message], tools: Sequence[Message]
    ) -> tuple[Sequence[Message], Sequence[Message]]:
        described = [{**tool, "function": _printable(tool["function"])} for tool in tools]
        return [*map(_with_thinking, one_call_per_message(messages))], described


def _printable(function: Message) -> Message:
    """Make strings of what the template concatenates: the description, enum and oneOf defaults."""

    def with_text_defaults(schema: Any) -> Any:
        if isinstance(schema, list):
            return [*map(with_text_defaults, schema)]
        if not isinstance(schema, dict):
            return schema
        result = {key: with_text_defaults(value) for key, value in schema.items()}
        if schema.keys() & {"enum", "oneOf"} and not isinstance(schema.get("default", ""), str):
            result["default"] = json.dumps(schema["default"])
        return result

    return {**with_text_defaults(function), "description": str(function.get("description") or "")}


def _with_thinking(message: Message) -> Message:
    """Put a message's reasoning under `thinking`, where the template looks for it.

    Beside a call the template takes reasoning or content, not both, so the two are joined.
    """
    turn = {key: value for key, value in message.items() if key != "thinking"}
    if not (reasoning := turn.get("reasoning_content")):
        return turn
    if turn.get("tool_calls") and turn["content"]:
        return turn | {"content": "", "thinking": f"{reasoning}\n\n{turn['content']}"}
    return turn | {"thinking": reasoning}
