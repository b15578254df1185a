"""The DFlash and DSpark drafters, which get all of a round's drafts from one pass over a block."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxserve.config import Limits
from jaxserve.core.runtime.compiling.compiler import Program
from jaxserve.core.runtime.compiling.transfers import Download, Staging
from jaxserve.core.runtime.model_programs import FlatParams, locate_ahead
from jaxserve.core.runtime.model_state import SlotView
from jaxserve.core.runtime.step_runner import StepRunner
from jaxserve.core.sampling.state import SamplerState, read_slots
from jaxserve.core.scheduling.drafts import draft_codes
from jaxserve.core.speculation.drafter import DeviceDrafter
from jaxserve.core.speculation.picking import Pick, best_two, forked
from jaxserve.models.drafters.block import BlockLayers
from jaxserve.ops.sharding import sharding


def run_blocks(
    layers: BlockLayers,
    limits: Limits,
    _: int,
    pools: list[Array],
    params: FlatParams,
    slots: SlotView,
    slot: Array,
) -> tuple[list[Array], Array]:
    """Run a block for each of `slot`, i32[R], and return each draft's hidden state, f32[R, K, E].

    A block's KV goes where the next tokens' will, and the target's next step overwrites it.
    """
    drafter = layers.bind({"params": params.tree})
    view = locate_ahead(limits, slots, slot, layers.spec.num_tokens)
    anchors = slots.last_token.at[slot].get(mode="fill", fill_value=0)
    hidden, pools = drafter(anchors, view.positions, pools, drafter.cache_views(view))
    return pools, hidden[:, : limits.max_drafts]


def draft(
    layers: BlockLayers,
    limits: Limits,
    variant: tuple[int, bool],
    drafts: Array,
    slots: SamplerState,
    params: FlatParams,
    slot: Array,
    hidden: Array,
) -> tuple[Array, Download]:
    """Pick drafts from the hidden states. Returns the slots' drafts, and the picks, [R, C, K].

    The variant is the number of rows, and whether all are plain.
    """
    drafter, requests = layers.bind({"params": params.tree}), read_slots(slots, slot)
    scores, chains = drafter.scores(hidden), (len(slot), limits.num_chains)

    def extend(depth: Array, carry: tuple[Array, Pick]) -> tuple[Array, Pick]:
        previous, picks = carry
        inputs = jax.tree.map(lambda field: field[:, depth], scores), previous
        logits: Any = layers.apply({"params": params.tree}, *inputs, method="logits_after")
        two = best_two(layers.ops, logits, requests, picks.token_id, depth, is_plain=variant[1])
        new = forked(*two, depth, limits.num_chains)
        return new.token_id, picks.with_depth(depth, new)

    start = jnp.broadcast_to(requests.last_token[:, None], chains)
    _, picks = lax.fori_loop(
        0, limits.max_drafts, extend, (start, Pick.blank(*chains, limits.max_drafts))
    )
    if layers.spec.has_confidence_head:
        previous = jnp.column_stack([requests.last_token, picks.token_id[:, 0, :-1]])
        lead = jax.nn.sigmoid(drafter.confidence_logits(hidden, previous))
        picks = picks._replace(confidence=picks.confidence.at[:, 0].set(jnp.nan_to_num(lead)))
    drafts = drafts.at[slot].set(picks.token_id.reshape(len(slot), -1), mode="drop")
    return drafts, Download.of(picks)


class BlockDrafter(DeviceDrafter):
    """Drafts a block at a time. Every step of the target writes its context."""

    def __init__(self, target: StepRunner, layers: BlockLayers) -> None:
        limits, compiler, split = target.limits, target.compiler, target.model.arch.num_layers
        # More rows than this would need more memory than is set aside for the verifier.
        max_rows = limits.max_nodes // max(limits.max_drafts // 4, limits.num_chains)
        super().__init__(target, draft_codes(limits.num_chains, limits.max_drafts), max_rows)
        self._block_tokens, self._own_pools = layers.spec.num_tokens, slice(split, None)
        outputs = target.state_shardings.pools[split:], sharding(compiler.mesh)
        self._run_blocks = Program(
            compiler, run_blocks, layers, limits, donate=(0,), outputs=outputs
        )
        self._draft = Program(compiler, draft, layers, limits, donate=(0,))
        self._staging = Staging(compiler)

    def seconds(self, rows: np.ndarray) -> dict[int, float]:
        return {self._limits.max_drafts: self._full_seconds(rows)}

    def num_positions(self, depth: int) -> int:
        return self._block_tokens

    def _run(self, rows: np.ndarray, count: int, depth: int, is_plain: bool) -> Download:
        target, slot = self._target, self._staging.put(self._padded(rows, count))
        params, pools = target.drafter_params, [*target.state.pools]
        pools[self._own_pools], hidden = self._run_blocks(
            count, pools[self._own_pools], params, target.slot_view(), slot
        )
        target.state = target.state._replace(pools=pools)
        slots = target.slots
        inputs = slots.drafts, slots._replace(drafts=None), params, slot, hidden
        drafts, picks = self._draft((count, is_plain), *inputs)
        target.sampler.slots = slots._replace(drafts=drafts)
        return picks.start()
