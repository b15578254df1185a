"""Follows a reply token by token: which part it is in, and which tokens may come next."""

import copy
import enum

import numpy as np
from llguidance import LLMatcher

from jaxserve.request import Structure
from jaxserve.text.grammar import summarise


class Part(enum.Enum):
    OPENING = enum.auto()  # before the first token, which may open a think block
    REASONING = enum.auto()
    TAG = enum.auto()
    ANSWER = enum.auto()


class GrammarState:
    """Its state follows from the tokens alone, so a copy that is fed drafts gives their masks."""

    def __init__(self, structure: Structure, start: LLMatcher | None = None) -> None:
        """`start` is the structure's grammar, compiled. Without it only the parts are followed."""
        self._structure = structure
        self._thinking = thinking = structure.thinking
        self._matcher = start.deep_copy() if start else None
        self.num_reasoning_tokens = 0
        self.part = Part.ANSWER
        if thinking:
            self.part = Part.REASONING if thinking.is_open else Part.OPENING

    @property
    def needs_masks(self) -> bool:
        has_budget = self._thinking is not None and self._thinking.budget is not None
        return self._matcher is not None or (has_budget and self.part is not Part.ANSWER)

    @property
    def has_full_chunk(self) -> bool:
        thinking = self._thinking
        return thinking is not None and self.num_reasoning_tokens == thinking.chunk_tokens

    def copy(self) -> "GrammarState":
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy() if self._matcher else None
        return twin

    def advance(self, token_id: int) -> Part:
        """-> the part that this token belongs to."""
        thinking = self._thinking
        if thinking and self.part is Part.OPENING and token_id == thinking.open_id:
            self.part = Part.REASONING
            return Part.TAG
        if thinking and self.part is Part.REASONING:
            if token_id == thinking.close_id:
                self.part = Part.ANSWER
                return Part.TAG
            if token_id != thinking.call_id:
                self.num_reasoning_tokens += 1
                return Part.REASONING
        self.part = Part.ANSWER
        if self._matcher and token_id not in self._structure.eos_ids:  # an EOS may be ignored
            self._matcher.consume_token(token_id)
        return Part.ANSWER

    @property
    def matcher(self) -> LLMatcher | None:
        """What computes the next token's mask, if the grammar has a say in it."""
        return None if self.part is Part.REASONING else self._matcher

    def finish_mask(self, mask: np.ndarray) -> str | None:
        """mask: u32[V/32], as `matcher` filled it, or else all ones.

        If the grammar has failed no token may come next, and this returns why.
        """
        thinking = self._thinking
        if thinking and self.part is Part.REASONING:
            if self.num_reasoning_tokens == thinking.budget:
                mask[:] = 0
                _set(mask, thinking.close_id, True)
            elif self._structure.needs_answer:
                for eos_id in self._structure.eos_ids:
                    _set(mask, eos_id, False)
        elif self._matcher:
            if self._matcher.is_error():  # it would allow EOS, which would pass for a clean stop
                mask[:] = 0
                return summarise(self._matcher)
            if thinking and self.part is Part.OPENING:
                _set(mask, thinking.open_id, True)
        return None


def _set(mask: np.ndarray, token_id: int, is_allowed: bool) -> None:
    word, bit = token_id // 32, np.uint32(1 << token_id % 32)
    mask[word] = mask[word] | bit if is_allowed else mask[word] & ~bit
