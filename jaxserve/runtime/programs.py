"""The functions that are jitted. Weights and state come in as arguments; new state goes out."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.config import PAGE_TOKENS
from jaxserve.models.attention import CacheView
from jaxserve.models.decoder import Decoder
from jaxserve.models.weight_map import Params
from jaxserve.runtime.batch import NEWEST_TOKEN, BatchShape, Download
from jaxserve.runtime.state import DeviceState, ModelState
from jaxserve.sampling import sampler, scores
from jaxserve.sampling.state import SamplerState
from pallas_kernels import PagedRows


def admit(
    length: Array, slots: SamplerState, slot: Array, num_cached: Array, contents: SamplerState
) -> tuple[Array, SamplerState]:
    slots = jax.tree.map(lambda field, value: field.at[slot].set(value), slots, contents)
    return length.at[slot].set(num_cached), slots


def forward(
    model: Decoder,
    shape: BatchShape,
    params: Params,
    state: ModelState,
    slots: SamplerState,
    packed: Array,
) -> tuple[ModelState, Array]:
    """Run the batch through the model. Also hands on its picks, i32[2, S], for `head`."""
    batch = shape.views(packed)
    query_end = jnp.cumsum(batch.query_len)
    query_start = query_end - batch.query_len
    is_done = slots.is_done.at[batch.slot].get(mode="fill", fill_value=True)
    query_len = jnp.where(is_done, 0, batch.query_len)
    start = state.length.at[batch.slot].get(mode="fill", fill_value=0)

    token = jnp.arange(shape.num_tokens)
    row = jnp.minimum((query_end <= token[:, None]).sum(axis=1), len(query_end) - 1)
    offset = token - query_start[row]
    positions = start[row] + offset
    page = batch.page_table.at[row, positions // PAGE_TOKENS].get(mode="clip")
    past_the_end = state.pools[0].shape[2] * PAGE_TOKENS
    write_at = page * PAGE_TOKENS + positions % PAGE_TOKENS
    view = CacheView(
        write_at=jnp.where(offset < query_len[row], write_at, past_the_end),
        rows=PagedRows(query_start, query_len, start + query_len, batch.page_table),
    )
    newest = slots.last_token.at[batch.slot[row]].get(mode="clip")
    token_ids = jnp.where(batch.token_ids == NEWEST_TOKEN, newest, batch.token_ids)

    outputs: Any = model.apply({"params": params}, token_ids, positions, state.pools, view)
    hidden, pools = outputs
    length = state.length.at[batch.slot].add(query_len, mode="drop")
    return ModelState(pools, length, state.hidden.at[: len(hidden)].set(hidden)), batch.picks


def head(model: Decoder, num_rows: int, params: Params, hidden: Array, picks: Array) -> Array:
    """Only the picked tokens reach the vocabulary -> f32[R, V]."""
    return _logits(model, params, hidden[picks[0, :num_rows]])


def sample(logits: Array, slots: SamplerState, picks: Array) -> tuple[SamplerState, Download]:
    slots, sampled = sampler.sample(logits, slots, picks[1, : len(logits)])
    return slots, Download.of(sampled)


def score(model: Decoder, params: Params, hidden: Array, targets: Array) -> Download:
    """targets: i32[2, R], indices into the step's tokens, and the ids that follow them."""
    return Download.of(scores.score(_logits(model, params, hidden[targets[0]]), targets[1]))


def _logits(model: Decoder, params: Params, hidden: Array) -> Any:
    return model.apply({"params": params}, hidden, method=Decoder.logits)


class Programs:
    """The jits. Output shardings are pinned, so state that comes back never causes a retrace."""

    def __init__(self, shapes: DeviceState) -> None:
        placed = jax.tree.map(lambda shape: shape.sharding, shapes)
        whole = placed.model.length
        self.admit = jax.jit(admit, donate_argnums=(0, 1), out_shardings=whole)
        self.forward = jax.jit(
            forward, static_argnums=(0, 1), donate_argnums=3, out_shardings=(placed.model, whole)
        )
        self.head = jax.jit(head, static_argnums=(0, 1), out_shardings=whole)
        self.sample = jax.jit(sample, donate_argnums=1, out_shardings=whole)
        self.score = jax.jit(score, static_argnums=0, out_shardings=whole)
