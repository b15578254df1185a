"""The drafters that run once for each draft, in one loop on the device: MTP, EAGLE, assistants."""

from typing import Any, NamedTuple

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
from jaxserve.core.scheduling.drafts import NO_DRAFT, draft_codes
from jaxserve.core.scheduling.slots import Slots
from jaxserve.core.speculation.drafter import DeviceDrafter
from jaxserve.core.speculation.picking import Pick, best_two, forked
from jaxserve.models.drafters.chain import ChainLayers
from jaxserve.models.drafters.states import TargetStates
from jaxserve.ops.sharding import sharding


class FromTarget(NamedTuple):
    """What the loop reads of the target's state."""

    states: TargetStates
    pools: list[Any]  # the target's, with None for those that the drafter does not read
    page_tables: Any


def draft_chain(
    layers: ChainLayers,
    limits: Limits,
    variant: tuple[int, bool],
    pools: list[Any],
    drafts: Array,
    slots: SamplerState,
    params: FlatParams,
    target: FromTarget,
    upload: Array,
) -> tuple[list[Any], Array, Download]:
    """Draft a chain for each row. Returns the pools, the slots' drafts, and the picks, [R, C, K].

    The variant is the number of rows, and whether all are plain. upload: i32[3, R] has each row's
    slot, the shift that its images give its positions, and the number of drafts. The passes' KV
    goes where the next tokens' will, and the target's next step overwrites it.
    """
    (slot, shift, depths), variables = upload, {"params": params.tree}
    requests = read_slots(slots, slot)

    def view_at(depth: Array | int) -> Any:
        length = slots.length + depth * layers.spec.has_kv
        ahead = SlotView(None, None, length, slots.is_done, target.page_tables)
        return locate_ahead(limits, ahead, slot, 1)

    def extend(depth: Array, carry: Any) -> Any:
        token_ids, state, pools, picks = carry
        drafter, view = layers.bind(variables), view_at(depth)
        embedded, positions = drafter.embed(token_ids), view.positions + shift
        hidden, state, pools = drafter(embedded, state, positions, view, pools, target.pools)
        logits, lead = drafter.logits(hidden), picks.token_id[:, :1]
        first, second = best_two(layers.ops, logits, requests, lead, depth, is_plain=variant[1])
        picks = picks.with_depth(depth, forked(first, second, depth, limits.num_chains))
        return first.token_id[:, 0], state, pools, picks

    state = target.states.newest(view_at(0)).astype(jnp.float32)
    picks = Pick.blank(len(slot), limits.num_chains, limits.max_drafts)
    *_, pools, picks = lax.fori_loop(
        0, depths[0], extend, (requests.last_token, state, pools, picks)
    )
    drafts = drafts.at[slot].set(picks.token_id.reshape(len(slot), -1), mode="drop")
    return pools, drafts, Download.of(picks)


class ChainDrafter(DeviceDrafter):
    """Drafts the lead chain with one pass for each token.

    A hedge is the runner-up alone: going on from it would take passes of its own.
    """

    def __init__(self, target: StepRunner, layers: ChainLayers, slots: Slots) -> None:
        limits, compiler, split = target.limits, target.compiler, target.model.arch.num_layers
        codes = draft_codes(limits.num_chains, limits.max_drafts)
        chain, depth = np.indices(codes.shape)
        codes[(chain > 0) & (depth >= chain)] = NO_DRAFT
        super().__init__(target, codes, limits.max_num_seqs)
        self._spec, self._slots, self._split = layers.spec, slots, split
        self._read_layers = {attention.kv_layer for attention in layers.spec.layers.attentions}
        outputs = target.state_shardings.pools[split:], *[sharding(compiler.mesh)] * 2
        self._draft = Program(compiler, draft_chain, layers, limits, donate=(0, 1), outputs=outputs)
        self._staging = Staging(compiler)

    def seconds(self, rows: np.ndarray) -> dict[int, float]:
        one_pass = self._full_seconds(rows) / self._limits.max_drafts
        return {depth: depth * one_pass for depth in range(1, self._limits.max_drafts + 1)}

    def num_positions(self, depth: int) -> int:
        return depth * self._spec.has_kv

    def _run(self, rows: np.ndarray, count: int, depth: int, is_plain: bool) -> Download:
        target, upload = self._target, np.zeros((3, count), np.int32)
        upload[0], upload[2] = self._padded(rows, count), depth
        if self._spec.sees_images:
            upload[1, : len(rows)] = self._slots.position_shift[rows]
        state, slots = target.state, target.slots
        assert state.target_states
        target_pools, pools = state.pools[: self._split], state.pools[self._split :]
        read = [pool if at in self._read_layers else None for at, pool in enumerate(target_pools)]
        pools, drafts, picks = self._draft(
            (count, is_plain),
            pools,
            slots.drafts,
            slots._replace(drafts=None),
            target.drafter_params,
            FromTarget(state.target_states, read, target.slot_view().page_tables),
            self._staging.put(upload),
        )
        target.state = state._replace(pools=target_pools + pools)
        target.sampler.slots = slots._replace(drafts=drafts)
        return picks.start()
