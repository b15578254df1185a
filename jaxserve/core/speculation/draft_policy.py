"""Estimate how often drafts are accepted, and keep those that give the most tokens a second."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxserve.core.scheduling.drafts import NO_DRAFT, Proposal, count_leading
from jaxserve.core.speculation.step_costs import StepCosts

LEAD, BRANCH, AFTER_BRANCH = range(3)  # the kinds of draft; a branch counts only if the lead missed
NUM_BINS = 12  # of confidence. In each, 1 - confidence is about 0.7 of that in the one before.
PRIOR_DRAFTS = 4  # the weight of an estimate's prior, in judged drafts
HOPE = 0.75  # the acceptance that an untried drafter is assumed to have
MEMORY = 0.995  # the counts' decay in each step, which gives a dropped drafter another try

MIN_GAIN = 0.02  # even padding is not quite free to fill
MARGIN = 1.05  # drafting must promise this much, since costs and gains are both estimates
TRIAL_GROWTHS = 0, 2, 4, 0.6  # the kinds of trial, as times the tokens of the usual step
TRIAL_SHARE = 0.002  # of the time, that each kind may waste
TRIAL_STEPS, FEWEST_BETWEEN, MOST_BETWEEN = 2, 24, 2000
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
    """Chooses the drafts that give the most tokens a second, by what steps cost.

    A size of step that seems dear would never be timed again. So now and then there is a *trial* of
    another size, and the next of its kind waits until the time that it wasted is made up,
    unless it was quicker than predicted.
    """

    def __init__(self, costs: StepCosts, *, adaptive: bool, fixed_hedge: bool) -> None:
        self.costs, self.is_adaptive, self._is_hedge_fixed = costs, adaptive, fixed_hedge
        self._num_steps = 0
        self._last_tried = dict.fromkeys(TRIAL_GROWTHS, 0)  # the step of each kind's last trial
        self._waits = dict.fromkeys(TRIAL_GROWTHS, FEWEST_BETWEEN)
        self._trial: _Trial | None = None  # of the step that is being planned
        self._num_tried = 0  # steps of the trial that is going on
        self._is_promising = False  # whether that trial has been quicker than predicted

    @property
    def is_trying(self) -> bool:
        return self.is_adaptive and min(map(self._due, TRIAL_GROWTHS)) <= self._num_steps

    def count_step(self) -> None:
        """Call it before each step is decided."""
        trial, self._trial = self._trial, None
        self._num_steps, self._num_tried = self._num_steps + 1, self._num_tried + bool(trial)
        if trial and self._num_tried == TRIAL_STEPS:
            wait = 0 if self._is_promising else TRIAL_STEPS * trial.wasted_steps(self) / TRIAL_SHARE
            self._waits[trial.growth] = int(min(max(wait, FEWEST_BETWEEN), MOST_BETWEEN))
            self._last_tried[trial.growth] = self._num_steps
            self._num_tried, self._is_promising = 0, False

    def observe(
        self, seconds: float, num_rows: int, num_tokens: int, expected_seconds: float | None
    ) -> None:
        """`StepCosts.observe`. A trial's first step is timed before the trial has ended."""
        surprise = self.costs.observe(seconds, num_rows, num_tokens, expected_seconds)
        self._is_promising |= bool(self._trial) and surprise < -1

    def _due(self, growth: float) -> int:
        return self._last_tried[growth] + self._waits[growth]

    def depth(self, load: Load, gains: np.ndarray, draft_seconds: Mapping[int, float]) -> int:
        """How deep to draft, or 0, if lead chains are expected to bring `gains`, f32[R, K]."""
        best, best_count, best_rate = 0, 0, MARGIN * self._plain_rate(load)
        for depth, seconds in draft_seconds.items():
            rates = self._rates(load, _ranked(gains, depth, load), seconds)
            if rates.max() > best_rate:
                best, best_count, best_rate = depth, int(rates.argmax()), rates.max()
        if not self.is_trying or load.num_tokens > load.num_decodes:  # a prefill would blur it
            return best
        usual, growth = load.num_tokens + best_count, min(TRIAL_GROWTHS, key=self._due)
        count = max(min(int(growth * usual), max(2 * usual, 16)) - load.num_tokens, 0)
        enough = (depth for depth in draft_seconds if depth * len(gains) >= count)
        depth = next(enough, max(draft_seconds)) if count else 0
        if count and gains[:, 0].max() < MIN_GAIN:
            self._last_tried[growth] = self._num_steps  # there is nothing to try it on
            return best
        tried = _ranked(gains, depth, load)[:count]
        usual_step = _ranked(gains, best, load)[:best_count], draft_seconds.get(best)
        self._trial = _Trial(growth, load, (tried, draft_seconds.get(depth)), usual_step)
        return depth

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
        row, depth, chain = np.nonzero(
            (is_open & (priority >= (0 if self._trial else MIN_GAIN))).transpose(0, 2, 1)
        )
        order = np.argsort(-priority[row, chain, depth], kind="stable")[: load.room]
        row, chain, depth = row[order], chain[order], depth[order]
        num_forced = np.count_nonzero(priority[row, chain, depth] >= _FORCED_HEDGE)
        rates = self._rates(load, gains[row, chain, depth], draft_seconds)
        count = (
            len(self._trial.tried[0]) if self._trial else num_forced + rates[num_forced:].argmax()
        )
        taken = np.zeros(gains.shape[:2], int)
        np.add.at(taken, (row[:count], chain[:count]), 1)
        return taken

    def rate(self, load: Load, gains: np.ndarray, draft_seconds: float | None) -> float:
        """Tokens a second with all these drafts, or with None for a plain step."""
        if draft_seconds is None:
            return self._plain_rate(load)
        return self._rates(load, gains, draft_seconds)[-1]

    def _rates(self, load: Load, gains: np.ndarray, draft_seconds: float) -> np.ndarray:
        """Tokens a second with none, one, ... all of the drafts.

        Prefill counts as the tokens that plain decoding would yield in its time.
        """
        count = np.arange(len(gains) + 1)
        seconds = self.costs.step(load.num_tokens + count, load.num_nodes + count)
        tokens = self._plain_rate(load) * seconds[0] + np.append(0, np.cumsum(gains))
        return tokens / self.costs.drafted(seconds, load.num_decodes, draft_seconds)

    def _plain_rate(self, load: Load) -> float:
        return load.num_decodes / float(self.costs.step(load.num_decodes, load.num_decodes))


class _Trial(NamedTuple):
    """A step that is tried, and the one that it replaces. Each is the arguments of `rate`."""

    growth: float
    load: Load
    tried: tuple[np.ndarray, float | None]
    usual: tuple[np.ndarray, float | None]

    def wasted_steps(self, policy: DraftPolicy) -> float:
        """How much longer it takes than its tokens usually would, in usual steps."""
        tokens, usual_tokens = (
            self.load.num_decodes + each[0].sum() for each in (self.tried, self.usual)
        )
        rate, usual_rate = (policy.rate(self.load, *each) for each in (self.tried, self.usual))
        return tokens / usual_tokens * (usual_rate / rate - 1)


def _ranked(gains: np.ndarray, depth: int, load: Load) -> np.ndarray:
    """The gains of the drafts up to that depth for which the step has room, the highest first."""
    return -np.sort(-gains[:, :depth], axis=None)[: load.room]


def _kinds(proposal: Proposal) -> np.ndarray:
    at_fork = np.arange(proposal.token_ids.shape[2]) == proposal.fork[..., None]
    kind = np.where(at_fork, BRANCH, AFTER_BRANCH)
    kind[:, 0] = LEAD
    return kind


def _bin(confidence: np.ndarray) -> np.ndarray:
    doubt = np.clip(1 - confidence, 2 ** ((0.5 - NUM_BINS) / 2), 1)
    return (-2 * np.log2(doubt)).astype(int)
