"""Where each token starts in the text that its tokens make."""

import codecs
from collections.abc import Iterable

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Offsets:
    """A token that starts inside a character has that character's offset."""

    def __init__(self, start: int = 0, *, skips_newlines: bool = False) -> None:
        self._count, self._skips_newlines = start, skips_newlines
        self._utf8 = _Utf8Decoder(errors="replace")

    def of(self, pieces: Iterable[bytes]) -> list[int]:
        """`pieces` are the bytes that the next tokens add to the text."""
        offsets = []
        for piece in pieces:
            if self._skips_newlines:
                piece = piece.lstrip(b"\n")
                self._skips_newlines = not piece
            if piece and not 0x80 <= piece[0] < 0xC0:  # a character that was open stays broken
                self._count += len(self._utf8.decode(b"", final=True))
            offsets.append(max(self._count, 0))
            self._count += len(self._utf8.decode(piece))
        return offsets
