"""Add an update to the residual stream and normalise the sum: a Pallas kernel and its twin."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jax.typing import DTypeLike

from pallas_kernels.triton_rules import padded, warps_for


def rms_norm(x: Array, scale: Array, eps: float) -> Array:
    """Normalises the last axis -> float32."""
    x = x.astype(jnp.float32)
    return x / jnp.sqrt(jnp.square(x).mean(axis=-1, keepdims=True) + eps) * scale


def add_norm_xla(
    residual: Array, update: Array, scale: Array, *, eps: float, dtype: DTypeLike
) -> tuple[Array, Array]:
    """The same contract as `add_norm`, on any device."""
    total = residual + update
    return total, rms_norm(total, scale, eps).astype(dtype)


def add_norm(
    residual: Array,
    update: Array,
    scale: Array,
    *,
    eps: float,
    dtype: DTypeLike,
    interpret: bool = False,
) -> tuple[Array, Array]:
    """residual: f32[T, E]; update: [T, E]; scale: [E] -> their sum, and its RMSNorm in `dtype`."""
    num_tokens, width = residual.shape
    return pl.pallas_call(
        functools.partial(_kernel, eps=eps),
        out_shape=tuple(jax.ShapeDtypeStruct(residual.shape, t) for t in (jnp.float32, dtype)),
        grid=(num_tokens,),
        compiler_params=plt.CompilerParams(num_warps=warps_for(padded(width)), num_stages=1),
        interpret=interpret,
        name="add_norm",
    )(residual, update, scale)


def _kernel(
    residual_ref: Any, update_ref: Any, scale_ref: Any, total_ref: Any, out_ref: Any, *, eps: float
) -> None:
    token, width = pl.program_id(0), residual_ref.shape[1]
    column = jnp.arange(padded(width))
    is_used = column < width

    def load(ref: Any) -> Array:
        return plt.load(ref, mask=is_used, other=0).astype(jnp.float32)

    total = load(residual_ref.at[token, column]) + load(update_ref.at[token, column])
    normed = total / jnp.sqrt((total * total).sum() / width + eps) * load(scale_ref.at[column])
    plt.store(total_ref.at[token, column], total, mask=is_used)
    plt.store(out_ref.at[token, column], normed.astype(out_ref.dtype), mask=is_used)
