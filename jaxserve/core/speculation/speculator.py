"""Add drafts to a plan when they are expected to pay, and learn from how they did."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jaxserve.config import EngineConfig
from jaxserve.core.runtime.step_runner import StepRunner
from jaxserve.core.scheduling.drafts import NO_DRAFT, Proposal, lay_out
from jaxserve.core.scheduling.plan import Plan
from jaxserve.core.scheduling.scheduler import Scheduler
from jaxserve.core.speculation.draft_policy import Acceptance, DraftPolicy, Load
from jaxserve.core.speculation.drafter import Drafter


@dataclass
class _Round:
    """What was drafted for one step that is in flight."""

    proposal: Proposal  # for every decode of its plan
    host_seconds: float = 0  # that drafting took
    device_seconds: float = 0  # that it was expected to take there
    # For drafts on the device: their rows, and the function that fetches their ids.
    fetch: tuple[np.ndarray, Callable[[], np.ndarray]] | None = None


class Speculator:
    def __init__(
        self, config: EngineConfig, drafter: Drafter, runner: StepRunner, scheduler: Scheduler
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
        self._scheduler, self._slots = scheduler, scheduler.slots
        self._is_drafting = not config.adaptive_speculation
        self._rounds: dict[Plan, _Round] = {}  # of the steps in flight
        self._last_commit = 0.0

    def depth(self, plan: Plan) -> int:
        """How many drafts to ask for, or 0. The step before this plan may still be running."""
        load, budget = self._load(plan), self._budget(plan)
        rows, budget = plan.decodes[budget > 0], budget[budget > 0]
        if not len(rows) or not load.room:
            return 0
        if not self.policy.is_adaptive:
            return self._limits.max_drafts
        seconds = self.drafter.seconds(rows)
        is_open = (np.arange(self._limits.max_drafts) < budget[:, None]).astype(np.float32)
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
        """Have drafts proposed, and add the best to the plan, within the room that it has left."""
        scheduler, load, budget = self._scheduler, self._load(plan), self._budget(plan)
        rows, needed = np.flatnonzero(budget > 0)[: load.room], self.drafter.num_positions(depth)
        rows = rows[scheduler.borrow(plan.decodes[rows], needed) >= needed]
        if not len(rows):
            return
        proposal = Proposal.empty(len(plan.decodes), self._limits.num_chains, depth)
        seconds, started = self.drafter.seconds(plan.decodes[rows])[depth], time.perf_counter()
        offered = self.drafter.propose(plan.decodes[rows], depth)
        proposal.token_ids[rows], proposal.confidence[rows] = offered.token_ids, offered.confidence
        proposed = time.perf_counter()

        is_open = proposal.is_placed & (np.arange(depth) < budget[:, None, None])
        taken = self.policy.select(load, self.acceptance.gains(proposal), is_open, seconds)
        room = scheduler.borrow(plan.decodes, np.where(taken.any(axis=1), 1 + taken.sum(axis=1), 0))
        drafts = lay_out(proposal, taken, room - 1)
        rows = np.flatnonzero(drafts.longest)
        if len(rows):
            scheduler.add_drafts(plan, drafts)
        if not self.drafter.IS_ON_DEVICE:
            self._rounds[plan] = _Round(proposal, host_seconds=proposed - started)
            self.policy.observe_drafter(proposed - started, seconds)
        elif len(rows):
            fetch = rows, self.drafter.launch(plan.decodes[rows])
            self._rounds[plan] = _Round(proposal, device_seconds=seconds, fetch=fetch)

    def fetch_drafts(self, plan: Plan) -> None:
        """Put ids in place of a launched plan's codes. They are ready before the model starts."""
        drafted = self._rounds.get(plan)
        if drafted and drafted.fetch and plan.drafts:
            (rows, fetch), drafted.fetch = drafted.fetch, None
            token_ids = drafted.proposal.token_ids
            token_ids[:], token_ids[rows] = NO_DRAFT, fetch()[:, :, : token_ids.shape[2]]
            np.copyto(plan.drafts.token_ids, token_ids, where=plan.drafts.offsets > 0)

    def launched(self, plan: Plan) -> None:
        if self._is_drafting and plan.prefills:
            self.drafter.follow(plan.prefills)

    def committed(self, plan: Plan, token_ids: np.ndarray, counts: np.ndarray) -> None:
        """Learn from a step, whose decodes each kept the first `counts` of their `token_ids`."""
        now = time.perf_counter()
        seconds, self._last_commit = now - self._last_commit, now
        self.acceptance.fade()
        self.fetch_drafts(plan)
        if drafted := self._rounds.pop(plan, None):
            depth = drafted.proposal.token_ids.shape[2]
            truth = np.where(np.arange(depth) < counts[:, None], token_ids[:, :depth], NO_DRAFT)
            self.acceptance.learn(drafted.proposal, truth)
        if not plan.prefills:
            host, device = (drafted.host_seconds, drafted.device_seconds) if drafted else (0, 0)
            self.policy.observe(
                plan.num_tokens, seconds - host, drafted=bool(drafted), drafting=device
            )

    def _load(self, plan: Plan) -> Load:
        limits, num_tokens, num_nodes = self._limits, plan.num_tokens, plan.num_nodes
        room = min(limits.max_num_batched_tokens - num_tokens, limits.max_nodes - num_nodes)
        return Load(num_tokens, num_nodes, len(plan.decodes), room)

    def _budget(self, plan: Plan) -> np.ndarray:
        """The most drafts for each decode, which yields one token more than it drafts."""
        slots, decodes = self._slots, plan.decodes
        left = slots.longest[decodes] - slots.num_planned[decodes] - 1
        return left * (slots.is_decoding & slots.may_draft)[decodes]
