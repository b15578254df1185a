"""The residual stream, norms and the MLP."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxserve.checkpoint.configs.records import ClampedSwiglu, Mlp
from jaxserve.ops.matrices import Linear
from jaxserve.ops.operations import Operations
from pallas_kernels.norm.reference import rms_norm


class Stream(NamedTuple):
    """The residual stream, with the last update not yet added: the next norm fuses the addition."""

    residual: Array  # f32[T, E]
    update: Array  # [T, E]

    @property
    def total(self) -> Array:
        return self.residual + self.update


class RMSNorm(nn.Module):
    eps: float

    def __call__(self, x: Array) -> Array:
        """Normalises the last axis, in float32."""
        scale: Any = self.get_variable("params", "scale")
        return rms_norm(x, scale, self.eps)


def layer_norm(name: str, x: Array, eps: float = 1e-6) -> Array:
    return nn.LayerNorm(eps, dtype=jnp.float32, use_fast_variance=False, name=name)(x)


class AddNorm(nn.Module):
    """Adds the stream's last update and applies an RMS norm, in one kernel."""

    eps: float
    ops: Operations

    def __call__(self, stream: Stream, dtype: DTypeLike | None = None) -> tuple[Array, Array]:
        """The stream's total, f32[T, E], and its norm, by default in a matmul's input dtype."""
        ops = self.ops
        dtype = dtype or ops.matrix.input_dtype(ops.dtype)
        add_norm = ops.on_shards(functools.partial(ops.add_norm, eps=self.eps, dtype=dtype))
        return add_norm(*stream, self.get_variable("params", "scale"))


class GatedMLP(nn.Module):
    spec: Mlp

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """[T, E] -> [T, E]."""
        return Linear(name="down")(gated(self.spec, Linear(name="gate_up")(x)))


def gated(mlp: Mlp, gate_up: Array) -> Array:
    """The gated activation: [T, 2, width] -> f32[T, width]. XLA fuses it into one kernel."""
    gate, up = jnp.unstack(gate_up.astype(jnp.float32), axis=1)
    if isinstance(clamped := mlp.activation, ClampedSwiglu):
        gate, up = jnp.minimum(gate, clamped.limit), jnp.clip(up, -clamped.limit, clamped.limit)
        return (up + 1) * gate * nn.sigmoid(clamped.alpha * gate)
    return (nn.gelu(gate) if mlp.activation == "gelu" else nn.silu(gate)) * up
