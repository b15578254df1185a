"""A drafter that is a smaller model with the same vocabulary, run once for each draft.

Its KV lies under the target's page ids, and is computed only when drafts are wanted. So it costs
nothing while speculation does not pay, and catches up when it does. A hybrid's recurrent state
follows committed tokens only, and drafting carries on from a second copy.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.config import NO_STATE, PAGE_TOKENS
from jaxserve.core.runtime.compiling.compiler import Program
from jaxserve.core.runtime.compiling.transfers import Download, Staging
from jaxserve.core.runtime.compiling.warmup import WarmupShape, bucket_shapes
from jaxserve.core.runtime.model_runner import ModelRunner
from jaxserve.core.runtime.step_inputs import NodesShape
from jaxserve.core.runtime.step_runner import StepRunner
from jaxserve.core.sampling.state import SamplerState, read_slots
from jaxserve.core.scheduling.drafts import Proposal
from jaxserve.core.scheduling.plan import Plan, Prefill, StateUse
from jaxserve.core.scheduling.scheduler import Scheduler
from jaxserve.core.scheduling.sequence import Sequence
from jaxserve.core.speculation.drafter import Drafter
from jaxserve.core.speculation.picking import are_plain, best_two
from jaxserve.models.drafters.head import DraftLogits
from jaxserve.ops.operations import Operations

PAYBACK_ROUNDS = 32  # catching up must pay for itself within this many


class LeadChains(NamedTuple):
    """A round's lead chains so far, on the device, so that no pass waits for the host."""

    token_ids: Array  # i32[S, K]
    newest: Array  # i32[S]


def extend(
    ops: Operations,
    shape: NodesShape,
    variant: tuple[int, bool],
    logits: Array,
    packed: Array,
    slots: SamplerState,
    drafts: LeadChains,
    depth: Array,
) -> tuple[LeadChains, Download]:
    """Add each row's next draft to its lead chain, and download that and the runner-up.

    The variant is a count of rows, and whether all are plain. logits: f32[max R, the drafter's V],
    which may be padded differently from the target's.
    """
    count, is_plain = variant
    slot, vocab_size = shape.views(packed, count).chains.slot, slots.counts.shape[1]
    missing = max(vocab_size - logits.shape[1], 0)
    logits = jnp.pad(logits[:count, :vocab_size], [(0, 0), (0, missing)], constant_values=-jnp.inf)
    inputs = DraftLogits(logits[:, None]), read_slots(slots, slot), drafts.token_ids[slot, None]
    two = best_two(ops, *inputs, depth, is_plain=is_plain)
    best, runner_up = jax.tree.map(lambda field: field[:, 0], two)
    token_ids = drafts.token_ids.at[slot, depth].set(best.token_id, mode="drop")
    newest = drafts.newest.at[slot].set(best.token_id, mode="drop")
    return LeadChains(token_ids, newest), Download.of((best, runner_up))


class SmallModelDrafter(Drafter):
    """Drafts the lead chain with one pass of the small model for each token.

    A hedge is the runner-up alone: going on from it would take passes of its own.
    """

    def __init__(self, model: ModelRunner, target: StepRunner, scheduler: Scheduler) -> None:
        self.model = model
        self._target = target
        self._limits = limits = target.limits
        self._slots, self._pool = scheduler.slots, scheduler.pool
        self._extend = Program(model.compiler, extend, model.ops, model.nodes_shape, donate=(3,))
        upload = model.compiler.upload
        zeros = np.zeros((limits.max_num_seqs, limits.max_drafts), np.int32)
        self._drafts = LeadChains(upload(zeros), upload(zeros[:, 0]))
        # A request that has just ended is still followed, since its pages serve later ones.
        self._none_done = upload(np.zeros(limits.max_num_seqs, bool))
        self._lengths = Staging(model.compiler)
        self._last_leads: dict[Sequence, tuple[int, list[int]]] = {}  # position, drafts with KV

    def propose(self, rows: np.ndarray, depth: int) -> Proposal:
        proposal = Proposal.empty(len(rows), self._limits.num_chains, depth)
        ends = self._ends(rows)
        plan = self._catch_up(ends, samples=True)
        ready = plan.sampling
        if not len(ready):
            return proposal
        downloads = [self._pick(plan, 0)]
        for step in range(1, depth):
            plan = Plan(ready, decode_states=self._states(ready, step))
            self._forward(plan, ahead=step)
            downloads.append(self._pick(plan, step))

        index = {slot: at for at, slot in enumerate(rows.tolist())}
        at = [index[slot] for slot in ready.tolist()]
        for step, download in enumerate(downloads):
            best, runner_up = jax.tree.map(lambda field: field[: len(at)], download.wait())
            hedge = slice(step + 1, step + 2)
            for chains, pick in (
                (slice(0, 1), best),
                (hedge, runner_up),
                (slice(step + 2, None), best),
            ):
                proposal.token_ids[at, chains, step] = pick.token_id[:, None]
                proposal.confidence[at, chains, step] = pick.confidence[:, None]
        sequences, leads = list(ends), proposal.token_ids[:, 0, :-1].tolist()
        self._last_leads = {sequences[i]: (ends[sequences[i]], leads[i]) for i in at}
        return proposal

    def seconds(self, rows: np.ndarray) -> dict[int, float]:
        tokens, nodes = self.model.token_buckets, self.model.node_buckets
        one_pass = tokens.cost(len(rows)) + nodes.cost(len(rows))
        lag = sum(
            end - 1 - self._num_with_kv(sequence, end - 1)
            for sequence, end in self._ends(rows).items()
        )
        backlog = lag * tokens.seconds[-1] / tokens.lengths[-1] / PAYBACK_ROUNDS
        return {
            depth: depth * one_pass + backlog for depth in range(1, self._limits.max_drafts + 1)
        }

    def num_positions(self, depth: int) -> int:
        return depth

    def follow(self, prefills: list[Prefill]) -> None:
        ends = {each.sequence: each.start + each.num_tokens for each in prefills}
        self._catch_up(ends, samples=False)

    def warmup_shapes(self) -> Iterator[WarmupShape]:
        nothing = Plan()
        yield from bucket_shapes(
            self.model.token_buckets, functools.partial(self._forward, nothing)
        )
        yield from bucket_shapes(self.model.node_buckets, functools.partial(self._pick, nothing, 0))
        for count in self.model.node_buckets.lengths:
            yield WarmupShape(functools.partial(self._pick, nothing, 0, count, is_plain=False))

    def _ends(self, rows: np.ndarray) -> dict[Sequence, int]:
        """The length of each row's sequence, its newest token included."""
        ends = zip(rows.tolist(), self._slots.num_planned[rows].tolist(), strict=True)
        return {self._slots.sequences[slot]: end for slot, end in ends}

    def _catch_up(self, ends: dict[Sequence, int], *, samples: bool) -> Plan:
        """Run one pass towards each sequence's end, within a step's budget, the nearest first."""
        plan, budget = Plan(), self._limits.max_num_batched_tokens
        for sequence in sorted(
            ends, key=lambda s: ends[s] - self._num_with_kv(s, ends[s] - samples)
        ):
            start = self._num_with_kv(sequence, ends[sequence] - samples)
            if count := min(ends[sequence] - start, budget):
                is_ready = samples and start + count == ends[sequence]
                states = StateUse(sequence.slot if start else NO_STATE, sequence.slot)
                plan.prefills.append(Prefill(sequence, start, count, is_ready, states=states))
                self._mark_with_kv(sequence, start + count)
                budget -= count
        if plan:
            self._forward(plan)
        return plan

    def _num_with_kv(self, sequence: Sequence, at_most: int) -> int:
        """How many of a sequence's tokens have KV in the small model.

        They are those that it ran, accepted drafts, and those in pages that other requests filled.
        """
        start, lead = self._last_leads.pop(sequence, (-1, []))
        count = sequence.num_mirrored
        if self.model.limits.num_states:  # KV is of no use beyond its state
            return count
        if count == start:
            committed = sequence.token_ids[
                start : self._slots.num_tokens[sequence.slot] - 1
            ].tolist()
            for draft, token_id in zip(lead, committed, strict=False):
                if draft != token_id:
                    break
                count += 1
        while count < at_most and sequence.pages[count // PAGE_TOKENS] in self._pool.mirrored:
            count += PAGE_TOKENS - count % PAGE_TOKENS
        self._mark_with_kv(sequence, count)
        return min(count, at_most)

    def _mark_with_kv(self, sequence: Sequence, num_tokens: int) -> None:
        full = sequence.pages[sequence.num_mirrored // PAGE_TOKENS : num_tokens // PAGE_TOKENS]
        self._pool.mirrored.update(full)
        sequence.num_mirrored = num_tokens

    def _forward(self, plan: Plan, at_least: int = 0, ahead: int = 0) -> Array:
        """Launch the small model. A decode's token lies `ahead` of its slot's newest."""
        length = self._lengths.put((self._slots.num_planned + ahead - 1).astype(np.int32))
        view = self._target.slot_view()
        view = view._replace(last_token=self._drafts.newest, length=length, is_done=self._none_done)
        return self.model.forward(plan, view, at_least)

    def _pick(self, plan: Plan, depth: int, at_least: int = 0, is_plain: bool = True) -> Download:
        nodes, target = self.model.head(plan, at_least), self._target
        is_plain &= are_plain(target.sampler.wants[plan.sampling])
        inputs = self.model.logits, nodes.packed, target.slots, self._drafts, np.int32(depth)
        drafts, picks = self._extend((nodes.num_nodes, is_plain), *inputs)
        if not self.model.compiler.is_ahead:
            self._drafts = drafts
        return picks

    def _states(self, rows: np.ndarray, step: int) -> np.ndarray | None:
        """Each row's StateUse for a hybrid drafter, which writes to the slot's second state."""
        if not self.model.limits.num_states:
            return None
        copy, none = self._limits.max_num_seqs + rows, np.full_like(rows, NO_STATE)
        return np.column_stack([rows if step == 1 else copy, copy, none, none])
