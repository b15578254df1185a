"""Attention, the delta rule and the grouped matmul in forms that have a gradient.

The engine's forms use loops whose length depends on the data, which JAX cannot differentiate.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.ops.jax_settings import usual_promotion
from pallas_kernels.delta.reference import (
    CHUNK_TOKENS,
    DeltaTokens,
    Updates,
    delta_chunk,
    delta_fold,
)
from pallas_kernels.matmul.reference import grouped_matmul_xla, grouped_outer_xla

BLOCK_QUERIES = 256


def cut_into_blocks(array: Array, axis: int, length: int) -> Array:
    """Cut `axis` into blocks of `length`, stacked on a new first axis. Zeros pad the last."""
    padding = [(0, 0)] * array.ndim
    padding[axis] = 0, -array.shape[axis] % length
    shape = *array.shape[:axis], -1, length, *array.shape[axis + 1 :]
    return jnp.moveaxis(jnp.pad(array, padding).reshape(shape), axis, 0)


def join_blocks(blocks: Array, axis: int, length: int) -> Array:
    """Undo `cut_into_blocks`, for an axis whose original length was `length`."""
    blocks = jnp.moveaxis(blocks, 0, axis)
    joined = blocks.reshape(*blocks.shape[:axis], -1, *blocks.shape[axis + 2 :])
    return lax.slice_in_dim(joined, 0, length, axis=axis)


def num_seen_before(shape: tuple[int, ...], offsets: Array | None, window: int | None) -> Array:
    """i32[B, L]: how many earlier tokens each one sees, within its document and its window."""
    offsets = jnp.broadcast_to(jnp.arange(shape[1]), shape) if offsets is None else offsets
    return jnp.minimum(offsets, window - 1) if window else offsets


def padded_attention_xla(
    queries: Array,
    keys: Array,
    values: Array,
    sinks: Array | None,
    offsets: Array | None,
    *,
    window: int | None,
) -> Array:
    """Causal attention over B rows that are padded at their ends to L tokens.

    queries: [B, L, H, D]; keys, values: [B, L, J, D] -> [B, L, H, D]. offsets: i32[B, L] has each
    token's place in its document, if a row may hold several. It holds the scores of only one block
    of queries at a time, in the backward pass too.
    """
    num_sequences, padded_len, num_kv_heads, head_dim = keys.shape
    block = min(padded_len, BLOCK_QUERIES)
    span = min(padded_len, window + block) if window else padded_len
    precision = "highest" if queries.dtype == jnp.float32 else None
    einsum = functools.partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)

    @jax.checkpoint
    def attend(inputs: tuple[Array, Array, Array]) -> Array:
        first, block_queries, num_seen = inputs
        start = jnp.clip(first + block - span, 0, padded_len - span)
        near_keys, near_values = (
            lax.dynamic_slice_in_dim(x, start, span, 1) for x in (keys, values)
        )
        distance = (
            jnp.minimum(first + jnp.arange(block), padded_len - 1)[:, None]
            - start
            - jnp.arange(span)
        )
        scores = einsum("btjgd,bsjd->bjgts", block_queries, near_keys) * head_dim**-0.5
        is_seen = (distance >= 0) & (distance <= num_seen[:, None, None, :, None])
        scores = jnp.where(is_seen, scores, -jnp.inf)
        total = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
        if sinks is not None:
            total = jnp.logaddexp(total, sinks.reshape(1, num_kv_heads, -1, 1, 1))
        weights = jnp.exp(scores - total).astype(block_queries.dtype)
        return einsum("bjgts,bsjd->btjgd", weights, near_values).astype(block_queries.dtype)

    blocks = cut_into_blocks(
        queries.reshape(num_sequences, padded_len, num_kv_heads, -1, head_dim), 1, block
    )
    num_seen = cut_into_blocks(num_seen_before(keys.shape[:2], offsets, window), 1, block)
    attended = lax.map(attend, (jnp.arange(0, padded_len, block), blocks, num_seen))
    return join_blocks(attended, 1, padded_len).reshape(queries.shape)


def delta_padded_xla(tokens: DeltaTokens, offsets: Array | None) -> Array:
    """The delta rule, from a zero state at the start of each document.

    The tokens have the axes [B, L], and `offsets` is as for attention -> f32[B, L, J, G, V].
    """
    padded_len = tokens.keys.shape[1]
    line = jnp.arange(min(padded_len, CHUNK_TOKENS))
    distance = line[:, None] - line

    @jax.checkpoint
    def run_chunk(state: Array, inputs: tuple[DeltaTokens, Array]) -> tuple[Array, Array]:
        chunk, num_seen = inputs
        sees, continues = (distance >= 0) & (distance <= num_seen[:, None]), num_seen > line
        out, updates = delta_chunk(chunk, sees, state, continues)
        # Only the chunk's last document leaves its state.
        is_last, log_decay = sees[-1][:, None, None], updates.log_decay
        updates = Updates(
            jnp.where(is_last, updates.keys, 0),
            updates.corrections,
            jnp.where(is_last, log_decay, log_decay[-1]),
        )
        return delta_fold(jnp.where(continues[-1], state, 0), updates, line[-1] + 1), out

    def run_row(row: DeltaTokens, num_seen: Array) -> Array:
        chunks = jax.tree.map(lambda field: cut_into_blocks(field, 0, len(line)), (row, num_seen))
        *heads, value_dim = row.values.shape[1:]
        # The state must vary over the same mesh axes as the tokens.
        state = jnp.zeros_like(row.keys, shape=(*heads, row.keys.shape[2], value_dim))
        return join_blocks(lax.scan(run_chunk, state, chunks)[1], 0, padded_len)

    return jax.vmap(run_row)(tokens, num_seen_before(tokens.keys.shape[:2], offsets, None))


def grouped_matmul(x: Array, matrices: Array, sizes: Array) -> Array:
    """The grouped matmul, with a gradient in which a row also meets only its group's matrix."""
    # Under `shard_map` the matrices must vary over the axes of x, as their gradient does.
    return _grouped(x, matrices + jnp.zeros_like(x, matrices.dtype, ()), sizes)


@jax.custom_vjp
@usual_promotion()
def _grouped(x: Array, matrices: Array, sizes: Array) -> Array:
    return grouped_matmul_xla(x, matrices, sizes)


@usual_promotion()
def _forward(*inputs: Array) -> tuple[Array, Any]:
    return grouped_matmul_xla(*inputs), inputs


@usual_promotion()
def _backward(inputs: Any, cotangent: Array) -> tuple[Array, Array, None]:
    x, matrices, sizes = inputs
    cotangent = cotangent.astype(x.dtype)
    x_grad = grouped_matmul_xla(cotangent, matrices.swapaxes(1, 2), sizes)
    return (
        x_grad.astype(x.dtype),
        grouped_outer_xla(cotangent, x, sizes).astype(matrices.dtype),
        None,
    )


_grouped.defvjp(_forward, _backward)
