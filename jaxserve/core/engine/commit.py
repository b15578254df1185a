"""Append a step's tokens to their sequences. No other code does.

The device has already cut each row at its stop, so this only checks that it did. Only a stop string
or a full chunk of reasoning, which the device cannot see, ends a reply sooner.
"""

import logging
from collections.abc import Iterator

import numpy as np

from jaxserve.core.runtime.step_runner import Outcome, Step
from jaxserve.core.scheduling.plan import Plan
from jaxserve.core.scheduling.slots import Slots
from jaxserve.errors import INTERNAL, EngineError, log_without_text
from jaxserve.link.messages import Failure, Logprobs, Rounds, Tokens
from jaxserve.request import StopCause

logger = logging.getLogger(__name__)

NOT_NUMBERS = "the model's logits are not numbers; check its weights"
_CAUSES = tuple(StopCause)


class Commit:
    """Commits the tokens of one step when constructed, and records which rows have ended.

    It covers the rows that sample. Arrays and keys are by row.
    """

    def __init__(self, slots: Slots, step: Step, outcome: Outcome) -> None:
        self._slots, self._plan, self._outcome = slots, step.plan, outcome
        self.rows = rows = step.plan.sampling  # their slots
        self.counts = np.where(slots.is_finished[rows], 0, outcome.counts)
        self.causes: list[int] = outcome.causes.tolist()
        # The rows that this step has finished, and why if they have failed.
        self.ended: dict[int, Failure | None] = {}
        for row in (outcome.causes * self.counts).nonzero()[0].tolist():
            self.ended[row] = None
            if self.causes[row] == StopCause.FAULT:
                self._fail(row, step.grammar_failures.get(row) or EngineError(NOT_NUMBERS))
        self._token_ids: list[list[int]] = outcome.token_ids.tolist()
        for row in self._rows_past_a_stop() if step.plan.drafts else ():
            logger.error("The verifier kept tokens after a stop")
            self._fail(row, EngineError("the verifier kept tokens after a stop; this is a bug"))
        if slots.stop_checkers:
            self._run_stop_checkers()
        slots.append(rows, outcome.token_ids, self.counts)

    def tokens(self, weight_version: int) -> Tokens:
        logprobs = self._outcome.logprobs and self._logprobs(self._outcome.logprobs)
        request_ids = self._slots.request_id[self.rows].tolist()
        counts = self.counts.tolist()
        return Tokens(request_ids, self._token_ids, counts, self.causes, logprobs, weight_version)

    def rounds(self) -> Rounds | None:
        """The step's speculation counts for the metrics, or None if it had no drafts."""
        if not (drafts := self._plan.drafts):
            return None
        # Drafts that were planned beside a running step may have passed the budget.
        rows, counts = self.rows[: len(drafts.longest)], self.counts[: len(drafts.longest)]
        budget = self._slots.longest[rows] - self._slots.num_tokens[rows] + counts - 1
        depths = np.arange(drafts.offsets.shape[2])
        num_placed = (drafts.is_placed & (depths < budget[:, None, None])).sum(axis=2)
        drafted_rows = np.flatnonzero(num_placed[:, 0] * counts)
        num_placed, counts, outcome = num_placed[drafted_rows], counts[drafted_rows], self._outcome
        return Rounds(
            num_rounds=len(drafted_rows),
            num_drafts=int(num_placed[:, 0].sum()),
            num_verified=int(num_placed.sum()),
            num_hedged=int(num_placed[:, 1:].any(axis=1).sum()),
            num_hedge_wins=int((counts > outcome.lead_counts[drafted_rows]).sum()),
            num_accepted=(counts[:, None] > depths + 1).sum(axis=0).tolist(),
        )

    def _fail(self, row: int, failure: Failure) -> None:
        self.ended[row], self.counts[row] = failure, 0

    def _rows_past_a_stop(self) -> Iterator[int]:
        """The rows in which the verifier kept tokens after a stop token or past the budget.

        They fail, since cutting them here would hide the bug and leave the device's state ahead of
        the reply.
        """
        slots, rows = self._slots, self.rows
        budgets = slots.longest[rows] - slots.num_tokens[rows]
        lines = zip(
            rows.tolist(), self.counts.tolist(), budgets.tolist(), self._token_ids, strict=True
        )
        for row, (slot, count, budget, token_ids) in enumerate(lines):
            if count > 1:
                stop_ids = slots.sequences[slot].request.stops.stop_ids
                if count > budget or not stop_ids.isdisjoint(token_ids[: count - 1]):
                    yield row

    def _run_stop_checkers(self) -> None:
        """Show each stop checker its row's new tokens, and end the replies that it stops."""
        stop_checkers, counts = self._slots.stop_checkers, self.counts.tolist()
        for row, slot in enumerate(self.rows.tolist()):
            if not (counts[row] and slot in stop_checkers):
                continue
            try:
                num_kept = stop_checkers[slot].read(
                    self._token_ids[row][: counts[row]], _CAUSES[self.causes[row]]
                )
            except Exception as error:
                log_without_text(logger, "Reading a reply failed", error)
                self._fail(row, EngineError(INTERNAL))
                continue
            if num_kept is not None:
                self.ended[row], self.counts[row] = None, num_kept
                if num_kept < counts[row]:
                    self.causes[row] = StopCause.NONE

    def _logprobs(self, by_node: Logprobs) -> Logprobs:
        """The logprobs of the kept tokens, end to end, for the requests that asked for them."""
        counts = self.counts * self._slots.wants_logprobs[self.rows]
        nodes = winning_nodes(self._plan, self._outcome)
        return by_node.take(nodes[np.arange(nodes.shape[1]) < counts[:, None]])


def winning_nodes(plan: Plan, outcome: Outcome) -> np.ndarray:
    """The node at which each token of the winning chains was chosen, i32[R, K+1]."""
    offsets = np.zeros_like(outcome.token_ids)
    if drafts := plan.drafts:
        count, _, depth = drafts.offsets.shape
        offsets[:count, 1 : depth + 1] = drafts.offsets[np.arange(count), outcome.winner[:count]]
    return plan.first_nodes(len(offsets))[:, None] + offsets
