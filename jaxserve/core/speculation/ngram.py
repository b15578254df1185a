"""Prompt lookup: draft what followed the newest tokens the last time that they appeared."""

import weakref
from collections.abc import Iterable, Iterator

import numpy as np

from jaxserve.config import Limits
from jaxserve.core.scheduling.drafts import Proposal
from jaxserve.core.scheduling.sequence import Sequence
from jaxserve.core.scheduling.slots import Slots
from jaxserve.core.speculation.drafter import Drafter

# Long keys find the source of a copy even when its last two tokens are common.
KEY_TOKENS = (2, 4, 8)
PLACES_PER_KEY = 4
MAX_MATCH_TOKENS = 32
# A long prompt is indexed over several steps. Rows share the first number; each gets the second.
INDEXED_AT_ONCE, MIN_INDEXED = 1024, 64
ROW_SECONDS = 1e-5  # a first guess at a lookup, which the policy corrects


class NgramIndex:
    """Finds earlier occurrences of the end of a sequence that only grows.

    A lookup indexes only the tokens added since the last one.
    """

    def __init__(self) -> None:
        self.token_ids: list[int] = []
        self._places: dict[tuple[int, ...], tuple[int, ...]] = {}  # of the token after each key
        self._next_place = 0
        self._lengths: dict[int, int] = {}  # of the last lookup's matches, by place
        self._num_seen = 0  # tokens at that lookup
        self._matches: list[tuple[int, int]] = []

    def matches(self, num_rows: int = 1) -> list[tuple[int, int]]:
        """(length, place) of earlier runs that equal the sequence's end; longest, then latest."""
        ids, table = self.token_ids, self._places
        if self._next_place == len(ids):
            return self._matches
        end = min(len(ids), self._next_place + max(INDEXED_AT_ONCE // num_rows, MIN_INDEXED))
        for place in range(self._next_place, end):
            recent = tuple(ids[max(place - KEY_TOKENS[-1], 0) : place])
            for length in KEY_TOKENS:
                if length <= place:
                    key = recent[-length:]
                    table[key] = (place, *table.get(key, ())[: PLACES_PER_KEY - 1])
        lengths: dict[int, int] = {}
        for length in KEY_TOKENS:
            if not (places := table.get(tuple(ids[-length:]))):
                break  # a longer key has no place either
            lengths |= {
                place: self._match_length(place) for place in places if place not in lengths
            }
        self._next_place, self._num_seen, self._lengths = end, len(ids), lengths
        self._matches = sorted(zip(lengths.values(), lengths, strict=True), reverse=True)
        return self._matches

    def _match_length(self, place: int) -> int:
        ids, num_new = self.token_ids, len(self.token_ids) - self._num_seen
        last_length = self._lengths.get(place - num_new)
        if last_length and ids[place - num_new : place] == ids[self._num_seen :]:  # it continues
            return min(last_length + num_new, MAX_MATCH_TOKENS)
        length, longest = 0, min(place, MAX_MATCH_TOKENS)
        while length < longest and ids[place - 1 - length] == ids[-1 - length]:
            length += 1
        return length

    def continuation(self, place: int, count: int) -> list[int]:
        """The `count` tokens from `place`. If they reach the end of the sequence, they repeat."""
        ids = self.token_ids[place : place + count]
        return ids if len(ids) == count else (ids * count)[:count]


class NgramDrafter(Drafter):
    def __init__(self, limits: Limits, slots: Slots) -> None:
        self._limits, self._slots = limits, slots
        self._indexes: weakref.WeakKeyDictionary[Sequence, NgramIndex] = weakref.WeakKeyDictionary()

    def propose(self, rows: np.ndarray, depth: int) -> Proposal:
        proposal = Proposal.empty(len(rows), self._limits.num_chains, depth)
        cells, chains, lengths = [], [], []
        for at, index in enumerate(self._caught_up(rows)):
            for rank, (ids, length) in enumerate(
                self._chains(index, index.matches(len(rows)), depth)
            ):
                cells.append((at, rank))
                chains.append(ids)
                lengths.append(length)
        if cells:
            filled = tuple(np.array(cells).T)
            proposal.token_ids[filled], proposal.confidence[filled] = (
                chains,
                _confidence(lengths, depth),
            )
        return proposal

    def seconds(self, rows: np.ndarray) -> dict[int, float]:
        return {self._limits.max_drafts: ROW_SECONDS * len(rows)}

    def forecast(self, rows: np.ndarray) -> np.ndarray:
        """The confidence of each row's best match in its committed tokens, which may lag a step."""
        by_row = (index.matches(len(rows)) for index in self._caught_up(rows))
        return _confidence(
            [matches[0][0] if matches else 0 for matches in by_row], self._limits.max_drafts
        )

    def _chains(
        self, index: NgramIndex, matches: list[tuple[int, int]], depth: int
    ) -> Iterable[tuple[list[int], int]]:
        """Each chain's ids and match length, with the lead first.

        Of the matches that leave the lead with the same token, only the best is kept.
        """
        chains: dict[tuple[int, int] | None, tuple[list[int], int]] = {}
        for length, place in matches:
            ids = index.continuation(place, depth)
            lead = chains[None][0] if chains else ids
            fork = None if ids == lead else next(p for p in enumerate(ids) if p[1] != lead[p[0]])
            chains.setdefault(fork, (ids, length))
            if len(chains) == self._limits.num_chains:
                break
        return chains.values()

    def _caught_up(self, rows: np.ndarray) -> Iterator[NgramIndex]:
        """Each row's index, extended to its committed tokens."""
        slots = self._slots
        for slot, num_tokens in zip(rows.tolist(), slots.num_tokens[rows].tolist(), strict=True):
            sequence = slots.sequences[slot]
            if not (index := self._indexes.get(sequence)):
                index = self._indexes[sequence] = NgramIndex()
            if len(index.token_ids) < num_tokens:
                index.token_ids += sequence.token_ids[len(index.token_ids) : num_tokens].tolist()
            yield index


def _confidence(match_lengths: list[int], depth: int) -> np.ndarray:
    """The confidence of each draft after matches of these lengths, f32[R, K].

    Each draft that is right makes the match longer, and a longer match is safer.
    """
    first = np.array(match_lengths, np.float32)[:, None]
    lengths = first + np.arange(depth, dtype=np.float32)
    return lengths / (lengths + 2) * (first > 0)
