"""The residual stream, norms and the MLP."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxserve.checkpoint.configs.records import BlockConvolution, ClampedSwiglu, Mlp
from jaxserve.ops.matrices import Linear
from jaxserve.ops.operations import Operations


class Stream(NamedTuple):
    """The residual stream, with the last update not yet added: the next norm fuses the addition."""

    residual: Array  # f32[T, E]
    update: Array  # [T, E]

    @property
    def total(self) -> Array:
        return self.residual + self.update


class RMSNorm(nn.Module):
    eps: float
    ops: Operations

    def __call__(self, x: Array) -> Array:
        """Normalises the last axis, in float32."""
        scale: Any = self.get_variable("params", "scale")
        return self.ops.rms_norm(x, scale, eps=self.eps)


class LayerNorm(nn.Module):
    eps: float
    ops: Operations

    def __call__(self, x: Array) -> Array:
        """Normalises the last axis, in float32. It may have no bias."""
        params = self.variables["params"]
        bias = params["bias"] if "bias" in params else jnp.zeros_like(params["scale"])
        return self.ops.layer_norm(x, params["scale"], bias, eps=self.eps)


class AddNorm(nn.Module):
    """Adds the stream's last update and applies an RMS norm, in one kernel."""

    eps: float
    ops: Operations

    def __call__(self, stream: Stream, dtype: DTypeLike | None = None) -> tuple[Array, Array]:
        """The stream's total, f32[T, E], and its norm, by default in a matmul's input dtype."""
        ops = self.ops
        dtype = dtype or ops.activation_dtype
        add_norm = ops.on_shards(functools.partial(ops.add_norm, eps=self.eps, dtype=dtype))
        return add_norm(*stream, self.get_variable("params", "scale"))


class GatedMLP(nn.Module):
    spec: Mlp
    ops: Operations

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """[T, E] -> [T, E]."""
        return Linear(name="down")(gated(self.ops, self.spec, Linear(name="gate_up")(x)))


def gated(ops: Operations, mlp: Mlp, gate_up: Array) -> Array:
    """The MLP's gated activation: [T, 2, width] -> f32[T, width]."""
    if isinstance(clamp := mlp.activation, ClampedSwiglu):
        return ops.gated(gate_up, function="clamped_swiglu", alpha=clamp.alpha, limit=clamp.limit)
    return ops.gated(gate_up, function=mlp.activation)


class ConvolvedBranch(nn.Module):
    """Convolves a branch's input and its output along each block of tokens."""

    spec: BlockConvolution

    @nn.compact
    def __call__(self, x: Array) -> tuple[Array, Callable[[Array], Array]]:
        """x: [T, E] -> the branch's input, and the function that finishes its output."""
        spec, base = self.spec, self.variables["params"]["base"]  # [2, taps, E]
        added = Linear(name="projection")(x).reshape(
            -1, spec.block_tokens, 2, spec.num_taps, x.shape[1] // spec.group_width
        )
        kernels = base + jnp.repeat(added.astype(jnp.float32), spec.group_width, axis=-1)

        def convolve(side: int, values: Array) -> Array:
            blocks = values.reshape(-1, spec.block_tokens, values.shape[1])
            padded = jnp.pad(blocks, [(0, 0), (spec.num_taps - 1, 0), (0, 0)])
            taps = [padded[:, first : first + spec.block_tokens] for first in range(spec.num_taps)]
            total = (jnp.stack(taps[::-1], axis=2) * kernels[:, :, side]).sum(axis=2)
            return total.reshape(values.shape).astype(values.dtype)

        return convolve(0, x), functools.partial(convolve, 1)
