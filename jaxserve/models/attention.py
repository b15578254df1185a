"""The attention layer, and the choice of what runs it."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from jaxserve.architecture import Architecture
from jaxserve.models.layers import Linear, RMSNorm
from jaxserve.models.rope import Rotation
from jaxserve.sharding import split_on
from pallas_kernels import PagedRows, paged_attention, paged_attention_xla

POOL_HEAD_AXIS = 1  # of a layer's pool, [2, J, N, P, D]


class CacheView(NamedTuple):
    """Where a step's tokens go in every layer's pool, and what they read there."""

    write_at: Array  # i32[T], page * P + offset; padding points past the end
    rows: PagedRows


@dataclass(frozen=True)
class AttentionBackend:
    name: str  # "pallas" or "xla"
    mesh: Mesh
    interpret: bool = False

    def __call__(
        self, queries: Array, keys_values: Array, pool: Array, view: CacheView
    ) -> tuple[Array, Array]:
        """Store keys_values [T, J, 2, D], then attend queries [T, H, D] -> [T, H, D], new pool."""
        return _store_and_attend(self, queries, keys_values, pool, view)


@functools.partial(jax.jit, static_argnums=0)  # so that all layers share one trace
def _store_and_attend(
    backend: AttentionBackend, queries: Array, keys_values: Array, pool: Array, view: CacheView
) -> tuple[Array, Array]:
    def on_shard(
        queries: Array, keys_values: Array, pool: Array, view: CacheView
    ) -> tuple[Array, Array]:
        pool = store_tokens(pool, keys_values, view.write_at)
        if backend.name == "pallas":
            return paged_attention(queries, pool, view.rows, interpret=backend.interpret), pool
        return paged_attention_xla(queries, pool, view.rows), pool

    heads, pool_heads = split_on(1), split_on(POOL_HEAD_AXIS)
    return jax.shard_map(
        on_shard,
        mesh=backend.mesh,
        in_specs=(heads, heads, pool_heads, split_on(None)),
        out_specs=(heads, pool_heads),
        check_vma=False,
    )(queries, keys_values, pool, view)


def store_tokens(pool: Array, keys_values: Array, write_at: Array) -> Array:
    """keys_values: [T, J, 2, D]; write_at: i32[T].

    A value that is not a number would reach even the queries that give it no weight, and their
    pages may be shared. It is stored as zero beside a NaN key, which only those that see it meet.
    """
    is_sound = jnp.isfinite(keys_values[:, :, 1:])
    keys_values = jnp.where(is_sound, keys_values, jnp.array([[jnp.nan], [0]], pool.dtype))
    return pool.at[_cells(pool, write_at)].set(keys_values, mode="drop")


def move_tokens(pool: Array, read_at: Array, write_at: Array) -> Array:
    return store_tokens(pool, pool.at[_cells(pool, read_at)].get(mode="clip"), write_at)


def _cells(pool: Array, places: Array) -> tuple[Array, ...]:
    """Indexing every leading axis lets XLA work in place. Slicing one transposes the pool."""
    _, num_kv_heads, _, page_tokens, _ = pool.shape
    at = places[:, None, None]
    return jnp.arange(2), jnp.arange(num_kv_heads)[:, None], at // page_tokens, at % page_tokens


class Attention(nn.Module):
    arch: Architecture
    backend: AttentionBackend

    @nn.compact
    def __call__(
        self, x: Array, rotation: Rotation, pool: Array, view: CacheView
    ) -> tuple[Array, Array]:
        """x: [T, E] -> [T, E], new pool."""
        arch = self.arch
        group = arch.num_heads // arch.num_kv_heads
        # Each KV head lies beside its query heads, so one split over J shards all three.
        qkv = Linear((arch.num_kv_heads, group + 2, arch.head_dim), arch.qkv_bias, name="qkv")(x)
        queries, keys, values = qkv[:, :, :group], qkv[:, :, group], qkv[:, :, group + 1]
        if arch.qk_norm:
            queries = RMSNorm(arch.norm_eps, name="q_norm")(queries)
            keys = RMSNorm(arch.norm_eps, name="k_norm")(keys)
        queries = rotation.apply(queries).reshape(len(x), arch.num_heads, -1).astype(pool.dtype)
        keys_values = jnp.stack([rotation.apply(keys), values], axis=2).astype(pool.dtype)
        attended, pool = self.backend(queries, keys_values, pool, view)
        out = Linear(x.shape[1:], arch.output_bias, name="out")(attended.reshape(len(x), -1))
        return out, pool
