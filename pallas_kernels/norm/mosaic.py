"""Add and normalise in one Mosaic GPU kernel."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.mosaic_rules import Target, load, spread, store


@functools.partial(jax.jit, static_argnames=("eps", "dtype", "interpret"))
def add_norm(
    residual: Array,
    update: Array,
    scale: Array,
    *,
    eps: float,
    dtype: DTypeLike,
    interpret: bool = False,
) -> tuple[Array, Array]:
    """`add_norm_xla` as a Mosaic GPU kernel. One program handles one token."""
    return Target.current(interpret).launch(
        functools.partial(_kernel, eps=eps),
        name="add_norm",
        grid=(len(residual),),
        out_type=tuple(jax.ShapeDtypeStruct(residual.shape, t) for t in (jnp.float32, dtype)),
    )(residual, update, scale)


def _kernel(
    token: Array,
    residual_ref: Any,
    update_ref: Any,
    scale_ref: Any,
    total_ref: Any,
    out_ref: Any,
    *,
    eps: float,
) -> None:
    def read(ref: Any) -> Array:
        return load(ref, spread(ref.shape)).astype(jnp.float32)

    total = read(residual_ref.at[token]) + read(update_ref.at[token])
    store(total_ref.at[token], total)
    gain = lax.rsqrt((total * total).sum() / len(total) + eps)
    store(out_ref.at[token], total * gain * read(scale_ref))
