"""Drafts on the host: as a drafter proposes them, and as they lie in a row.

Axes: R rows, C chains, K drafts in a chain. Chain 0 is the *lead*, and the others are *hedges*.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

NO_DRAFT = -1  # equals no token, so a chain's match ends there
# Ids from here down are *codes*: placeholders that the device replaces with its slot's drafts.
FIRST_CODE = -2


@dataclass
class Proposal:
    """The chains that a drafter offers for some rows, before any are chosen.

    Fill it before reading `fork` or `is_placed`, which are cached.
    """

    token_ids: np.ndarray  # i32[R, C, K], padded with NO_DRAFT
    confidence: np.ndarray  # f32[R, C, K], the drafter's own guess that each draft is right

    @classmethod
    def empty(cls, num_rows: int, num_chains: int, depth: int) -> "Proposal":
        shape = (num_rows, num_chains, depth)
        return cls(np.full(shape, NO_DRAFT, np.int32), np.zeros(shape, np.float32))

    @cached_property
    def fork(self) -> np.ndarray:
        """i32[R, C]: how many drafts each hedge shares with the lead, and 0 for the lead."""
        fork = count_leading(self.token_ids == self.token_ids[:, :1])
        fork[:, 0] = 0
        return fork

    @cached_property
    def is_placed(self) -> np.ndarray:
        """bool[R, C, K]: the drafts that would take a place in a row."""
        depth = np.arange(self.token_ids.shape[2])
        return (self.token_ids != NO_DRAFT) & (depth >= self.fork[..., None])


def count_leading(flags: np.ndarray) -> np.ndarray:
    """The length of the run of True that starts the last axis."""
    return np.logical_and.accumulate(flags, axis=-1).sum(axis=-1)


class Drafts(NamedTuple):
    """The drafts chosen for a step, and where each lies in its row.

    A row holds its newest token, the lead's drafts, and then each hedge's from its fork on.
    """

    token_ids: np.ndarray  # i32[R, C, K], shared ones included; NO_DRAFT where none was taken
    fork: np.ndarray  # i32[R, C]
    is_placed: np.ndarray  # bool[R, C, K]: the drafts that have a place in the row, in this order
    offsets: np.ndarray  # i32[R, C, K], where in the row each draft lies; 0 for none
    num_placed: np.ndarray  # i32[R, C]
    num_tokens: np.ndarray  # i32[R], of each row
    total: int  # of drafts

    @property
    def longest(self) -> np.ndarray:
        """i32[R], the most drafts that each row can keep. No hedge is longer than its lead."""
        return self.num_placed[:, 0]


def lay_out(proposal: Proposal, num_placed: np.ndarray, room: np.ndarray) -> Drafts:
    """Cut chains to `num_placed` drafts past their forks, i32[R, C], and rows to `room` in all."""
    num_rows, _, max_drafts = proposal.token_ids.shape
    fork, depth = proposal.fork, np.arange(max_drafts)
    is_shared = depth < fork[..., None]
    is_placed = ~is_shared & (depth < (fork + num_placed)[..., None])
    place = is_placed.reshape(num_rows, -1).cumsum(axis=1).reshape(is_placed.shape)
    is_placed &= place <= room[:, None, None]
    num_placed = is_placed.sum(axis=2)
    is_shared &= (num_placed > 0)[..., None]
    token_ids = np.where(is_placed | is_shared, proposal.token_ids, NO_DRAFT)
    offsets, by_row = place * is_placed + (depth + 1) * is_shared, num_placed.sum(axis=1)
    return Drafts(token_ids, fork, is_placed, offsets, num_placed, 1 + by_row, int(by_row.sum()))


def draft_codes(num_chains: int, max_drafts: int) -> np.ndarray:
    """The codes that stand for the chains of a drafter whose drafts stay on the device.

    Chain c forks at draft c - 1, and shares the lead's codes before that. The shape is i32[C, K].
    """
    chain, depth = np.indices((num_chains, max_drafts))
    return FIRST_CODE - (np.where(depth < chain - 1, 0, chain) * max_drafts + depth)
