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
from jaxserve.core.speculation.step_costs import StepCosts

MOST_RESTING = 7  # steps without a decision, which takes the host time too, while none drafts


@dataclass
class _Round:
    """What was drafted for one step that is in flight."""

    proposal: Proposal  # for every decode of its plan
    expected_seconds: float  # of drafting, by the drafter's own account
    # For drafts on the device: their rows, and the function that fetches their ids.
    fetch: tuple[np.ndarray, Callable[[], np.ndarray]] | None = None


class Speculator:
    def __init__(
        self, config: EngineConfig, drafter: Drafter, runner: StepRunner, scheduler: Scheduler
    ) -> None:
        self.drafter = drafter
        self.acceptance = Acceptance()
        self.policy = DraftPolicy(
            StepCosts(runner.token_buckets, runner.node_buckets),
            adaptive=config.adaptive_speculation,
            fixed_hedge=config.hedge != "auto",
        )
        self._limits = runner.limits
        self._scheduler, self._slots = scheduler, scheduler.slots
        self._is_drafting = not config.adaptive_speculation
        self._rounds: dict[Plan, _Round] = {}  # of the steps in flight
        self._last_commit, self._left_device_idle = 0.0, False
        self._num_refusals = self._num_resting = (
            0  # decisions not to draft, and steps until the next
        )

    def depth(self, plan: Plan) -> int:
        """How many drafts to ask for, or 0. The step before this plan may still be running."""
        if not len(plan.decodes):
            return 0
        self.policy.count_step()
        if self._num_resting and not self.policy.is_trying:
            self._num_resting -= 1
            return 0
        load, budget = self._load(plan), self._budget(plan)
        rows, budget = plan.decodes[budget > 0], budget[budget > 0]
        if not len(rows) or not load.room:
            return 0
        if not self.policy.is_adaptive:
            return self._limits.max_drafts
        is_open = np.arange(self._limits.max_drafts) < budget[:, None]
        confidence = self.drafter.forecast(rows)
        if confidence is None:
            chance = np.full(is_open.shape, self.acceptance.overall)
        else:
            chance = self.acceptance.calibrate(confidence)
        gains = np.cumprod(chance, axis=1) * is_open
        depth = self.policy.depth(load, gains, self.drafter.seconds(rows))
        if not self.policy.is_trying:
            self._is_drafting = depth > 0
            self._num_refusals = 0 if depth else self._num_refusals + 1
            self._num_resting = min(self._num_refusals // 2, MOST_RESTING)
        return depth

    def add_drafts(self, plan: Plan, depth: int) -> None:
        """Have drafts proposed, and add the best to the plan, within the room that it has left."""
        scheduler, load, budget = self._scheduler, self._load(plan), self._budget(plan)
        rows, needed = np.flatnonzero(budget > 0)[: load.room], self.drafter.num_positions(depth)
        rows = rows[scheduler.borrow(plan.decodes[rows], needed) >= needed]
        if not len(rows):
            return
        proposal = Proposal.empty(len(plan.decodes), self._limits.num_chains, depth)
        seconds = self.drafter.seconds(plan.decodes[rows])[depth]
        offered = self.drafter.propose(plan.decodes[rows], depth)
        proposal.token_ids[rows], proposal.confidence[rows] = offered.token_ids, offered.confidence

        is_open = proposal.is_placed & (np.arange(depth) < budget[:, None, None])
        taken = self.policy.select(load, self.acceptance.gains(proposal), is_open, seconds)
        room = scheduler.borrow(plan.decodes, np.where(taken.any(axis=1), 1 + taken.sum(axis=1), 0))
        drafts = lay_out(proposal, taken, room - 1)
        rows = np.flatnonzero(drafts.longest)
        if len(rows):
            scheduler.add_drafts(plan, drafts)
        if not self.drafter.IS_ON_DEVICE:
            self._rounds[plan] = _Round(proposal, seconds)
        elif len(rows):
            fetch = rows, self.drafter.launch(plan.decodes[rows], depth)
            self._rounds[plan] = _Round(proposal, seconds, fetch)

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
        # After drafts from the host, a plain step starts on an idle device, and seems slow.
        if not plan.prefills and (drafted or not self._left_device_idle):
            sizes = len(plan.decodes), plan.num_tokens
            self.policy.observe(seconds, *sizes, drafted.expected_seconds if drafted else None)
        self._left_device_idle = bool(drafted) and not self.drafter.IS_ON_DEVICE

    def _load(self, plan: Plan) -> Load:
        limits, num_tokens, num_nodes = self._limits, plan.num_tokens, plan.num_nodes
        room = min(limits.max_num_batched_tokens - num_tokens, limits.max_nodes - num_nodes)
        return Load(num_tokens, num_nodes, len(plan.decodes), room)

    def _budget(self, plan: Plan) -> np.ndarray:
        """The most drafts for each decode, which yields one token more than it drafts."""
        slots, decodes = self._slots, plan.decodes
        left = slots.longest[decodes] - slots.num_planned[decodes] - 1
        return left * (slots.is_decoding & slots.may_draft)[decodes]
