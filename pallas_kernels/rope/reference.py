"""Norm and rotate queries and keys, and store keys and values, in jax.numpy."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.fp8 import to_pool
from pallas_kernels.norm.reference import rms_norm


class Rotation(NamedTuple):
    """RoPE's cosines and sines for each token."""

    cos: Array  # f32[T, pairs]
    sin: Array
    query_gain: Array | None = None  # f32[T], for scores with another scale than D ** -0.5

    def apply(self, x: Array) -> Array:
        """Rotate x, [T, ..., D], in f32. Dimension i pairs with i + pairs, and the rest stay."""
        cos, sin = (jnp.expand_dims(part, tuple(range(1, x.ndim - 1))) for part in self[:2])
        first, second, rest = jnp.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
        turned = [first * cos - second * sin, second * cos + first * sin, rest]
        return jnp.concatenate(turned, axis=-1)


class HeadNorms(NamedTuple):
    """The scales of each head's norm, [D] each. `None` leaves that part as it is."""

    queries: Array | None = None
    keys: Array | None = None
    values: Array | None = None


def rotate_queries(heads: Array, norms: HeadNorms, rotation: Rotation, eps: float) -> Array:
    """Norm, rotate and scale the queries: [T, J, G, D] -> [T, H, D]."""
    num_tokens, num_kv_heads, group, head_dim = heads.shape
    turned = rotation.apply(_normed(heads, norms.queries, eps))
    if rotation.query_gain is not None:
        turned *= rotation.query_gain[:, None, None, None]
    return turned.astype(heads.dtype).reshape(num_tokens, num_kv_heads * group, head_dim)


def _normed(heads: Array, scale: Array | None, eps: float) -> Array:
    return heads if scale is None else rms_norm(heads, scale, eps)


def split_heads(
    qkv: Array, norms: HeadNorms, rotation: Rotation, *, group: int, eps: float
) -> tuple[Array, Array, Array]:
    """Split the fused projection, apply the norms, and rotate queries and keys.

    qkv: [T, J, G + 2 or more, D] -> queries [T, H, D], and keys and values [T, J, D].
    """
    queries = rotate_queries(qkv[:, :, :group], norms, rotation, eps)
    keys = rotation.apply(_normed(qkv[:, :, group], norms.keys, eps))
    values = _normed(qkv[:, :, group + 1], norms.values, eps)
    return queries, keys.astype(qkv.dtype), values.astype(qkv.dtype)


def rope_store_xla(
    qkv: Array,
    norms: HeadNorms,
    rotation: Rotation,
    write_at: Array,
    pool: Array,
    *,
    group: int,
    eps: float,
) -> tuple[Array, Array]:
    """Apply `split_heads`, and store keys and values -> the queries, [T, H, D], and the pool.

    qkv: [T, J, G + 2 or more, D] holds each KV head's queries, key and value; `group` is G, which
    may be 0. write_at: i32[T] is page * P + offset, and past the end of the pool for padding.
    """
    queries, keys, values = split_heads(qkv, norms, rotation, group=group, eps=eps)
    return queries, store_tokens(pool, jnp.stack([keys, values], axis=2), write_at)


def store_tokens(pool: Array, keys_values: Array, write_at: Array) -> Array:
    """Write keys_values, [T, J, 2, D], into the pool at write_at, i32[T].

    A value that is not finite would reach even the queries that give it no weight, and their pages
    may be shared. So it is stored as zero beside a NaN key, which affects only the queries that see
    it.
    """
    is_finite = jnp.isfinite(keys_values[:, :, 1:])
    keys_values = jnp.where(is_finite, keys_values, jnp.array([[jnp.nan], [0]], keys_values.dtype))
    return pool.at[_cells(pool, write_at)].set(to_pool(keys_values, pool.dtype), mode="drop")


def store_latents_xla(pool: Array, latents: Array, write_at: Array) -> Array:
    """Write latents, [T, J, D], into a pool that has no separate values, [1, J, N, P, D]."""
    stored = to_pool(latents[:, :, None], pool.dtype)
    return pool.at[_cells(pool, write_at)].set(stored, mode="drop")


def move_tokens(pool: Array, read_at: Array, write_at: Array) -> Array:
    moved = pool.at[_cells(pool, read_at)].get(mode="clip")
    return pool.at[_cells(pool, write_at)].set(moved, mode="drop")


def _cells(pool: Array, places: Array) -> tuple[Array, ...]:
    """The index of the tokens at `places` in the pool.

    It indexes every leading axis, which lets XLA work in place. Slicing one transposes the pool.
    """
    num_halves, num_kv_heads, _, page_tokens, _ = pool.shape
    at, heads = places[:, None, None], jnp.arange(num_kv_heads)[:, None]
    return jnp.arange(num_halves), heads, at // page_tokens, at % page_tokens
