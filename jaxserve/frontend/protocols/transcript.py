"""Rebuild a conversation from the Responses and Messages APIs, which send its turns in pieces."""

import base64
from collections.abc import Iterable
from typing import Any

from jaxserve.errors import RequestError
from jaxserve.frontend.protocols.message_schemas import MAX_MESSAGES
from jaxserve.text.chat.prompt import Attachment

Part = str | Attachment


class Transcript:
    """Neighbouring reasoning, text and calls of the assistant make one turn, in any order."""

    def __init__(self) -> None:
        self.attachments: list[Attachment] = []
        self._turns: list[dict[str, Any]] = []

    def say(self, role: str, parts: Iterable[Part], **more: Any) -> None:
        own = list(parts)
        attached = [part for part in own if isinstance(part, Attachment)]
        if attached and role in ("system", "developer"):
            raise RequestError("messages", f"a {role} message cannot have images or files")
        self.attachments += attached
        if role == "assistant":
            self._own_turn()["content"] += filter(None, own)
        else:
            self._add({"role": "system" if role == "developer" else role, "content": own, **more})

    def think(self, text: str) -> None:
        if text:
            self._own_turn().setdefault("reasoning", []).append(text)

    def call(self, call_id: str, name: str, arguments: dict[str, Any]) -> None:
        call = {
            "id": call_id,
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        self._own_turn().setdefault("tool_calls", []).append(call)

    @property
    def messages(self) -> list[dict[str, Any]]:
        if not self._turns:
            raise RequestError("messages", "must hold at least one message")
        return [*map(_for_template, self._turns)]

    def _own_turn(self) -> dict[str, Any]:
        if not self._turns or self._turns[-1]["role"] != "assistant":
            self._add({"role": "assistant", "content": []})
        return self._turns[-1]

    def _add(self, turn: dict[str, Any]) -> None:
        if len(self._turns) == MAX_MESSAGES:
            raise RequestError("messages", f"is over the limit of {MAX_MESSAGES:,} messages")
        self._turns.append(turn)


def _for_template(turn: dict[str, Any]) -> dict[str, Any]:
    parts, own = turn["content"], dict(turn)
    if "reasoning" in turn:
        own["reasoning"] = own["reasoning_content"] = "\n".join(turn["reasoning"])
    if not any(isinstance(part, Attachment) for part in parts):
        return own | {"content": "\n".join(parts)}
    listed = [
        {"type": "image"} if isinstance(p, Attachment) else {"type": "text", "text": p}
        for p in parts
    ]
    return own | {"content": listed}


# Reasoning as the opaque string that a client sends back. It is encoded, not encrypted.


_PREFIX = "jaxserve1:"


def sealed(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode(errors="replace")).decode()


def unsealed(signature: str) -> str:
    """Empty for one that another server made."""
    if not signature.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return ""
