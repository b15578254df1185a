"""Bring KV and recurrent states in line with the drafts that the verifier kept, on the device."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxserve.config import NO_STATE, PAGE_TOKENS
from jaxserve.core.runtime.compiling.transfers import NO_TOKEN
from jaxserve.core.runtime.model_programs import in_pool
from jaxserve.core.runtime.model_state import ModelState, SlotView, table_of
from jaxserve.core.runtime.step_inputs import NodesShape
from jaxserve.core.scheduling.drafts import NO_DRAFT
from jaxserve.models.drafters.served import Model
from jaxserve.models.recurrent import RecurrentCache, keep_drafts
from pallas_kernels.rope.reference import move_tokens

MOVE_TOKENS = 32  # whose KV is moved at a time


def keep(
    model: Model,
    shape: NodesShape,
    _: None,
    state: ModelState,
    slots: SlotView,
    paths: Array,
    packed: Array,
) -> ModelState:
    """Move a winning hedge's KV into place, and advance all states over the kept drafts.

    paths: i32[R, K+1], as the verifier left them. The slots have advanced already.
    """
    _token, chains, snapshot, _wanting = shape.views(packed)
    limits, slot, pools = shape.limits, chains.slot, state.pools
    is_kept, depth = paths != NO_TOKEN, jnp.arange(paths.shape[1])
    count = is_kept.sum(axis=1)
    start = slots.length.at[slot].get(mode="clip") - count

    if limits.num_chains > 1:  # a hedge that won moves to the lead's place, always backwards
        places = [
            in_pool(table, slot[:, None], start[:, None] + at)
            for table in slots.page_tables
            for at in (paths, depth)
        ]
        moves = jnp.stack(places, axis=2).reshape(paths.size, -1)
        tables = {index: table_of(layer, limits) for index, layer in enumerate(model.arch.layers)}

        def move(layer: int, pool: Array, block: Array) -> Array:
            return move_tokens(pool, *block.T.reshape(-1, 2, len(block))[tables.get(layer, 0)])

        is_moved = (is_kept & (paths != depth)).ravel()
        pools = _in_blocks(pools, False, move, moves, is_moved, MOVE_TOKENS)

    path = jnp.where(is_kept, chains.node[:, 0, :1] + paths, NO_STATE)
    has_drafts = (chains.drafts[:, 0, 0] != NO_DRAFT) & (count > 0)
    if states := state.target_states:
        kept_at = in_pool(slots.page_tables[0], slot[:, None], start[:, None] + depth)
        kept_at = jnp.where(is_kept & has_drafts[:, None], kept_at, NO_TOKEN).ravel()
        is_last, kept = (
            depth == count[:, None] - 1,
            states.by_node.at[path.ravel()].get(mode="clip"),
        )
        state = state._replace(target_states=states.written(kept_at, is_last.ravel(), kept))

    if limits.num_states:
        to_boundary = PAGE_TOKENS - start % PAGE_TOKENS
        # A snapshot comes first, while the slot's state is the old one.
        targets = [(snapshot, to_boundary), (slot, count)]
        folds = jnp.stack([jnp.column_stack([slot, *target, path]) for target in targets], axis=1)
        has_snapshot = has_drafts & (snapshot != NO_STATE) & (to_boundary <= count)
        is_used = jnp.stack([has_snapshot, has_drafts], axis=1).ravel()
        folds = folds.reshape(len(is_used), -1)
        pools = _in_blocks(
            pools,
            True,
            lambda _, *cache_and_block: keep_drafts(model.ops, *cache_and_block),
            folds,
            is_used,
            model.ops.draft_rows_at_once,
        )
    return state._replace(pools=pools)


def _in_blocks(
    pools: list[Any],
    is_recurrent: bool,
    update: Callable[[int, Any, Array], Any],
    lines: Array,
    is_used: Array,
    length: int,
) -> list[Any]:
    """Update the pools of one kind with the used lines, in order and `length` at a time."""
    (order,) = jnp.nonzero(is_used, size=len(lines) + length, fill_value=len(lines))
    chosen = {
        at: pool
        for at, pool in enumerate(pools)
        if pool is not None and isinstance(pool, RecurrentCache) == is_recurrent
    }

    def step(index: Array, carried: dict[int, Any]) -> dict[int, Any]:
        at = lax.dynamic_slice_in_dim(order, index * length, length)
        block = lines.at[at].get(mode="fill", fill_value=NO_STATE)
        return {layer: update(layer, pool, block) for layer, pool in carried.items()}

    chosen = lax.fori_loop(0, -(-is_used.sum() // length), step, chosen)
    return [chosen.get(layer, pool) for layer, pool in enumerate(pools)]
