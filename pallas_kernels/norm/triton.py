"""Add and normalise in one Triton kernel."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jax.typing import DTypeLike

from pallas_kernels.triton_rules import launch, padded, warps_for


def add_norm(
    residual: Array,
    update: Array,
    scale: Array,
    *,
    eps: float,
    dtype: DTypeLike,
    interpret: bool = False,
) -> tuple[Array, Array]:
    """`add_norm_xla` as a Triton kernel. One program handles one token."""
    num_tokens, width = residual.shape
    return launch(
        functools.partial(_kernel, eps=eps),
        out_shape=tuple(jax.ShapeDtypeStruct(residual.shape, t) for t in (jnp.float32, dtype)),
        grid=(num_tokens,),
        num_warps=warps_for(padded(width)),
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
