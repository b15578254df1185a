"""Operations in jax.numpy whose sums have a fixed order, chiefly for --batch-invariant on a GPU.

Each function has the contract of its reference, whose name ends in `_xla` where it has `_in_order`.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxserve.ops.sharding import TENSOR
from pallas_kernels.rope.reference import HeadNorms, Rotation, rotate_queries, split_heads
from pallas_kernels.sums import sum_in_turn, sum_rows

MAX_SPLITS = 32  # of a context. A step keeps room for all of them, for each of its tokens.
MIN_SPLIT_KEYS = 1024


def split_keys_for(max_positions: int) -> int:
    """The keys in a split of attention. It follows from the model, so that no flag changes it."""
    return max(1 << ((max_positions - 1) // MAX_SPLITS).bit_length(), MIN_SPLIT_KEYS)


def all_reduce_in_order(x: Array) -> Array:
    """Sum over the mesh. NCCL's own all-reduce picks its order by the size of the array."""
    return sum_in_turn(lax.all_gather(x, TENSOR), 0)


def rms_norm_in_order(x: Array, scale: Array, *, eps: float) -> Array:
    x = x.astype(jnp.float32)
    return x / jnp.sqrt(_mean(jnp.square(x)) + eps) * scale


def layer_norm_in_order(x: Array, scale: Array, bias: Array, *, eps: float) -> Array:
    x = x.astype(jnp.float32)
    return rms_norm_in_order(x - _mean(x), scale, eps=eps) + bias


def softmax_in_order(x: Array, *, log: bool = False) -> Array:
    shifted = x - x.max(axis=-1, keepdims=True)
    total = sum_rows(jnp.exp(shifted))[..., None]
    return shifted - jnp.log(total) if log else jnp.exp(shifted) / total


def weighted_sum_in_order(items: Array, weights: Array) -> Array:
    return sum_in_turn(items * weights[:, :, None], 1)


def segment_sum_in_order(x: Array, start: Array, length: Array) -> Array:
    """In each round, a token adds the sum that ends twice as far back in its row as before."""
    offset = jnp.arange(len(x))[:, None] - start
    position = jnp.where((offset >= 0) & (offset < length), offset, 0).sum(axis=1, keepdims=True)
    for shift in (1 << power for power in range((len(x) - 1).bit_length())):
        x = lax.optimization_barrier(x + jnp.where(position >= shift, jnp.roll(x, shift, 0), 0))
    return jnp.where(length[:, None] > 0, x[start + length - 1], 0)


def rotate_queries_in_order(
    heads: Array, norms: HeadNorms, rotation: Rotation, *, eps: float
) -> Array:
    normed = _normed(heads, norms.queries, eps)
    return rotate_queries(normed, HeadNorms(), rotation, eps).astype(heads.dtype)


def split_heads_in_order(
    qkv: Array, norms: HeadNorms, rotation: Rotation, *, group: int, eps: float
) -> tuple[Array, ...]:
    parts = jnp.split(qkv[:, :, : group + 2], [group, group + 1], axis=2)
    normed = [_normed(part, scale, eps) for part, scale in zip(parts, norms, strict=True)]
    joined = jnp.concatenate(normed, axis=2, dtype=jnp.float32)
    heads = split_heads(joined, HeadNorms(), rotation, group=group, eps=eps)
    return tuple(part.astype(qkv.dtype) for part in heads)


def _mean(x: Array) -> Array:
    return sum_rows(x)[..., None] / x.shape[-1]


def _normed(heads: Array, scale: Array | None, eps: float) -> Array:
    return heads if scale is None else rms_norm_in_order(heads, scale, eps=eps)
