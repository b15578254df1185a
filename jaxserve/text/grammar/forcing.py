"""Refuse a grammar where it forces a very long text, before llguidance writes that text out.

For a mask, llguidance first follows all bytes that leave no choice, with no limit on their number
or memory. A few rules can force terabytes. So a scout, which is compiled to force nothing, goes
ahead a byte at a time.
"""

from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLTokenizer

MAX_FORCED_BYTES = 2**15


class Spelling:
    """The tokens to look up in a mask to see if it leaves a choice: single bytes, added tokens."""

    def __init__(self, vocabulary: LLTokenizer, eos_ids: Sequence[int]) -> None:
        self._vocabulary, self._eos_ids = vocabulary, eos_ids
        singles: dict[bytes | int, int] = {}
        for token_id in range(vocabulary.vocab_size):
            if vocabulary.is_special_token(token_id):
                singles[token_id] = token_id
            elif len(piece := vocabulary.decode_bytes([token_id])) == 1:
                singles[piece] = token_id
        self._ids = np.array([*singles.values()])
        self._words, self._bits = (
            self._ids // 32,
            np.uint32(1) << (self._ids % 32).astype(np.uint32),
        )

    def num_bytes(self, token_id: int) -> int:
        return len(self._vocabulary.decode_bytes([token_id]))

    def only_token(self, mask: np.ndarray) -> int | None:
        """The token that the mask forces, or None if it leaves a choice or allows only EOS."""
        allowed = self._ids[mask[self._words] & self._bits != 0]
        if not len(allowed):  # the vocabulary lacks that byte
            allowed = np.unpackbits(mask.view(np.uint8), bitorder="little").nonzero()[0][:1]
        return int(allowed[0]) if len(allowed) == 1 and allowed[0] not in self._eos_ids else None


class Scout:
    """A second matcher that looks ahead to measure how much text the grammar forces.

    Feed its `matcher` every token that the real one gets, and call `passed` for each.
    """

    def __init__(self, matcher: LLMatcher, probe_tokens: Spelling, num_forced: int = 0) -> None:
        self.matcher, self._probe_tokens = matcher, probe_tokens
        self._num_forced = num_forced  # bytes ahead that are forced, and that a choice follows

    def copy(self) -> "Scout":
        return Scout(self.matcher.deep_copy(), self._probe_tokens, self._num_forced)

    def passed(self, token_id: int) -> None:
        self._num_forced -= self._probe_tokens.num_bytes(token_id)

    def finds_a_choice(self, mask: np.ndarray) -> bool:
        """Whether a choice comes within MAX_FORCED_BYTES. `mask` is scratch space."""
        matcher, count = self.matcher, 0
        while self._num_forced <= 0 and count <= MAX_FORCED_BYTES:
            matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
            if (token_id := self._probe_tokens.only_token(mask)) is None:
                self._num_forced = count
                return not matcher.is_error()
            matcher = matcher if count else matcher.deep_copy()
            matcher.consume_token(token_id)
            count += self._probe_tokens.num_bytes(token_id) or 1
        return self._num_forced > 0
