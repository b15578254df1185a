"""The attention layer, over paged KV, packed prompts or padded sequences."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxserve.checkpoint.configs.records import Attention
from jaxserve.models.views import CacheView, LayerView, PackedView, PaddedView
from jaxserve.ops.matrices import Linear
from jaxserve.ops.operations import Operations
from pallas_kernels.rope.reference import HeadNorms, Rotation

POOL_HEAD_AXIS = 1  # of a layer's pool, [2, J, N, P, D], and of a recurrent layer's arrays


def attend_packed(
    ops: Operations, queries: Array, keys: Array, values: Array, view: PackedView
) -> Array:
    """Attention within each of several sequences that lie end to end, with no KV cache.

    queries: [T, H, D]; keys, values: [T, J, D] -> [T, H, D].
    """
    heads = None if keys.shape[1] % ops.num_shards else 1  # a vision tower's may not divide
    attend = functools.partial(ops.attend_packed, causal=view.is_causal)
    return ops.on_shards(attend, (heads, heads, heads, None), heads)(
        queries, keys, values, view.rows
    )


def rope_store(ops: Operations, group: int, eps: float) -> Callable[..., tuple[Array, Array]]:
    """`ops.rope_store`, sharded over the mesh. It takes (qkv, norms, rotation, write_at, pool)."""
    store = functools.partial(ops.rope_store, group=group, eps=eps)
    return ops.on_shards(store, (1, None, None, None, POOL_HEAD_AXIS), (1, POOL_HEAD_AXIS))


class SelfAttention(nn.Module):
    """Grouped-query attention. The type of the view says where keys and values come from."""

    spec: Attention
    eps: float
    ops: Operations

    @nn.compact
    def __call__(
        self, x: Array, rotation: Rotation, pool: Any, view: LayerView
    ) -> tuple[Array, Any]:
        """x: [T, E] -> [T, E], new pool. With a padded view, the pool is the keys and values."""
        spec, ops, group = self.spec, self.ops, self.spec.group
        # Each KV head lies beside its query heads and their gates, so one split over J shards all.
        qkv, norms = self._prepare_norms(Linear(name="qkv")(x))
        if isinstance(view, PackedView):
            heads = ops.split_heads(qkv, norms, rotation, group=group, eps=self.eps)
            attended = attend_packed(ops, *heads, view)
        elif isinstance(view, PaddedView):
            if spec.kv_layer is None:
                queries, *pool = ops.split_heads(qkv, norms, rotation, group=group, eps=self.eps)
            else:
                queries = ops.rotate_queries(qkv, norms, rotation, eps=self.eps)
            sinks: Any = self.get_variable("params", "sinks")
            by_sequence = map(view.by_sequence, (queries, *pool))
            attended = ops.attend_padded(*by_sequence, sinks, window=spec.window)
        elif spec.kv_layer is None:
            store = rope_store(ops, group, self.eps)
            scaled = *self._divide_by_kv_scales(qkv, norms), self._fold_in_key_scale(rotation)
            queries, pool = store(*scaled, view.write_at, pool)
            attended = self._attend(queries, pool, view)
        else:
            queries = ops.rotate_queries(
                qkv, norms, self._fold_in_key_scale(rotation), eps=self.eps
            )
            attended, pool = self._attend(queries, pool, view), None
        attended = attended.reshape(len(x), -1)
        if spec.is_gated:
            gates = qkv[:, :, group + 2 :].reshape(len(x), -1)
            attended = ops.activate(gates, attended, function="sigmoid")
        out = Linear(name="out")(attended)
        if spec.output_bias and ops.matrix.SKIPS_PADDING and isinstance(view, CacheView):
            out = jnp.where(view.is_live[:, None], out, 0)
        return out, pool

    def _prepare_norms(self, qkv: Array) -> tuple[Array, HeadNorms]:
        """Apply any norm that spans all heads, and return the per-head norms for RoPE to apply."""
        spec, params = self.spec, self.variables["params"]
        scales: Any = [
            params[name]["scale"] if name in params else None for name in ("q_norm", "k_norm")
        ]
        ones = jnp.ones(spec.head_dim, jnp.float32) if spec.norms_values else None
        if spec.qk_norm != "all heads":
            return qkv, HeadNorms(scales[0], scales[1], ones)
        *parts, rest = jnp.split(qkv, [spec.group, spec.group + 1], axis=2)
        norm = functools.partial(self.ops.rms_norm, eps=self.eps)
        normed = [
            norm(part.reshape(len(qkv), -1), scale.ravel()).reshape(part.shape)
            for part, scale in zip(parts, scales, strict=True)
        ]
        return jnp.concatenate([*normed, rest], axis=2, dtype=qkv.dtype), HeadNorms(values=ones)

    def _divide_by_kv_scales(self, qkv: Array, norms: HeadNorms) -> tuple[Array, HeadNorms]:
        """Divide keys and values by the checkpoint's scales, if it has any, for an fp8 pool.

        Queries and results are multiplied by the same scales, so no kernel needs to know of them.
        """
        params, group = self.variables["params"], self.spec.group
        for name, part, place in (("k_scale", "keys", group), ("v_scale", "values", group + 1)):
            if name in params and (norm := getattr(norms, part)) is not None:
                norms = norms._replace(**{part: norm / params[name]})
            elif name in params:
                divisors = jnp.where(jnp.arange(qkv.shape[2]) == place, params[name], 1)
                qkv = (qkv / divisors[None, None, :, None]).astype(qkv.dtype)
        return qkv, norms

    def _fold_in_key_scale(self, rotation: Rotation) -> Rotation:
        """Make the rotation multiply queries by the scale that stored keys were divided by."""
        scale: Any = self.get_variable("params", "k_scale")
        if scale is None:
            return rotation
        gain = rotation.query_gain
        gain = jnp.ones(len(rotation.cos), jnp.float32) if gain is None else gain
        return rotation._replace(query_gain=gain * scale)

    def _attend(self, queries: Array, pool: Array, view: CacheView) -> Array:
        def attend(queries: Array, pool: Array, view: CacheView, sinks: Array | None) -> Array:
            return self.ops.attend(
                queries, pool, view.rows, first_seen=view.first_seen, sinks=sinks
            )

        sinks: Any = self.get_variable("params", "sinks")
        scale: Any = self.get_variable("params", "v_scale")
        attended = self.ops.on_shards(attend, (1, POOL_HEAD_AXIS, None, 0), 1)(
            queries, pool, view, sinks
        )
        return attended if scale is None else (attended * scale[0]).astype(attended.dtype)
