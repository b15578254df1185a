"""A smaller model with the same vocabulary, run once for each draft.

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
from jaxserve.models.operations import Operations
from jaxserve.runtime.batch import Download, NodesShape
from jaxserve.runtime.compiler import Program
from jaxserve.runtime.placed_model import PlacedModel
from jaxserve.runtime.runner import Runner
from jaxserve.runtime.warmup import Trial, trials_of
from jaxserve.sampling.state import SamplerState, after_drafts, read_slots
from jaxserve.scheduling.chains import Proposal
from jaxserve.scheduling.pages import PagePool
from jaxserve.scheduling.scheduler import Row
from jaxserve.scheduling.sequence import Sequence
from jaxserve.scheduling.snapshots import StateUse
from jaxserve.sharding import place
from jaxserve.speculation.drafter import Drafter
from jaxserve.speculation.drafting import best_two, has_sampled

PAYBACK_ROUNDS = 32  # catching up must pay for itself within this many


class Drafts(NamedTuple):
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
    drafts: Drafts,
    depth: Array,
) -> tuple[Drafts, Download]:
    """The variant is a count of rows, and whether any is sampled.

    logits: f32[max R, the drafter's V], which may be padded differently from the target's.
    """
    count, is_sampled = variant
    slot, vocab_size = shape.views(packed, count).chains.slot, slots.counts.shape[1]
    missing = max(vocab_size - logits.shape[1], 0)
    logits = jnp.pad(logits[:count, :vocab_size], [(0, 0), (0, missing)], constant_values=-jnp.inf)
    state = read_slots(slots, slot)
    state = after_drafts(state, drafts.token_ids[slot], jnp.full_like(slot, depth))
    best, runner_up = best_two(ops, logits, state, is_sampled)
    token_ids = drafts.token_ids.at[slot, depth].set(best.token_id, mode="drop")
    newest = drafts.newest.at[slot].set(best.token_id, mode="drop")
    return Drafts(token_ids, newest), Download.of((best, runner_up))


class SmallModelDrafter(Drafter):
    """A hedge is the runner-up alone: going on from it would take passes of its own."""

    def __init__(self, model: PlacedModel, target: Runner, pool: PagePool) -> None:
        self.model = model
        self._target = target
        self._limits = limits = target.limits
        self._pool = pool
        self._extend = Program(model.compiler, extend, model.ops, model.nodes_shape, donate=(3,))
        mesh = model.ops.mesh
        zeros = np.zeros((limits.max_num_seqs, limits.max_drafts), np.int32)
        self._drafts = Drafts(place(zeros, mesh), place(zeros[:, 0], mesh))
        # A request that has just ended is still followed, since its pages serve later ones.
        self._none_done = place(np.zeros(limits.max_num_seqs, bool), mesh)
        self._last_leads: dict[Sequence, tuple[int, list[int]]] = {}  # position, drafts with KV

    def propose(self, rows: list[Row], depth: int) -> Proposal:
        proposal = Proposal.empty(len(rows), self._limits.num_chains, depth)
        batch = self._catch_up({row.sequence: row.start + 1 for row in rows}, samples=True)
        ready = [row for row in batch if row.samples]
        if not ready:
            return proposal
        downloads = [self._pick(batch, 0)]
        for step in range(1, depth):
            batch = [self._decode_row(row, step) for row in ready]
            self._forward(batch)
            downloads.append(self._pick(batch, step))

        index = {row.sequence: at for at, row in enumerate(rows)}
        at = [index[row.sequence] for row in ready]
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
        self._last_leads = {
            rows[i].sequence: (rows[i].start + 1, proposal.token_ids[i, 0, :-1].tolist())
            for i in at
        }
        return proposal

    def seconds(self, rows: list[Row]) -> dict[int, float]:
        tokens, nodes = self.model.token_buckets, self.model.node_buckets
        one_pass = tokens.cost(len(rows)) + nodes.cost(len(rows))
        lag = sum(row.start - self._num_known(row.sequence, row.start) for row in rows)
        backlog = lag * tokens.seconds[-1] / tokens.lengths[-1] / PAYBACK_ROUNDS
        return {
            depth: depth * one_pass + backlog for depth in range(1, self._limits.max_drafts + 1)
        }

    def num_positions(self, depth: int) -> int:
        return depth

    def follow(self, rows: list[Row]) -> None:
        self._catch_up({row.sequence: row.start + row.num_tokens for row in rows}, samples=False)

    def trials(self) -> Iterator[Trial]:
        yield from trials_of(self.model.token_buckets, lambda count: self._forward([], count))
        yield from trials_of(self.model.node_buckets, lambda count: self._pick([], 0, count))
        for count in self.model.node_buckets.lengths:
            yield Trial(functools.partial(self._pick, [], 0, count, is_sampled=True))

    def _catch_up(self, ends: dict[Sequence, int], *, samples: bool) -> list[Row]:
        """One pass towards each sequence's end, within a step's budget, the nearest first."""
        rows, budget = [], self._limits.max_num_batched_tokens
        for sequence in sorted(ends, key=lambda s: ends[s] - self._num_known(s, ends[s] - samples)):
            start = self._num_known(sequence, ends[sequence] - samples)
            if count := min(ends[sequence] - start, budget):
                is_ready = samples and start + count == ends[sequence]
                states = StateUse(sequence.slot if start else NO_STATE, sequence.slot)
                rows.append(Row(sequence, start, count, False, samples=is_ready, states=states))
                self._mark_known(sequence, start + count)
                budget -= count
        if rows:
            self._forward(rows)
        return rows

    def _num_known(self, sequence: Sequence, at_most: int) -> int:
        """Tokens that have KV: those it ran, accepted drafts, and other requests' pages."""
        start, lead = self._last_leads.pop(sequence, (-1, []))
        known = sequence.num_mirrored
        if self.model.limits.num_states:  # KV is of no use beyond its state
            return known
        if known == start:
            for draft, token_id in zip(lead, sequence.token_ids[start:-1], strict=False):
                if draft != token_id:
                    break
                known += 1
        while known < at_most and sequence.pages[known // PAGE_TOKENS] in self._pool.mirrored:
            known += PAGE_TOKENS - known % PAGE_TOKENS
        self._mark_known(sequence, known)
        return min(known, at_most)

    def _mark_known(self, sequence: Sequence, num_tokens: int) -> None:
        full = sequence.pages[sequence.num_mirrored // PAGE_TOKENS : num_tokens // PAGE_TOKENS]
        self._pool.mirrored.update(full)
        sequence.num_mirrored = num_tokens

    def _forward(self, rows: list[Row], at_least: int = 0) -> Array:
        return self.model.forward(rows, self._drafts.newest, self._none_done, at_least)

    def _pick(
        self, rows: list[Row], depth: int, at_least: int = 0, is_sampled: bool = False
    ) -> Download:
        nodes = self.model.head(rows, at_least)
        inputs = self.model.logits, nodes.packed, self._target.slots, self._drafts, np.int32(depth)
        drafts, picks = self._extend((nodes.num_nodes, is_sampled or has_sampled(rows)), *inputs)
        if not self.model.compiler.is_ahead:
            self._drafts = drafts
        return picks

    def _decode_row(self, caught_up: Row, step: int) -> Row:
        sequence, start = caught_up.sequence, caught_up.start + caught_up.num_tokens - 1 + step
        copy = self._limits.max_num_seqs + sequence.slot
        states = StateUse(sequence.slot if step == 1 else copy, copy)
        return Row(sequence, start, 1, is_decode=True, samples=True, states=states)
