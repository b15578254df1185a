"""Drafts on the host: as a drafter proposes them, and as they lie in a row.

Axes: R rows, C chains, K drafts in a chain. Chain 0 is the *lead*, and the others are *hedges*.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

NO_DRAFT = -1  # equals no token, so a chain's match ends there


class Proposal(NamedTuple):
    token_ids: np.ndarray  # i32[R, C, K], padded with NO_DRAFT
    confidence: np.ndarray  # f32[R, C, K], the drafter's own guess that each draft is right

    @classmethod
    def empty(cls, num_rows: int, num_chains: int, depth: int) -> "Proposal":
        shape = (num_rows, num_chains, depth)
        return cls(np.full(shape, NO_DRAFT, np.int32), np.zeros(shape, np.float32))

    @property
    def fork(self) -> np.ndarray:
        """i32[R, C]: how many drafts each hedge shares with the lead, and 0 for the lead."""
        fork = count_leading(self.token_ids == self.token_ids[:, :1])
        fork[:, 0] = 0
        return fork

    @property
    def is_own(self) -> np.ndarray:
        """bool[R, C, K]: the drafts that would take a place in a row."""
        depth = np.arange(self.token_ids.shape[2])
        return (self.token_ids != NO_DRAFT) & (depth >= self.fork[..., None])


def count_leading(flags: np.ndarray) -> np.ndarray:
    """The length of the run of True that starts the last axis."""
    return np.logical_and.accumulate(flags, axis=-1).sum(axis=-1)


class Chain(NamedTuple):
    """A row holds its newest token, the lead's drafts, and then each hedge's from its fork on."""

    token_ids: Sequence[int]  # from the first draft on, shared ones included
    fork: int
    first: int  # where in the row its own drafts start

    @property
    def own_ids(self) -> Sequence[int]:
        return self.token_ids[self.fork :]

    @property
    def end(self) -> int:
        return self.first + len(self.token_ids) - self.fork

    @property
    def offsets(self) -> list[int]:
        """Where in the row the newest token and each of the drafts lie."""
        return [*range(self.fork + 1), *range(self.first, self.end)]


def lay_out(token_ids: np.ndarray, fork: np.ndarray, num_own: np.ndarray, room: int) -> list[Chain]:
    """One row's chains, i32[C, K], cut to `num_own` drafts past their forks and `room` in all."""
    chains: list[Chain] = []
    for ids, shared, count in zip(token_ids.tolist(), fork.tolist(), num_own.tolist(), strict=True):
        first = chains[-1].end if chains else 1
        if count := min(count, room + 1 - first):
            chains.append(Chain(ids[: shared + count], shared, first))
    return chains
