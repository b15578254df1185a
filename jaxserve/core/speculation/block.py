"""The DFlash and DSpark drafters, which get all of a round's drafts from one pass over a block."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.config import Limits
from jaxserve.core.runtime.compiling.compiler import Program
from jaxserve.core.runtime.compiling.transfers import Download, Staging
from jaxserve.core.runtime.compiling.warmup import WarmupShape, bucket_shapes
from jaxserve.core.runtime.model_programs import locate
from jaxserve.core.runtime.model_state import ModelState, SlotView
from jaxserve.core.runtime.step_inputs import FROM_SLOT, Batch, Work
from jaxserve.core.runtime.step_runner import StepRunner
from jaxserve.core.sampling.state import SamplerState, read_slots
from jaxserve.core.scheduling.buckets import Buckets
from jaxserve.core.scheduling.drafts import Proposal, draft_codes
from jaxserve.core.speculation.draft_policy import HOPE
from jaxserve.core.speculation.drafter import Drafter, best_two, draft_chains
from jaxserve.models.block_drafter import WithBlockDrafter
from jaxserve.models.weight_maps.weight import Params
from jaxserve.ops.sharding import sharding

# How far a slot's forecast moves towards each round's confidence, and at each proposal towards
# HOPE, so that a slot whose drafts were dropped is tried again.
ROUND_WEIGHT, HOPE_WEIGHT = 0.3, 0.02


def run_blocks(
    model: WithBlockDrafter,
    limits: Limits,
    _: int,
    state: ModelState,
    params: Params,
    slots: SlotView,
    slot: Array,
) -> tuple[ModelState, Array]:
    """Run a block for each of `slot`, i32[R], and return each draft's hidden state, f32[R, K, E].

    A block's KV goes where the next tokens' will, and the target's next step overwrites it.
    """
    length = model.drafter.block.num_tokens
    no_gap, ones = jnp.zeros(len(slot) * length, jnp.int32), jnp.ones_like(slot)
    batch = Batch(no_gap, no_gap, no_gap, FROM_SLOT * ones, length * ones, slot, *jnp.zeros((3, 0)))
    _row, view = locate(limits, batch, slots)
    anchors = slots.last_token.at[slot].get(mode="fill", fill_value=0)
    inputs = anchors, state.pools, view
    outputs: Any = model.apply({"params": params}, *inputs, method="run_block")
    hidden, pools = outputs
    return state._replace(pools=pools), hidden[:, : limits.max_drafts]


def draft(
    model: WithBlockDrafter,
    limits: Limits,
    variant: tuple[int, bool],
    slots: SamplerState,
    params: Params,
    slot: Array,
    hidden: Array,
) -> tuple[SamplerState, Download]:
    """Pick drafts from the hidden states. Returns the slots with them, and the picks, [R, C, K].

    The variant is the number of rows, and whether any is sampled.
    """

    def call(method: str, *args: Any) -> Any:
        return model.apply({"params": params}, *args, method=method)

    requests = read_slots(slots, slot)
    choose = functools.partial(best_two, model.ops, is_sampled=variant[1])
    logits = call("draft_logits", hidden.reshape(-1, hidden.shape[2])).reshape(
        *hidden.shape[:2], -1
    )
    bias_after = functools.partial(call, "bias_after")
    picks = draft_chains(logits, requests, bias_after, limits.num_chains, choose)
    if model.drafter.block.has_confidence_head:
        previous = jnp.column_stack([requests.last_token, picks.token_id[:, 0, :-1]])
        lead = call("confidence", hidden, previous)
        picks = picks._replace(confidence=picks.confidence.at[:, 0].set(jnp.nan_to_num(lead)))
    drafts = slots.drafts.at[slot].set(picks.token_id.reshape(len(slot), -1), mode="drop")
    return slots._replace(drafts=drafts), Download.of(picks)


class BlockDrafter(Drafter):
    """Drafts a block at a time, and leaves the drafts on the device.

    Its weights and pools are part of the target's, whose every step writes its context. The host
    chooses each row's chains before their drafts exist, from the confidence of the slot's last
    rounds.
    """

    IS_ON_DEVICE = True

    def __init__(self, target: StepRunner) -> None:
        assert isinstance(target.model, WithBlockDrafter)
        self._target = target
        self._limits = limits = target.limits
        self._block_tokens = target.model.drafter.block.num_tokens
        # More rows than this would need more memory than is set aside for the verifier.
        most = limits.max_nodes // max(limits.max_drafts // 4, limits.num_chains)
        self._row_buckets = Buckets(max(min(most, limits.max_num_seqs), 1))
        self._codes = draft_codes(limits.num_chains, limits.max_drafts)
        self._confidence = np.full((limits.max_num_seqs, *self._codes.shape), HOPE, np.float32)
        compiler, model = target.compiler, target.model
        outputs = target.state_shardings, sharding(compiler.mesh)
        self._run_blocks = Program(
            compiler, run_blocks, model, limits, donate=(0,), outputs=outputs
        )
        self._draft = Program(compiler, draft, model, limits, donate=(0,))
        self._staging = Staging(compiler)

    def propose(self, rows: np.ndarray, depth: int) -> Proposal:
        proposal = Proposal.empty(len(rows), self._limits.num_chains, depth)
        rows = rows[: self._row_buckets.lengths[-1]]
        self._confidence[rows] += HOPE_WEIGHT * (HOPE - self._confidence[rows])
        proposal.token_ids[: len(rows)] = self._codes[:, :depth]
        proposal.confidence[: len(rows)] = self._confidence[rows, :, :depth]
        return proposal

    def launch(self, rows: np.ndarray) -> Callable[[], np.ndarray]:
        download = self.launch_rows(rows, self._target.sampler.wants[rows, Work.NOISE].any())

        def fetch() -> np.ndarray:
            picks, old = download.wait(), self._confidence[rows]
            self._confidence[rows] = old + ROUND_WEIGHT * (picks.confidence[: len(rows)] - old)
            return picks.token_id[: len(rows)]

        return fetch

    def seconds(self, rows: np.ndarray) -> dict[int, float]:
        count = min(len(rows), self._row_buckets.lengths[-1])
        return {self._limits.max_drafts: self._row_buckets.cost(count) * len(rows) / count}

    def num_positions(self, depth: int) -> int:
        return self._block_tokens

    def warmup_shapes(self) -> Iterator[WarmupShape]:
        no_rows = np.zeros(0, np.intp)
        yield from bucket_shapes(
            self._row_buckets, functools.partial(self.launch_rows, no_rows, False)
        )
        for count in self._row_buckets.lengths:
            yield WarmupShape(functools.partial(self.launch_rows, no_rows, True, count))

    def launch_rows(self, rows: np.ndarray, is_sampled: Any, at_least: int = 0) -> Download:
        target, count = self._target, self._row_buckets.pad(max(len(rows), at_least))
        slot = np.full(count, self._limits.max_num_seqs, np.int32)
        slot[: len(rows)] = rows
        params, staged = target.params, self._staging.put(slot)
        target.state, hidden = self._run_blocks(
            count, target.state, params, target.slot_view(), staged
        )
        variant = count, bool(is_sampled)
        target.sampler.slots, picks = self._draft(variant, target.slots, params, staged, hidden)
        return picks.start()
