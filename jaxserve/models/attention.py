"""The attention layer, and the choice of what runs it."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from jaxserve.architectures.records import Architecture
from jaxserve.cpu_kernels.calls import paged_attention_native
from jaxserve.models.layers import Linear, RMSNorm
from jaxserve.models.rope import Rotation
from jaxserve.sharding import split_on
from pallas_kernels import (
    PackedRows,
    PagedRows,
    packed_attention,
    packed_attention_xla,
    paged_attention,
    paged_attention_xla,
)

POOL_HEAD_AXIS = 1  # of a layer's pool, [2, J, N, P, D], and of a recurrent layer's arrays


class CacheView(NamedTuple):
    """Where a step's tokens go in every layer's pool, and what they read there."""

    write_at: Array  # i32[T], page * P + offset; padding points past the end
    rows: PagedRows
    recurrent: Any = None  # the RecurrentRows of a hybrid model


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedView:
    """Whole prompts, of which nothing is kept."""

    rows: PackedRows
    is_causal: bool = field(default=False, metadata={"static": True})


@dataclass(frozen=True)
class AttentionBackend:
    name: str  # "pallas", "native" or "xla"
    mesh: Mesh
    interpret: bool = False

    def __call__(
        self, queries: Array, keys_values: Array, pool: Array, view: CacheView
    ) -> tuple[Array, Array]:
        """Store keys_values [T, J, 2, D], then attend queries [T, H, D] -> [T, H, D], new pool."""
        return _store_and_attend(self, queries, keys_values, pool, view)

    def packed(self, queries: Array, keys: Array, values: Array, view: PackedView) -> Array:
        """queries: [T, H, D]; keys, values: [T, J, D] -> [T, H, D]."""
        attend: Any = packed_attention_xla
        if self.name == "pallas":
            attend = functools.partial(packed_attention, interpret=self.interpret)
        heads = split_on(None if keys.shape[1] % self.mesh.size else 1)  # a tower's may not divide
        return jax.shard_map(
            functools.partial(attend, causal=view.is_causal),
            mesh=self.mesh,
            in_specs=(heads, heads, heads, split_on(None)),
            out_specs=heads,
            check_vma=False,
        )(queries, keys, values, view.rows)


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
        attend = paged_attention_native if backend.name == "native" else paged_attention_xla
        return attend(queries, pool, view.rows), pool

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
        self, x: Array, rotation: Rotation, pool: Any, view: CacheView | PackedView
    ) -> tuple[Array, Any]:
        """x: [T, E] -> [T, E], new pool. A packed view has no pool."""
        arch = self.arch
        group = arch.num_heads // arch.num_kv_heads
        # Each KV head lies beside its query heads and their gates, so one split over J shards all.
        parts = group + 2 + group * arch.gated_attention
        qkv = Linear((arch.num_kv_heads, parts, arch.head_dim), arch.qkv_bias, name="qkv")(x)
        queries, keys, values = qkv[:, :, :group], qkv[:, :, group], qkv[:, :, group + 1]
        if arch.qk_norm:
            queries = RMSNorm(arch.norm_eps, name="q_norm")(queries)
            keys = RMSNorm(arch.norm_eps, name="k_norm")(keys)
        queries = rotation.apply(queries).reshape(len(x), arch.num_heads, -1).astype(qkv.dtype)
        keys = rotation.apply(keys).astype(qkv.dtype)
        if isinstance(view, PackedView):
            attended = self.backend.packed(queries, keys, values, view)
        else:
            attended, pool = self.backend(queries, jnp.stack([keys, values], axis=2), pool, view)
        attended = attended.reshape(len(x), -1)
        if arch.gated_attention:
            attended *= nn.sigmoid(qkv[:, :, group + 2 :].astype(jnp.float32)).reshape(len(x), -1)
        return Linear(x.shape[1:], arch.output_bias, name="out")(attended), pool
