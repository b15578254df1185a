"""The functions that are jitted. Weights and state come in as arguments; new state goes out."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from jaxserve.config import PAGE_TOKENS
from jaxserve.models.attention import CacheView, move_tokens
from jaxserve.models.block_drafter import Model
from jaxserve.models.decoder import Pictures
from jaxserve.models.recurrence import DeltaCache, RecurrentRows, keep_drafts
from jaxserve.models.weight_map import Params
from jaxserve.runtime.batch import NEWEST_TOKEN, Batch, BatchShape, Download, NodesShape
from jaxserve.runtime.state import ModelState
from jaxserve.sampling import scores, verifier
from jaxserve.sampling.state import SamplerState
from jaxserve.sharding import sharding
from pallas_kernels import PagedRows


def admit(slots: SamplerState, slot: Array, contents: SamplerState) -> SamplerState:
    return jax.tree.map(lambda field, value: field.at[slot].set(value), slots, contents)


def forward(
    model: Model,
    shape: BatchShape,
    params: Params,
    state: ModelState,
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


def head(model: Model, shape: NodesShape, params: Params, hidden: Array, packed: Array) -> Array:
    """Only nodes reach the vocabulary -> f32[N, V]."""
    token, _ = shape.views(packed)
    return _logits(model, params, hidden.at[token].get(mode="fill", fill_value=0))


def verify(
    shape: NodesShape, logits: Array, slots: SamplerState, packed: Array, masks: verifier.Masks
) -> tuple[SamplerState, Download]:
    _, chains = shape.views(packed)
    slots, verified = verifier.verify(logits, slots, chains, masks)
    return slots, Download.of(verified)


def score(model: Model, params: Params, hidden: Array, targets: Array) -> Download:
    """targets: i32[2, R], indices into the step's tokens, and the ids that follow them."""
    return Download.of(scores.score(_logits(model, params, hidden[targets[0]]), targets[1]))


def move(state: ModelState, moves: Array) -> ModelState:
    """moves: i32[2, T], places in the pools to copy from and to."""
    pools = [p if isinstance(p, DeltaCache) else move_tokens(p, *moves) for p in state.pools]
    return state._replace(pools=pools)


def fold(state: ModelState, folds: Array) -> ModelState:
    """Bring recurrent states up to the drafts that were kept."""
    pools = [keep_drafts(p, folds) if isinstance(p, DeltaCache) else p for p in state.pools]
    return state._replace(pools=pools)


def _logits(model: Model, params: Params, hidden: Array) -> Any:
    return model.apply({"params": params}, hidden, method="logits")


class Stage:
    """One part of a model as a program of its own: (params, *inputs) -> outputs.

    It keeps its executables, since JAX's caches may drop one that has been compiled but never run.
    """

    def __init__(self, module: nn.Module, mesh: Mesh) -> None:
        def stage(params: Params, *inputs: Any) -> Any:
            return module.apply({"params": params}, *inputs)

        stage.__name__ = type(module).__name__
        self.jitted = jax.jit(stage, out_shardings=sharding(mesh))
        self._compiled: dict[Any, Any] = {}

    def __call__(self, *args: Any) -> Any:
        return self._for(args)(*args)

    def compile_only(self, *args: Any) -> Any:
        """For shapes that would take long to run -> shapes that stand for the results."""
        return self._for(args).out_info

    def _for(self, args: tuple[Any, ...]) -> Any:
        leaves, structure = jax.tree.flatten(args)
        key = structure, *((leaf.shape, leaf.dtype) for leaf in leaves)
        if key not in self._compiled:
            self._compiled[key] = self.jitted.lower(*args).compile()
        return self._compiled[key]


jit_stage = functools.lru_cache(16)(Stage)  # so that a model of the same shape finds its programs
Call = Callable[..., Any]  # `operator.call`, or `Stage.compile_only` in its place


class Programs:
    """The jits. Output shardings are pinned, so state that comes back never causes a retrace."""

    def __init__(self, shapes: ModelState) -> None:
        self.placed = placed = jax.tree.map(lambda shape: shape.sharding, shapes)
        self.whole = whole = placed.hidden
        self.admit = jax.jit(admit, donate_argnums=0, out_shardings=whole)
        self.forward = jax.jit(
            forward, static_argnums=(0, 1), donate_argnums=3, out_shardings=placed
        )
        self.head = jax.jit(head, static_argnums=(0, 1), out_shardings=whole)
        self.verify = jax.jit(verify, static_argnums=0, donate_argnums=2, out_shardings=whole)
        self.score = jax.jit(score, static_argnums=0, out_shardings=whole)
        self.move = jax.jit(move, donate_argnums=0, out_shardings=placed)
        self.fold = jax.jit(fold, donate_argnums=0, out_shardings=placed)
