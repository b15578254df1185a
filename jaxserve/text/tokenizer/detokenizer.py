"""Decode a reply a token at a time, and cut it at its first stop string outside a tool call.

`Detokenizer` does that, with `ContentSplitter` to find where calls start. `Offsets` finds each
token's position in the decoded text.
"""

import bisect
import codecs
from collections.abc import Iterable

from jaxserve.request import NO_STRUCTURE, CallStart, SamplingParams, Structure
from jaxserve.text.tokenizer.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
MAX_SPACE = 4  # whitespace characters before a tool call that are hidden from stop strings


class Detokenizer:
    """Decodes incrementally, releasing only whole characters that cannot begin a stop string.

    It keeps no more than the longest stop string, so the cost of a token does not grow.
    """

    def __init__(
        self, tokenizer: Tokenizer, params: SamplingParams, structure: Structure = NO_STRUCTURE
    ) -> None:
        self._tokenizer = tokenizer
        self._params = params
        self._sorted_stops = sorted(params.stop)
        self._utf8 = _Utf8Decoder(errors="replace")
        self._tail = ""  # the end of the text so far that could begin a stop string
        self._visible_ids = structure.visible_ids
        start = structure.call_start
        self._splitter = ContentSplitter(start, MAX_SPACE) if start and params.stop else None
        self._skips_newlines = False
        self.stop_string: str | None = None

    def skip_newlines(self) -> None:
        """Drop newlines until other text comes. No stop string sees them."""
        self._skips_newlines = True

    def push(
        self,
        token_id: int,
        *,
        is_last: bool = False,
        is_trigger: bool = False,
        may_stop: bool = True,
        piece: bytes | None = None,
    ) -> str:
        """Add a token, and return the text that it releases. Stop once `stop_string` is set.

        `is_trigger` marks a token that ends the text, such as EOS, and is hidden as a stop string
        is. A `piece` takes the place of the token's own bytes.
        """
        params = self._params
        skip_special = params.skip_special_tokens and token_id not in self._visible_ids
        if piece is None:
            piece = self._tokenizer.token_bytes(token_id, skip_special=skip_special)
        if is_trigger and not params.include_stop_str_in_output:
            piece = b""
        if self._skips_newlines:
            piece = piece.lstrip(b"\n")
            self._skips_newlines = not piece
        text = self._utf8.decode(piece, final=is_last)
        if not params.stop:
            return text
        if not self._splitter:
            return self._until_stop(text, is_last, may_stop)
        content, markup = self._splitter.feed(text, is_last=is_last)
        content = self._until_stop(content, is_last or self._splitter.has_markup, may_stop)
        return content if self.stop_string else content + markup

    def _until_stop(self, new_text: str, is_last: bool, may_stop: bool) -> str:
        params, new_from, text = self._params, len(self._tail), self._tail + new_text
        # A stop string that is to be included needs no holding back: the tail is already out.
        release_from = new_from if params.include_stop_str_in_output else 0

        if may_stop and (match := self._first_match(text, new_from)):
            end, self.stop_string = match
            cut = end if params.include_stop_str_in_output else end - len(self.stop_string)
            return text[release_from:cut]
        tail_from = len(text) if is_last else _partial_match_start(text, self._sorted_stops)
        self._tail = text[tail_from:]
        if params.include_stop_str_in_output:
            return text[release_from:]
        return text[:tail_from]

    def _first_match(self, text: str, new_from: int) -> tuple[int, str] | None:
        """The stop string that ends first in the new text, and where. Ties go by list order."""
        matches = [
            (start + len(stop), stop)
            for stop in self._params.stop
            if (start := text.find(stop, max(new_from - len(stop) + 1, 0))) >= 0
        ]
        return min(matches, key=lambda match: match[0], default=None)


def _partial_match_start(text: str, sorted_stops: list[str]) -> int:
    """Where the longest unfinished match of a stop string starts, or the end of the text."""
    for start in range(len(text)):
        index = bisect.bisect_right(sorted_stops, tail := text[start:])
        if index < len(sorted_stops) and sorted_stops[index].startswith(tail):
            return start
    return len(text)


class ContentSplitter:
    """Splits a streamed answer into its content and the markup of its tool calls.

    The markup runs from the whitespace before the first call's tag to the answer's end.
    """

    def __init__(self, start: CallStart, max_space: float = float("inf")) -> None:
        """Up to `max_space` whitespace characters are held back, in case a tag follows."""
        self.has_markup = False
        self._start, self._max_space = start, max_space
        self._has_content = False
        self._space: list[str] = []  # held whitespace, which may precede a tag
        self._tag = ""  # held text that may be the start of a tag

    def feed(self, text: str, *, is_last: bool = False) -> tuple[str, str]:
        """Take more text, and return the (content, markup) that can now be released."""
        if self.has_markup:
            return "", text
        content: list[str] = []
        for count, character in enumerate(text, 1):
            self._tag += character
            while self._tag and not (self._may_call and self._candidate_tag.startswith(self._tag)):
                first, self._tag = self._tag[0], self._tag[1:]
                self._space.append(first)
                if not (self._may_call and first.isspace() and len(self._space) <= self._max_space):
                    content += self._space
                    self._space, self._has_content = [], self._has_content or not first.isspace()
            if self._tag and self._tag == self._candidate_tag:
                self.has_markup = True
                return "".join(content), "".join([*self._space, self._tag, text[count:]])
        return "".join([*content, *self._space, self._tag] if is_last else content), ""

    @property
    def _candidate_tag(self) -> str:
        """The tag that starts with the held text if there is one, and otherwise any tag."""
        tags = self._start.tags
        return tags[min(bisect.bisect_left(tags, self._tag), len(tags) - 1)]

    @property
    def _may_call(self) -> bool:
        return not (self._has_content and self._start.excludes_content)


class Offsets:
    """Computes where each token starts in the decoded text, in characters.

    A token that starts inside a character has that character's offset.
    """

    def __init__(self, start: int = 0, *, skips_newlines: bool = False) -> None:
        self._count, self._skips_newlines = start, skips_newlines
        self._utf8 = _Utf8Decoder(errors="replace")

    def of(self, pieces: Iterable[bytes]) -> list[int]:
        """The offsets of the next tokens, given the bytes that each adds to the text."""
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
