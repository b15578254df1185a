"""Projections, norms and the MLP."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxserve.cpu_kernels.calls import Panels, matmul


def linear(x: Array, kernel: Array | Panels, dtype: DTypeLike | None = None) -> Array:
    """Every projection: [T, in] x [in, *out] -> [T, *out], in `dtype` or else the kernel's.

    The input is cast to the kernel's dtype, never the reverse, which would copy the weights.
    """
    if isinstance(kernel, Panels):
        return matmul(x, kernel).astype(dtype or kernel.dtype)
    precision = "highest" if kernel.dtype == jnp.float32 else None  # a GPU's default is TF32
    # Flattening a kernel that is split on an inner axis would gather it onto every device.
    result = dtype or kernel.dtype
    return jnp.tensordot(
        x.astype(kernel.dtype), kernel, 1, precision=precision, preferred_element_type=result
    )


class Linear(nn.Module):
    out_shape: tuple[int, ...]
    use_bias: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel: Any = self.get_variable("params", "kernel")
        assert kernel.shape == (x.shape[1], *self.out_shape)
        y = linear(x, kernel)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, self.out_shape)
        return y


class RMSNorm(nn.Module):
    eps: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Normalises the last axis, in float32."""
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        x = x.astype(jnp.float32)
        return x / jnp.sqrt(jnp.square(x).mean(axis=-1, keepdims=True) + self.eps) * scale


class GatedMLP(nn.Module):
    width: int
    use_bias: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """[T, E] -> [T, E]."""
        both = Linear((2, self.width), self.use_bias, name="gate_up")(x).astype(jnp.float32)
        return Linear(x.shape[1:], self.use_bias, name="down")(nn.silu(both[:, 0]) * both[:, 1])
