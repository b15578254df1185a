"""Follows a reply token by token: which part it is in, and which tokens may come next."""

import copy
import enum
from collections.abc import Sequence

import numpy as np

from jaxserve.request import Structure


class Part(enum.Enum):
    OPENING = enum.auto()  # until it is known whether the reply opens a think block
    REASONING = enum.auto()
    TAG = enum.auto()
    ANSWER = enum.auto()


class GrammarState:
    """Tracks whether a reply is reasoning or answering, and which tokens its grammar must match.

    The state follows from the tokens alone, so a copy that is fed drafts gives their masks.
    """

    def __init__(self, structure: Structure, *, keeps_answer: bool = False) -> None:
        self._structure = structure
        self._thinking = thinking = structure.thinking
        self._keeps_answer = keeps_answer and structure.grammar is not None
        self.answer_ids: list[int] = []  # those that the grammar has to match
        self.num_reasoning_tokens = 0
        self.part = Part.ANSWER
        self._opening_left: Sequence[int] = ()  # tokens of the think block's opening still to come
        if thinking:
            self.part = Part.REASONING if thinking.is_open else Part.OPENING
            self._opening_left = () if thinking.is_open else thinking.opening

    @property
    def needs_masks(self) -> bool:
        has_budget = self._thinking is not None and self._thinking.budget is not None
        return bool(self._structure.grammar or (has_budget and self.part is not Part.ANSWER))

    @property
    def has_full_chunk(self) -> bool:
        thinking = self._thinking
        return thinking is not None and self.num_reasoning_tokens == thinking.chunk_tokens

    def fork(self) -> "GrammarState":
        """A copy that keeps only the answer's tokens from here on."""
        forked = copy.copy(self)
        forked.answer_ids = []
        return forked

    def advance(self, token_id: int) -> Part:
        """Take the next token, and return the part that it belongs to."""
        thinking, opening_left, self._opening_left = self._thinking, self._opening_left, ()
        if thinking and opening_left and token_id == opening_left[0]:
            self._opening_left = opening_left[1:]
            if len(self._opening_left) <= len(thinking.label_ids):
                self.part = Part.REASONING
            elif self._keeps_answer and thinking.is_lead_matched:
                self.answer_ids.append(token_id)
            return Part.TAG
        if thinking and self.part is Part.REASONING:
            if token_id == thinking.close_id:
                self.part = Part.ANSWER
                return Part.TAG
            if token_id != thinking.call_id:
                self.num_reasoning_tokens += 1
                return Part.REASONING
        self.part = Part.ANSWER
        if self._keeps_answer and token_id not in self._structure.eos_ids:  # an EOS may be ignored
            self.answer_ids.append(token_id)
        return Part.ANSWER

    def finish_mask(self, mask: np.ndarray) -> None:
        """Apply the think block's rules, such as its budget, to a mask in place.

        mask: u32[V/32], as the grammar filled it, or all ones while the reply reasons.
        """
        thinking = self._thinking
        if thinking and self.part is Part.REASONING:
            if self._opening_left or self.num_reasoning_tokens == thinking.budget:
                mask[:] = 0
                _set(mask, self._opening_left[0] if self._opening_left else thinking.close_id, True)
            elif self._structure.needs_answer:
                for eos_id in self._structure.eos_ids:
                    _set(mask, eos_id, False)
        elif thinking and self.part is Part.OPENING:
            _set(mask, self._opening_left[0], True)


def _set(mask: np.ndarray, token_id: int, is_allowed: bool) -> None:
    word, bit = token_id // 32, np.uint32(1 << token_id % 32)
    mask[word] = mask[word] | bit if is_allowed else mask[word] & ~bit
