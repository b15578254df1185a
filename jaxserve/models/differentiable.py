"""Attention and the grouped matmul in forms that have a gradient.

The engine's own forms loop as often as the step's data says, which JAX cannot run backwards.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.models.views import PaddedView
from jaxserve.ops.jax_settings import usual_promotion
from pallas_kernels.matmul.reference import grouped_matmul_xla, grouped_outer_xla

BLOCK_QUERIES = 256


def cut_into_blocks(array: Array, axis: int, length: int) -> Array:
    """-> the blocks along a new first axis. Zeros fill the last."""
    padding = [(0, 0)] * array.ndim
    padding[axis] = 0, -array.shape[axis] % length
    shape = *array.shape[:axis], -1, length, *array.shape[axis + 1 :]
    return jnp.moveaxis(jnp.pad(array, padding).reshape(shape), axis, 0)


def join_blocks(blocks: Array, axis: int, length: int) -> Array:
    """Undoes `cut_into_blocks`, for an axis that had this length."""
    blocks = jnp.moveaxis(blocks, 0, axis)
    joined = blocks.reshape(*blocks.shape[:axis], -1, *blocks.shape[axis + 2 :])
    return lax.slice_in_dim(joined, 0, length, axis=axis)


def attend_padded(
    view: PaddedView, queries: Array, *kv: Array, window: int | None, sinks: Array | None
) -> Array:
    """queries: [T, H, D]; kv: keys and values, [T, J, D] -> [T, H, D].

    It holds the scores of one block of queries at a time, in both directions.
    """
    keys, values = map(view.by_sequence, kv)
    count, room, num_kv_heads, head_dim = keys.shape
    block = min(room, BLOCK_QUERIES)
    span = min(room, window + block) if window else room
    precision = "highest" if queries.dtype == jnp.float32 else None
    einsum = functools.partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)

    @jax.checkpoint
    def attend(inputs: tuple[Array, Array]) -> Array:
        first, own = inputs
        start = jnp.clip(first + block - span, 0, room - span)
        near_keys, near_values = (
            lax.dynamic_slice_in_dim(x, start, span, 1) for x in (keys, values)
        )
        behind = (
            jnp.minimum(first + jnp.arange(block), room - 1)[:, None] - start - jnp.arange(span)
        )
        scores = einsum("btjgd,bsjd->bjgts", own, near_keys) * head_dim**-0.5
        scores = jnp.where((behind >= 0) & (behind < (window or room)), scores, -jnp.inf)
        total = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
        if sinks is not None:
            total = jnp.logaddexp(total, sinks.reshape(1, num_kv_heads, -1, 1, 1))
        weights = jnp.exp(scores - total).astype(own.dtype)
        return einsum("bjgts,bsjd->btjgd", weights, near_values).astype(own.dtype)

    blocks = cut_into_blocks(queries.reshape(count, room, num_kv_heads, -1, head_dim), 1, block)
    attended = lax.map(attend, (jnp.arange(0, room, block), blocks))
    return join_blocks(attended, 1, room).reshape(queries.shape)


def grouped_matmul(x: Array, matrices: Array, sizes: Array) -> Array:
    """As the kernel. In both directions, a row meets only the matrix of its group."""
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
def _backward(inputs: Any, slope: Array) -> tuple[Array, Array, None]:
    x, matrices, sizes = inputs
    slope = slope.astype(x.dtype)
    of_x = grouped_matmul_xla(slope, matrices.swapaxes(1, 2), sizes)
    return of_x.astype(x.dtype), grouped_outer_xla(slope, x, sizes).astype(matrices.dtype), None


_grouped.defvjp(_forward, _backward)
