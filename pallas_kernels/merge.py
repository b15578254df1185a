"""Merge the splits of paged attention: a Pallas kernel and its twin. S counts the splits."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jax.typing import DTypeLike

from pallas_kernels.triton_rules import padded

BLOCK_VALUES = 2048  # of all splits, in one program


def merge_splits_xla(parts: Array, log_totals: Array, at: Array, dtype: DTypeLike) -> Array:
    """The same contract as `merge_splits`, on any device."""
    shares = jax.nn.softmax(log_totals[:, at], axis=0)[..., None]
    merged = (parts[:, at] * shares).sum(axis=0)
    return jnp.where((at < parts.shape[1])[:, None, None], merged, 0).astype(dtype)


def merge_splits(
    parts: Array, log_totals: Array, at: Array, dtype: DTypeLike, *, interpret: bool = False
) -> Array:
    """parts: [S, places, H, D]; log_totals: f32[S, places, H], their weights' logs -> [T, H, D].

    at: i32[T] is each token's place. A token whose place is past the end comes out as zeros.
    """
    num_splits, num_places, num_heads, head_dim = parts.shape
    width = num_heads * head_dim
    block = min(BLOCK_VALUES // pl.next_power_of_2(num_splits), padded(width))
    merged = pl.pallas_call(
        functools.partial(_kernel, block=block, head_dim=head_dim),
        out_shape=jax.ShapeDtypeStruct((len(at), width), dtype),
        grid=(len(at), pl.cdiv(width, block)),
        compiler_params=plt.CompilerParams(num_warps=4, num_stages=1),
        interpret=interpret,
        name="merge_splits",
    )(parts.reshape(num_splits, num_places, width), log_totals, at)
    return merged.reshape(len(at), num_heads, head_dim)


def _kernel(
    parts_ref: Any, log_totals_ref: Any, at_ref: Any, out_ref: Any, *, block: int, head_dim: int
) -> None:
    num_splits, num_places, width = parts_ref.shape
    token, column = pl.program_id(0), pl.program_id(1) * block + jnp.arange(block)
    place, split = at_ref[token], jnp.arange(pl.next_power_of_2(num_splits))[:, None]
    cells = (split < num_splits) & (column < width)[None] & (place < num_places)
    head = lax.div(column, head_dim)[None]
    log_totals = plt.load(log_totals_ref.at[split, place, head], mask=cells, other=-jnp.inf)
    parts = plt.load(parts_ref.at[split, place, column[None]], mask=cells, other=0)
    shares = jnp.exp(log_totals - log_totals.max(axis=0, keepdims=True))
    merged = jnp.where(place < num_places, (parts * shares).sum(axis=0) / shares.sum(axis=0), 0)
    plt.store(out_ref.at[token, column], merged.astype(out_ref.dtype), mask=column < width)
