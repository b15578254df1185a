"""Read gpt-oss's Harmony format, in which each message's header names a channel or recipient."""

import re

from jaxserve.request import Structure
from jaxserve.text.tokenizer.tokenizer import Tokenizer

START, CHANNEL, MESSAGE, END, CALL = (
    f"<|{name}|>" for name in ("start", "channel", "message", "end", "call")
)
_RECIPIENT = re.compile(rb"to=functions\.([^\s<]+)")


class ChannelReader:
    """Strips Harmony's headers from a reply, and tracks whether the message is reasoning.

    A header that names a function becomes CALL, the name and MESSAGE, for the tool call parser.
    """

    def __init__(self, tokenizer: Tokenizer, structure: Structure) -> None:
        assert structure.channels
        self.is_reasoning = False
        self._tokenizer, self._ids = tokenizer, structure.channels
        self._reads_calls = bool(structure.call_start)
        self._header = b"" if self._ids.is_in_header else None
        self._has_content = False

    def read(self, token_id: int) -> bytes | None:
        """Return the bytes that replace the token, or None if it is a message's own text."""
        ids, piece = self._ids, self._tokenizer.token_bytes(token_id)
        is_frame = token_id in (ids.start_id, ids.channel_id, ids.end_id)
        if self._header == b"" and not (is_frame or b" to".startswith(piece[:3])):
            self._header = None  # the model has left it out
        if self._header is None and not is_frame:
            self._has_content |= not self.is_reasoning
            return None
        if token_id != ids.message_id:
            before = b"" if token_id == ids.start_id else self._header or b""
            self._header, self.is_reasoning = before + piece, False
            return b""
        header, self._header = self._header or b"", None
        if self._reads_calls and (recipient := _RECIPIENT.search(header)):
            return CALL.encode() + recipient[1] + MESSAGE.encode()
        self.is_reasoning = f"{CHANNEL}analysis".encode() in header
        return b"\n\n" if self._has_content and not self.is_reasoning else b""
