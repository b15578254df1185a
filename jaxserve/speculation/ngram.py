"""Prompt lookup: what followed the newest tokens the last time that they appeared."""

import itertools
import weakref

import numpy as np

from jaxserve.config import Limits
from jaxserve.scheduling.chains import Proposal
from jaxserve.scheduling.scheduler import Row
from jaxserve.scheduling.sequence import Sequence
from jaxserve.speculation.drafter import Drafter

# Long keys find the source of a copy even when its last two tokens are common.
KEY_TOKENS = (8, 4, 2)
PLACES_PER_KEY = 4
MAX_MATCH_TOKENS = 32
# A long prompt is indexed over several steps. Rows share the first number; each gets the second.
INDEXED_AT_ONCE, MIN_INDEXED = 1024, 64
ROW_SECONDS = 3e-5  # a first guess at a lookup, which the policy corrects


class NgramIndex:
    """Over a list that only grows. A lookup does a bounded amount of work, however long it is."""

    def __init__(self, token_ids: list[int]) -> None:
        self._token_ids = token_ids
        self._places: dict[tuple[int, ...], tuple[int, ...]] = {}  # of the token after each key
        self._next_place = 0

    def matches(self, num_rows: int = 1) -> list[tuple[int, int]]:
        """(length, place) of earlier runs that equal the list's end; longest, then latest."""
        ids = self._token_ids
        end = min(len(ids), self._next_place + max(INDEXED_AT_ONCE // num_rows, MIN_INDEXED))
        for place, length in itertools.product(range(self._next_place, end), KEY_TOKENS):
            if place >= length:
                key = tuple(ids[place - length : place])
                self._places[key] = (place, *self._places.get(key, ())[: PLACES_PER_KEY - 1])
        self._next_place = end
        places = {p for length in KEY_TOKENS for p in self._places.get(tuple(ids[-length:]), ())}
        return sorted(((self._match_length(place), place) for place in places), reverse=True)

    def _match_length(self, place: int) -> int:
        ids, length, longest = self._token_ids, 0, min(place, MAX_MATCH_TOKENS)
        while length < longest and ids[place - 1 - length] == ids[-1 - length]:
            length += 1
        return length

    def continuation(self, place: int, count: int) -> list[int]:
        """A match that runs into the end of the list is a loop, and goes round again."""
        return list(
            itertools.islice(itertools.cycle(self._token_ids[place : place + count]), count)
        )


class NgramDrafter(Drafter):
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._indexes: weakref.WeakKeyDictionary[Sequence, NgramIndex] = weakref.WeakKeyDictionary()

    def propose(self, rows: list[Row], depth: int) -> Proposal:
        proposal = Proposal.empty(len(rows), self._limits.num_chains, depth)
        for at, row in enumerate(rows):
            index = self._index(row.sequence)
            chains: dict[tuple[int, ...], tuple[list[int], int]] = {}
            for length, place in index.matches(len(rows)):
                ids = index.continuation(place, depth)
                # Of the matches that leave the lead with the same token, only the best is kept.
                lead = chains[()][0] if chains else ids
                fork = next((i for i in range(depth) if ids[i] != lead[i]), -1)
                chains.setdefault(tuple(ids[: fork + 1]), (ids, length))
            for rank, (ids, length) in enumerate(list(chains.values())[: self._limits.num_chains]):
                proposal.token_ids[at, rank] = ids
                proposal.confidence[at, rank] = _confidence(length, depth)
        return proposal

    def seconds(self, rows: list[Row]) -> dict[int, float]:
        return {self._limits.max_drafts: ROW_SECONDS * len(rows)}

    def forecast(self, rows: list[Row]) -> np.ndarray:
        """From the committed tokens, which may be a step behind."""
        confidence = np.zeros((len(rows), self._limits.max_drafts), np.float32)
        for at, row in enumerate(rows):
            if matches := self._index(row.sequence).matches(len(rows)):
                confidence[at] = _confidence(matches[0][0], self._limits.max_drafts)
        return confidence

    def _index(self, sequence: Sequence) -> NgramIndex:
        if sequence not in self._indexes:
            self._indexes[sequence] = NgramIndex(sequence.token_ids)
        return self._indexes[sequence]


def _confidence(match_length: int, depth: int) -> np.ndarray:
    """Each draft that is right makes the match longer, and a longer match is safer."""
    lengths = match_length + np.arange(depth)
    return lengths / (lengths + 2)
