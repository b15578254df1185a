"""The attention layer, over paged KV or over packed prompts."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.architectures.records import Architecture
from jaxserve.models.linear import Linear
from jaxserve.models.operations import Operations
from pallas_kernels import PackedRows, PagedRows
from pallas_kernels.rope_xla import HeadNorms, Rotation, split_heads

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


def attend_packed(
    ops: Operations, queries: Array, keys: Array, values: Array, view: PackedView
) -> Array:
    """queries: [T, H, D]; keys, values: [T, J, D] -> [T, H, D]."""
    heads = None if keys.shape[1] % ops.mesh.size else 1  # a vision tower's may not divide
    attend = functools.partial(ops.attend_packed, causal=view.is_causal)
    return ops.on_shards(attend, (heads, heads, heads, None), heads)(
        queries, keys, values, view.rows
    )


def rope_store(ops: Operations, group: int, eps: float) -> Callable[..., tuple[Array, Array]]:
    """The table's operation, over the mesh: (qkv, norms, rotation, write_at, pool)."""
    store = functools.partial(ops.rope_store, group=group, eps=eps)
    return ops.on_shards(store, (1, None, None, None, POOL_HEAD_AXIS), (1, POOL_HEAD_AXIS))


class Attention(nn.Module):
    arch: Architecture
    ops: Operations

    @nn.compact
    def __call__(
        self, x: Array, rotation: Rotation, pool: Any, view: CacheView | PackedView
    ) -> tuple[Array, Any]:
        """x: [T, E] -> [T, E], new pool. A packed view has no pool."""
        arch, ops = self.arch, self.ops
        group, norms = arch.num_heads // arch.num_kv_heads, HeadNorms()
        # Each KV head lies beside its query heads and their gates, so one split over J shards all.
        qkv = Linear(name="qkv")(x)
        if arch.qk_norm:
            params = self.variables["params"]
            norms = HeadNorms(params["q_norm"]["scale"], params["k_norm"]["scale"])
        if isinstance(view, PackedView):
            heads = split_heads(qkv, norms, rotation, group=group, eps=arch.norm_eps)
            attended = attend_packed(ops, *heads, view)
        else:
            store = rope_store(ops, group, arch.norm_eps)
            queries, pool = store(qkv, norms, rotation, view.write_at, pool)
            attend = ops.on_shards(ops.attend, (1, POOL_HEAD_AXIS, None), 1)
            attended = attend(queries, pool, view.rows)
        attended = attended.reshape(len(x), -1)
        if arch.gated_attention:
            attended *= nn.sigmoid(qkv[:, :, group + 2 :].astype(jnp.float32)).reshape(len(x), -1)
        return Linear(name="out")(attended), pool
