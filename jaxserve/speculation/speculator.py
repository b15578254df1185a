"""Adds drafts to a plan when they are expected to pay, and learns from how they did."""

import time
from typing import NamedTuple

import numpy as np

from jaxserve.config import EngineConfig
from jaxserve.runtime.runner import Runner
from jaxserve.scheduling.chains import Proposal, lay_out
from jaxserve.scheduling.scheduler import Plan, Row, Scheduler
from jaxserve.speculation.acceptance import Acceptance
from jaxserve.speculation.draft_policy import DraftPolicy, Load
from jaxserve.speculation.drafter import Drafter


class _Round(NamedTuple):
    plan: Plan
    rows: list[Row]
    proposal: Proposal
    draft_seconds: float


class Speculator:
    def __init__(
        self, config: EngineConfig, drafter: Drafter, runner: Runner, scheduler: Scheduler
    ) -> None:
        self.drafter = drafter
        self.acceptance = Acceptance()
        self.policy = DraftPolicy(
            runner.token_buckets,
            runner.node_buckets,
            adaptive=config.adaptive_speculation,
            fixed_hedge=config.hedge != "auto",
        )
        self._limits = runner.limits
        self._scheduler = scheduler
        self._is_drafting = not config.adaptive_speculation
        self._round: _Round | None = None
        self._last_landing = 0.0

    def depth(self, plan: Plan) -> int:
        """How many drafts to ask for, or 0. The step before this plan may still be running."""
        load, rows = self._load(plan), _open_rows(plan)
        if not rows or not load.room:
            return 0
        if not self.policy.is_adaptive:
            return self._limits.max_drafts
        seconds = self.drafter.seconds(rows)
        is_open = _within_budget(rows, self._limits.max_drafts).astype(np.float32)
        depth = self.policy.depth(load, is_open, seconds)  # if every draft were right
        if depth:
            confidence = self.drafter.forecast(rows)
            if confidence is None:
                chance = np.full(is_open.shape, self.acceptance.overall)
            else:
                chance = self.acceptance.calibrate(confidence)
            depth = self.policy.depth(load, np.cumprod(chance, axis=1) * is_open, seconds)
        self._is_drafting = depth > 0
        return depth

    def add_drafts(self, plan: Plan, depth: int) -> None:
        """Every earlier step must have been committed. Drafts take only what the plan has left."""
        scheduler, load = self._scheduler, self._load(plan)
        needed = self.drafter.num_positions(depth)
        rows = []
        for row in _open_rows(plan)[: load.room]:
            if scheduler.room(row) >= needed:
                scheduler.fit_pages(row.sequence, row.start + needed)
                rows.append(row)
        if not rows:
            return
        expected_seconds = self.drafter.seconds(rows)[depth]
        started = time.perf_counter()
        proposal = self.drafter.propose(rows, depth)
        self._round = _Round(plan, rows, proposal, time.perf_counter() - started)
        self.policy.observe_drafter(self._round.draft_seconds, expected_seconds)

        is_open = proposal.is_own & _within_budget(rows, depth)[:, None]
        gains = self.acceptance.gains(proposal)
        taken = self.policy.select(load, gains, is_open, expected_seconds)
        drafted = {}
        for row, ids, fork, num_own in zip(
            rows, proposal.token_ids, proposal.fork, taken, strict=True
        ):
            chains = lay_out(ids, fork, num_own, scheduler.room(row) - 1)
            drafted[row.sequence] = scheduler.with_chains(row, chains)
        plan.rows = [drafted.get(row.sequence, row) for row in plan.rows]
        plan.num_tokens = sum(row.num_tokens for row in plan.rows)

    def launched(self, plan: Plan) -> None:
        if self._is_drafting and (rows := [row for row in plan.rows if not row.is_decode]):
            self.drafter.follow(rows)

    def landed(self, plan: Plan) -> None:
        """Call this once the step's tokens have been committed."""
        now = time.perf_counter()
        seconds, self._last_landing = now - self._last_landing, now
        self.acceptance.fade()
        drafted = self._round if self._round and self._round.plan is plan else None
        if drafted:
            committed = [row.sequence.token_ids[row.start + 1 :] for row in drafted.rows]
            self.acceptance.learn(drafted.proposal, committed)
            seconds -= drafted.draft_seconds
            self._round = None
        if all(row.is_decode for row in plan.rows):
            self.policy.observe(plan.num_tokens, seconds, drafted=drafted is not None)

    def _load(self, plan: Plan) -> Load:
        limits, num_nodes = self._limits, sum(row.samples for row in plan.rows)
        room = min(limits.max_num_batched_tokens - plan.num_tokens, limits.max_nodes - num_nodes)
        return Load(plan.num_tokens, num_nodes, sum(row.is_decode for row in plan.rows), room)


def _open_rows(plan: Plan) -> list[Row]:
    rows = (row for row in plan.rows if row.is_decode and not row.sequence.is_finished)
    return [row for row in rows if _max_drafts(row) > 0]


def _max_drafts(row: Row) -> int:
    """A row yields one token more than its drafts, and may not pass the request's budget."""
    sequence = row.sequence
    return sequence.num_prompt_tokens + sequence.request.max_tokens - row.start - 2


def _within_budget(rows: list[Row], depth: int) -> np.ndarray:
    """-> bool[R, depth]."""
    return np.arange(depth) < np.array(list(map(_max_drafts, rows)))[:, None]
