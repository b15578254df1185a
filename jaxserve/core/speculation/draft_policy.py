"""Estimate how often drafts are accepted, and keep those that give the most tokens a second."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxserve.core.scheduling.buckets import Buckets
from jaxserve.core.scheduling.drafts import NO_DRAFT, Proposal, count_leading

LEAD, BRANCH, AFTER_BRANCH = range(3)  # the kinds of draft; a branch counts only if the lead missed
NUM_BINS = 12  # of confidence. In each, 1 - confidence is about 0.7 of that in the one before.
PRIOR_DRAFTS = 4  # the weight of an estimate's prior, in judged drafts
HOPE = 0.75  # the acceptance that an untried drafter is assumed to have
MEMORY = 0.995  # the counts' decay in each step, which gives a dropped drafter another try

MIN_GAIN = 0.02  # even padding is not quite free to fill
MARGIN = 1.15  # drafting must promise this much, since costs and gains are both estimates
PACE_WEIGHT, STALE_PACE_WEIGHT = 0.1, 0.01
# Above any gain, so that these drafts go first and are never traded for time.
_FORCED_LEAD, _FORCED_HEDGE = 3.0, 2.0


class Acceptance:
    """Learns how often drafts are right, by their kind and their drafter's confidence in them."""

    def __init__(self) -> None:
        self._hits = np.zeros((3, NUM_BINS))
        self._judged = np.zeros((3, NUM_BINS))

    @property
    def overall(self) -> float:
        """The chance that a lead draft is right if those before it were."""
        hits, judged = self._hits[LEAD].sum(), self._judged[LEAD].sum()
        return (hits + PRIOR_DRAFTS * HOPE) / (judged + PRIOR_DRAFTS)

    def calibrate(self, confidence: np.ndarray, kind: np.ndarray | int = LEAD) -> np.ndarray:
        """The chance that drafts of this confidence are right, going by those seen so far."""
        cell = kind, _bin(confidence)
        chance = (self._hits[cell] + PRIOR_DRAFTS * confidence) / (
            self._judged[cell] + PRIOR_DRAFTS
        )
        return np.where(confidence > 0, chance, 0)

    def gains(self, proposal: Proposal) -> np.ndarray:
        """f32[R, C, K]: the chance that each draft is accepted, which is the tokens it adds."""
        kind = _kinds(proposal)
        chance = self.calibrate(proposal.confidence, kind)
        lead = chance[:, :1]
        chance = np.where(kind == BRANCH, (1 - lead) * chance, chance)
        return np.cumprod(np.where(proposal.is_placed, chance, lead), axis=2)

    def learn(self, proposal: Proposal, truth: np.ndarray) -> None:
        """Count which of a proposal's drafts were right.

        truth: i32[R, K], the tokens that were committed and then NO_DRAFT. Unverified drafts count
        too, as far as those tokens can judge them.
        """
        max_drafts = proposal.token_ids.shape[2]
        is_right = proposal.token_ids == truth[:, None]
        matched = count_leading(is_right)
        is_judged = proposal.is_placed & (truth[:, None] != NO_DRAFT)
        is_judged &= proposal.token_ids != NO_DRAFT  # a row that took no code was never drafted
        is_judged &= np.arange(max_drafts) <= matched[..., None]
        is_judged[:, 1:] &= (matched[:, :1] == proposal.fork[:, 1:])[..., None]
        cell = _kinds(proposal)[is_judged] * NUM_BINS + _bin(proposal.confidence[is_judged])
        for table, weights in (self._judged, None), (self._hits, is_right[is_judged]):
            table += np.bincount(cell, weights, table.size).reshape(table.shape)

    def fade(self) -> None:
        self._hits *= MEMORY
        self._judged *= MEMORY


class Load(NamedTuple):
    """The size of a step before drafts are added."""

    num_tokens: int
    num_nodes: int
    num_decodes: int
    room: int  # for drafts


class DraftPolicy:
    """Chooses the drafts that give the most tokens a second, from measured step times."""

    def __init__(
        self, token_buckets: Buckets, node_buckets: Buckets, *, adaptive: bool, fixed_hedge: bool
    ) -> None:
        self.is_adaptive = adaptive
        self._token_buckets = token_buckets
        self._node_buckets = node_buckets
        self._is_hedge_fixed = fixed_hedge
        # Real seconds for each second that warm-up measured, in plain and in drafted steps. Warm-up
        # sees no attention, and no host work, which drafts from the host cannot hide.
        self._pace = {False: 1.0, True: 1.0}
        self._drafter_pace = 1.0  # likewise, for each second that the drafter expects to take

    def depth(self, load: Load, gains: np.ndarray, draft_seconds: Mapping[int, float]) -> int:
        """How deep to draft, or 0, if lead chains are expected to bring `gains`, f32[R, K]."""
        best, best_rate = 0, MARGIN * self._plain_rate(load) / self._pace[False]
        for depth, seconds in draft_seconds.items():
            ranked = -np.sort(-gains[:, :depth], axis=None)[: load.room]
            rate = self._rates(load, ranked, seconds).max()
            if rate > best_rate:
                best, best_rate = depth, rate
        return best

    def select(
        self, load: Load, gains: np.ndarray, is_open: np.ndarray, draft_seconds: float
    ) -> np.ndarray:
        """How many drafts to take of each chain, i32[R, C].

        gains: f32[R, C, K]; is_open: bool[R, C, K], the drafts that may be taken.

        A draft never ranks above one that it follows, or above the lead's at its depth, so any
        number of the best-ranked drafts form chains.
        """
        priority = np.minimum(gains, gains[:, :1])
        if self._is_hedge_fixed:
            priority[:, 1:] = gains[:, :1] if self.is_adaptive else _FORCED_HEDGE
        if not self.is_adaptive:
            priority[:, 0] = _FORCED_LEAD
        row, depth, chain = np.nonzero((is_open & (priority >= MIN_GAIN)).transpose(0, 2, 1))
        order = np.argsort(-priority[row, chain, depth], kind="stable")[: load.room]
        row, chain, depth = row[order], chain[order], depth[order]
        num_forced = np.count_nonzero(priority[row, chain, depth] >= _FORCED_HEDGE)
        rates = self._rates(load, gains[row, chain, depth], draft_seconds)
        count = num_forced + rates[num_forced:].argmax()
        taken = np.zeros(gains.shape[:2], int)
        np.add.at(taken, (row[:count], chain[:count]), 1)
        return taken

    def observe(
        self, num_tokens: int, seconds: float, *, drafted: bool, drafting: float = 0
    ) -> None:
        """Update the pace from the time of a step without prefill.

        The pace of the other kind of step, plain or drafted, drifts along so that it is retried.

        `drafting` is what a drafter on the device was expected to add to those seconds.
        """
        pace = self._pace
        seen = seconds / (self._seconds(num_tokens, num_tokens) + drafting)
        pace[drafted] = _towards(pace[drafted], seen)
        pace[not drafted] += STALE_PACE_WEIGHT * (pace[drafted] - pace[not drafted])
        if not drafted:
            self._drafter_pace += STALE_PACE_WEIGHT * (pace[False] - self._drafter_pace)

    def observe_drafter(self, seconds: float, expected_seconds: float) -> None:
        self._drafter_pace = _towards(self._drafter_pace, seconds / expected_seconds)

    def _rates(self, load: Load, gains: np.ndarray, draft_seconds: float) -> np.ndarray:
        """Tokens a second with none, one, ... all of the drafts.

        Prefill counts as the tokens that plain decoding would yield in its time.
        """
        count = np.arange(len(gains) + 1)
        seconds = self._seconds(load.num_tokens + count, load.num_nodes + count)
        tokens = self._plain_rate(load) * seconds[0] + np.append(0, np.cumsum(gains))
        # A busy moment that slows plain steps would slow drafted ones too.
        pace = max(self._pace.values())
        return tokens / (pace * seconds + max(pace, self._drafter_pace) * draft_seconds)

    def _plain_rate(self, load: Load) -> float:
        return load.num_decodes / float(self._seconds(load.num_decodes, load.num_decodes))

    def _seconds(self, num_tokens: np.ndarray | int, num_nodes: np.ndarray | int) -> np.ndarray:
        return self._token_buckets.cost(num_tokens) + self._node_buckets.cost(num_nodes)


def _kinds(proposal: Proposal) -> np.ndarray:
    at_fork = np.arange(proposal.token_ids.shape[2]) == proposal.fork[..., None]
    kind = np.where(at_fork, BRANCH, AFTER_BRANCH)
    kind[:, 0] = LEAD
    return kind


def _bin(confidence: np.ndarray) -> np.ndarray:
    doubt = np.clip(1 - confidence, 2 ** ((0.5 - NUM_BINS) / 2), 1)
    return (-2 * np.log2(doubt)).astype(int)


def _towards(pace: float, seen: float) -> float:
    """Move a pace towards what was seen, but only so far, since the host may have paused."""
    return pace + PACE_WEIGHT * (min(seen, 2 * pace) - pace)
