"""The attention layer. It projects the heads, and its view says what they attend to."""

import functools
from typing import Any, NamedTuple, Protocol

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxserve.checkpoint.configs.records import Attention
from jaxserve.ops.matrices import Linear
from jaxserve.ops.operations import Operations
from pallas_kernels.rope.reference import HeadNorms, Rotation


class Heads(NamedTuple):
    """One layer's queries, keys and values as they were projected, and what turns them."""

    spec: Attention
    ops: Operations
    eps: float
    params: Any  # the layer's, for any sinks and KV scales
    qkv: Array  # [T, J, queries, any key and value and any gates, D]
    norms: HeadNorms
    rotation: Rotation

    def split(self) -> tuple[Array, Array, Array]:
        """Normed and rotated queries, [T, H, D], and keys and values, [T, J, D]."""
        return self.ops.split_heads(
            self.qkv, self.norms, self.rotation, group=self.spec.group, eps=self.eps
        )

    def queries(self) -> Array:
        """The queries of a layer that reads another's KV, and so projects nothing else."""
        return self.ops.rotate_queries(self.qkv, self.norms, self.rotation, eps=self.eps)


class LayerView(Protocol):
    """A step as one layer sees it."""

    @property
    def is_live(self) -> Array | None:
        """bool[T], false for padding, or None if the view does not say."""

    def attend(self, heads: Heads, pool: Any, /) -> tuple[Array, Any]:
        """The attended values, [T, H, D], and the new pool, whose form is the view's to choose."""


class SelfAttention(nn.Module):
    """Grouped-query attention."""

    spec: Attention
    eps: float
    ops: Operations

    @nn.compact
    def __call__(
        self, x: Array, rotation: Rotation, pool: Any, view: LayerView
    ) -> tuple[Array, Any]:
        """x: [T, E] -> [T, E], and the new pool."""
        spec, ops = self.spec, self.ops
        # Each KV head lies beside its query heads and their gates, so one split over J shards all.
        qkv, norms = self._prepare_norms(Linear(name="qkv")(x))
        heads = Heads(spec, ops, self.eps, self.variables["params"], qkv, norms, rotation)
        attended, pool = view.attend(heads, pool)
        attended = attended.reshape(len(x), -1)
        if spec.is_gated:
            gates = qkv[:, :, spec.group + 2 :].reshape(len(x), -1)
            attended = ops.activate(gates, attended, function="sigmoid")
        out = Linear(name="out")(attended)
        if spec.output_bias and ops.matrix.SKIPS_PADDING and view.is_live is not None:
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
