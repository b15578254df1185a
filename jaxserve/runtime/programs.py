"""The model's jitted functions. Weights and state come in as arguments; new state goes out."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxserve.config import PAGE_TOKENS
from jaxserve.models.attention import CacheView
from jaxserve.models.block_drafter import Model
from jaxserve.models.decoder import Pictures
from jaxserve.models.recurrence import DeltaCache, RecurrentRows, keep_drafts
from jaxserve.models.weight_map import Params
from jaxserve.runtime.batch import NEWEST_TOKEN, Batch, BatchShape, Download, NodesShape
from jaxserve.runtime.state import ModelState
from jaxserve.sampling import scores
from pallas_kernels import PagedRows
from pallas_kernels.rope_xla import move_tokens


def forward(
    model: Model,
    shape: BatchShape,
    state: ModelState,
    params: Params,
    newest: Array,
    is_done: Array,
    packed: Array,
    pictures: Pictures | None = None,
) -> ModelState:
    """newest: i32[S], the token that follows each slot's KV; is_done: bool[S]."""
    batch = shape.views(packed)
    row, positions, view = locate(shape, batch, is_done)
    stand_in = newest.at[batch.slot[row]].get(mode="clip")
    token_ids = jnp.where(batch.token_ids == NEWEST_TOKEN, stand_in, batch.token_ids)
    inputs = token_ids, positions, state.pools, view, pictures
    outputs: Any = model.apply({"params": params}, *inputs)
    hidden, pools = outputs
    return ModelState(pools, state.hidden.at[: len(hidden)].set(hidden))


def locate(shape: BatchShape, batch: Batch, is_done: Array) -> tuple[Array, Array, CacheView]:
    """-> each token's row and position, i32[T], and where it writes and reads."""
    limits = shape.limits
    query_end = jnp.cumsum(batch.query_len)
    query_start = query_end - batch.query_len
    is_idle = is_done.at[batch.slot].get(mode="fill", fill_value=True)
    query_len = jnp.where(is_idle, 0, batch.query_len)

    token = jnp.arange(shape.num_tokens)
    row = jnp.minimum((query_end <= token[:, None]).sum(axis=1), len(query_end) - 1)
    offset = token - query_start[row]
    place = batch.start[row] + offset
    page = batch.page_table.at[row, place // PAGE_TOKENS].get(mode="clip")
    write_at = page * PAGE_TOKENS + place % PAGE_TOKENS
    write_at = jnp.where(offset < query_len[row], write_at, limits.kv_cache_tokens)

    sees = recurrent = None
    if limits.max_drafts:
        seen = jnp.arange(1 + limits.num_chains * limits.max_drafts)
        in_gap = (seen >= batch.gap_start[:, None]) & (seen < batch.gap_end[:, None])
        sees = (seen <= offset[:, None]) & ~in_gap
    tail_mask = sees if limits.num_chains > 1 else None
    rows = PagedRows(query_start, query_len, batch.start + query_len, batch.page_table, tail_mask)
    if limits.num_states:
        is_decode = batch.token_ids.at[query_start].get(mode="clip") == NEWEST_TOKEN
        recurrent = RecurrentRows._make([query_start, query_len, is_decode, *batch.states.T, sees])
    return row, place - (batch.gap_end - batch.gap_start), CacheView(write_at, rows, recurrent)


def head(
    model: Model,
    shape: NodesShape,
    count: int,
    logits: Array,
    params: Params,
    hidden: Array,
    packed: Array,
) -> Array:
    """Only nodes reach the vocabulary. They fill the first `count` rows of `logits`."""
    own = hidden.at[shape.views(packed, count).token].get(mode="fill", fill_value=0)
    return logits.at[:count].set(_logits(model, params, own))


def score(model: Model, _: None, params: Params, hidden: Array, targets: Array) -> Download:
    """targets: i32[2, R], indices into the step's tokens, and the ids that follow them."""
    logits = _logits(model, params, hidden[targets[0]])
    return Download.of(scores.score(model.ops, logits, targets[1]))


def move(_: None, state: ModelState, moves: Array) -> ModelState:
    """moves: i32[2, T], places in the pools to copy from and to."""
    pools = [p if isinstance(p, DeltaCache) else move_tokens(p, *moves) for p in state.pools]
    return state._replace(pools=pools)


def fold(_: None, state: ModelState, folds: Array) -> ModelState:
    """Bring recurrent states up to the drafts that were kept."""
    pools = [keep_drafts(p, folds) if isinstance(p, DeltaCache) else p for p in state.pools]
    return state._replace(pools=pools)


def _logits(model: Model, params: Params, hidden: Array) -> Any:
    return model.apply({"params": params}, hidden, method="logits")
