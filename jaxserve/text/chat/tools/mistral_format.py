"""Mistral: [TOOL_CALLS]add[ARGS]{"a": 1}, or before its tokenizer's version 11 a JSON list."""

import hashlib
import re
import uuid
from collections.abc import Sequence
from typing import Any

from jaxserve.text.chat.tools.call_format import Message, Reading
from jaxserve.text.chat.tools.json_format import JsonFormat
from jaxserve.text.chat.tools.list_format import ListFormat
from jaxserve.text.grammar.lark_writer import literal

TAG, _CALL_ID, _ID = "[TOOL_CALLS]", "[CALL_ID]", "[A-Za-z0-9]{9}"


class _Mistral(JsonFormat):
    """Its templates take only ids of nine letters and digits."""

    tags = (TAG,)
    close_tag = ""

    def for_template(
        self, messages: Sequence[Message], tools: Sequence[Message]
    ) -> tuple[Sequence[Message], Sequence[Message]]:
        turns = [dict(message) for message in messages]
        for turn in turns:
            if turn["role"] == "tool":
                turn["tool_call_id"] = _short(turn.get("tool_call_id"))
            elif calls := turn.get("tool_calls"):
                turn["tool_calls"] = [{**call, "id": _short(call.get("id"))} for call in calls]
        return turns, tools

    def new_id(self) -> str:
        return uuid.uuid4().hex[:9]


class MistralFormat(_Mistral):
    before_name = ending = ""
    after_name = "[ARGS]"
    words = (after_name, _CALL_ID)

    def call_rule(self, name: str, arguments: str) -> str:
        own_id = f"({self.spell(_CALL_ID)} /{_ID}/)?" if _CALL_ID in self.token_ids else ""
        return f"{literal(name)} {own_id} {self.spell(self.after_name)} {arguments}"

    def read_name(self) -> Reading:
        return (yield from super().read_name()).partition(_CALL_ID)[0]


class MistralListFormat(_Mistral, ListFormat):
    def call_rule(self, name: str, arguments: str) -> str:
        return super().call_rule(name, f'{arguments} /, "id": "{_ID}"/?')


def _short(call_id: Any) -> str:
    if re.fullmatch(_ID, text := str(call_id)):
        return text
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]
