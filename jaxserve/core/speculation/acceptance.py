"""Learn how often drafts are right, from the confidence that their drafter gave them."""

import numpy as np

from jaxserve.core.scheduling.drafts import NO_DRAFT, Proposal, count_leading

LEAD, BRANCH, AFTER_BRANCH = range(3)  # the kinds of draft; a branch counts only if the lead missed
NUM_BINS = 12  # each holds about 0.7 of the doubt of the one before it
PRIOR_TRIALS = 4
HOPE = 0.75  # the acceptance that an untried drafter is assumed to have
MEMORY = 0.995  # for each step. Forgetting is what gives a drafter that was dropped another try.


class Acceptance:
    def __init__(self) -> None:
        self._hits = np.zeros((3, NUM_BINS))
        self._trials = np.zeros((3, NUM_BINS))

    @property
    def overall(self) -> float:
        """The chance that a lead draft is right if those before it were."""
        hits, trials = self._hits[LEAD].sum(), self._trials[LEAD].sum()
        return (hits + PRIOR_TRIALS * HOPE) / (trials + PRIOR_TRIALS)

    def calibrate(self, confidence: np.ndarray, kind: np.ndarray | int = LEAD) -> np.ndarray:
        cell = kind, _bin(confidence)
        chance = (self._hits[cell] + PRIOR_TRIALS * confidence) / (
            self._trials[cell] + PRIOR_TRIALS
        )
        return np.where(confidence > 0, chance, 0)

    def gains(self, proposal: Proposal) -> np.ndarray:
        """f32[R, C, K]: the chance that each draft is accepted, which is the tokens it adds."""
        kind = _kinds(proposal)
        chance = self.calibrate(proposal.confidence, kind)
        lead = chance[:, :1]
        chance = np.where(kind == BRANCH, (1 - lead) * chance, chance)
        return np.cumprod(np.where(proposal.is_own, chance, lead), axis=2)

    def learn(self, proposal: Proposal, truth: np.ndarray) -> None:
        """truth: i32[R, K], the tokens that were committed and then NO_DRAFT.

        Unverified drafts count too, as far as those tokens can judge them.
        """
        max_drafts = proposal.token_ids.shape[2]
        is_right = proposal.token_ids == truth[:, None]
        matched = count_leading(is_right)
        is_judged = proposal.is_own & (truth[:, None] != NO_DRAFT)
        is_judged &= proposal.token_ids != NO_DRAFT  # a row that took no code was never drafted
        is_judged &= np.arange(max_drafts) <= matched[..., None]
        is_judged[:, 1:] &= (matched[:, :1] == proposal.fork[:, 1:])[..., None]
        cell = _kinds(proposal)[is_judged] * NUM_BINS + _bin(proposal.confidence[is_judged])
        for table, weights in (self._trials, None), (self._hits, is_right[is_judged]):
            table += np.bincount(cell, weights, table.size).reshape(table.shape)

    def fade(self) -> None:
        self._hits *= MEMORY
        self._trials *= MEMORY


def _kinds(proposal: Proposal) -> np.ndarray:
    at_fork = np.arange(proposal.token_ids.shape[2]) == proposal.fork[..., None]
    kind = np.where(at_fork, BRANCH, AFTER_BRANCH)
    kind[:, 0] = LEAD
    return kind


def _bin(confidence: np.ndarray) -> np.ndarray:
    doubt = np.clip(1 - confidence, 2 ** ((0.5 - NUM_BINS) / 2), 1)
    return (-2 * np.log2(doubt)).astype(int)
