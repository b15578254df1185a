"""RMSNorm in jax.numpy."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike


def rms_norm(x: Array, scale: Array, eps: float) -> Array:
    """Normalises the last axis -> float32."""
    x = x.astype(jnp.float32)
    return x / jnp.sqrt(jnp.square(x).mean(axis=-1, keepdims=True) + eps) * scale


def add_norm_xla(
    residual: Array, update: Array, scale: Array, *, eps: float, dtype: DTypeLike
) -> tuple[Array, Array]:
    """residual: f32[T, E]; update: [T, E]; scale: [E] -> their sum, and its RMSNorm in `dtype`."""
    total = residual + update
    return total, rms_norm(total, scale, eps).astype(dtype)
