"""Rebuild a conversation from the Responses and Messages APIs, which send its turns in pieces.

One such piece is sealed reasoning, which a reply did not show but gave the client to send back.
"""

import base64
from collections.abc import Iterable
from typing import Any

from jaxserve.errors import RequestError
from jaxserve.frontend.protocols.message_schemas import MAX_MESSAGES
from jaxserve.text.chat.prompt import Attachment

Part = str | Attachment
_SEAL_PREFIX = "jaxserve1:"


class Transcript:
    """Collects the pieces into messages for a chat template.

    Neighbouring reasoning, text and calls of the assistant make one turn, in any order.
    """

    def __init__(self) -> None:
        self.attachments: list[Attachment] = []
        self._turns: list[dict[str, Any]] = []

    def say(self, role: str, parts: Iterable[Part], **more: Any) -> None:
        content = list(parts)
        attached = [part for part in content if isinstance(part, Attachment)]
        if attached and role in ("system", "developer"):
            raise RequestError("messages", f"a {role} message cannot have images or files")
        self.attachments += attached
        if role == "assistant":
            self._assistant_turn()["content"] += filter(None, content)
        else:
            self._add(
                {"role": "system" if role == "developer" else role, "content": content, **more}
            )

    def think(self, text: str) -> None:
        if text:
            self._assistant_turn().setdefault("reasoning", []).append(text)

    def call(self, call_id: str, name: str, arguments: dict[str, Any]) -> None:
        call = {
            "id": call_id,
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        self._assistant_turn().setdefault("tool_calls", []).append(call)

    @property
    def messages(self) -> list[dict[str, Any]]:
        if not self._turns:
            raise RequestError("messages", "must hold at least one message")
        return [*map(_for_template, self._turns)]

    def _assistant_turn(self) -> dict[str, Any]:
        if not self._turns or self._turns[-1]["role"] != "assistant":
            self._add({"role": "assistant", "content": []})
        return self._turns[-1]

    def _add(self, turn: dict[str, Any]) -> None:
        if len(self._turns) == MAX_MESSAGES:
            raise RequestError("messages", f"is over the limit of {MAX_MESSAGES:,} messages")
        self._turns.append(turn)


def _for_template(turn: dict[str, Any]) -> dict[str, Any]:
    parts, message = turn["content"], dict(turn)
    if "reasoning" in turn:
        message["reasoning"] = message["reasoning_content"] = "\n".join(turn["reasoning"])
    if not any(isinstance(part, Attachment) for part in parts):
        return message | {"content": "\n".join(parts)}
    content = [
        {"type": "image"} if isinstance(p, Attachment) else {"type": "text", "text": p}
        for p in parts
    ]
    return message | {"content": content}


def sealed(reasoning: str) -> str:
    """Reasoning as an opaque string for a client to send back. It is encoded, not encrypted."""
    return _SEAL_PREFIX + base64.b64encode(reasoning.encode(errors="replace")).decode()


def unsealed(signature: str) -> str:
    """The reasoning in a string that `sealed` made, or "" for one that another server made."""
    if not signature.startswith(_SEAL_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_SEAL_PREFIX), validate=True).decode()
    except ValueError:
        return ""
