"""Attention, the delta rule and the grouped matmul in forms that have a gradient.

The engine's forms use loops whose length depends on the data, which JAX cannot differentiate.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.ops.jax_settings import usual_promotion
from pallas_kernels.delta.reference import CHUNK_TOKENS, DeltaTokens, delta_chunk, delta_fold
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


def padded_attention_xla(
    queries: Array, keys: Array, values: Array, sinks: Array | None, *, window: int | None
) -> Array:
    """Causal attention over B sequences that are padded at their ends to L tokens.

    queries: [B, L, H, D]; keys, values: [B, L, J, D] -> [B, L, H, D]. It holds the scores of only
    one block of queries at a time, in the backward pass too.
    """
    num_sequences, padded_len, num_kv_heads, head_dim = keys.shape
    block = min(padded_len, BLOCK_QUERIES)
    span = min(padded_len, window + block) if window else padded_len
    precision = "highest" if queries.dtype == jnp.float32 else None
    einsum = functools.partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)

    @jax.checkpoint
    def attend(inputs: tuple[Array, Array]) -> Array:
        first, block_queries = inputs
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
        scores = jnp.where((distance >= 0) & (distance < (window or padded_len)), scores, -jnp.inf)
        total = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
        if sinks is not None:
            total = jnp.logaddexp(total, sinks.reshape(1, num_kv_heads, -1, 1, 1))
        weights = jnp.exp(scores - total).astype(block_queries.dtype)
        return einsum("bjgts,bsjd->btjgd", weights, near_values).astype(block_queries.dtype)

    blocks = cut_into_blocks(
        queries.reshape(num_sequences, padded_len, num_kv_heads, -1, head_dim), 1, block
    )
    attended = lax.map(attend, (jnp.arange(0, padded_len, block), blocks))
    return join_blocks(attended, 1, padded_len).reshape(queries.shape)


def delta_padded_xla(tokens: DeltaTokens) -> Array:
    """The delta rule from a zero state, for tokens with the axes [B, L] -> f32[B, L, J, G, V]."""
    padded_len = tokens.keys.shape[1]
    offsets = jnp.arange(min(padded_len, CHUNK_TOKENS))

    @jax.checkpoint
    def run_chunk(state: Array, chunk: DeltaTokens) -> tuple[Array, Array]:
        out, updates = delta_chunk(chunk, offsets[:, None] >= offsets, state)
        return delta_fold(state, updates, offsets[-1] + 1), out

    def run_sequence(sequence: DeltaTokens) -> Array:
        chunks = jax.tree.map(lambda field: cut_into_blocks(field, 0, len(offsets)), sequence)
        *heads, value_dim = sequence.values.shape[1:]
        # The state must vary over the same mesh axes as the tokens.
        state = jnp.zeros_like(sequence.keys, shape=(*heads, sequence.keys.shape[2], value_dim))
        return join_blocks(lax.scan(run_chunk, state, chunks)[1], 0, padded_len)

    return jax.vmap(run_sequence)(tokens)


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
