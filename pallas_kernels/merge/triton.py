"""Merge the splits of paged attention in a Triton kernel. One program makes part of one token."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jax.typing import DTypeLike

from pallas_kernels.merge.reference import Partials
from pallas_kernels.softmax import NO_SCORE
from pallas_kernels.triton_rules import launch, padded

BLOCK_VALUES = 4096  # of all the splits that a program reads at once


def merge_splits(
    partials: Sequence[Partials],
    *,
    group: int,
    dtype: DTypeLike,
    at_once: int,
    interpret: bool = False,
) -> Array:
    """`merge_splits_xla` as a Triton kernel."""
    (_, num_kv_heads, _, head_dim), num_tokens = partials[0].values.shape, len(partials[0].line)
    width = num_kv_heads * group * head_dim
    block = min(BLOCK_VALUES // at_once, padded(width))
    merged = launch(
        functools.partial(_kernel, group=group, block=block, at_once=at_once),
        out_shape=jax.ShapeDtypeStruct((num_tokens, width), dtype),
        grid=(num_tokens, pl.cdiv(width, block)),
        num_warps=8,
        interpret=interpret,
        name="merge_splits",
    )(list(partials))
    return merged.reshape(num_tokens, -1, head_dim)


def _kernel(
    partial_refs: list[Partials], out_ref: Any, *, group: int, block: int, at_once: int
) -> None:
    token, column = pl.program_id(0), pl.program_id(1) * block + jnp.arange(block)
    head_dim, is_used = partial_refs[0].values.shape[3], column < out_ref.shape[1]
    head, dim = lax.div(column, head_dim)[None], lax.rem(column, head_dim)[None]
    zeros = jnp.zeros(block, jnp.float32)
    sums = zeros + NO_SCORE, zeros, zeros
    for refs in partial_refs:
        first, count, line = (ref[token] for ref in refs[2:])

        def fold(step: Array, sums: Any, bound: Any = (refs, first, count, line)) -> Any:
            (top, total, weighted), (refs, first, count, line) = sums, bound
            index = step * at_once + jnp.arange(at_once)[:, None]
            at = first + index, lax.div(head, group), line + lax.rem(head, group)
            cells = (index < count) & is_used[None]
            log_totals = plt.load(refs.log_totals.at[at], mask=cells, other=-jnp.inf)
            values = plt.load(refs.values.at[*at, dim], mask=cells, other=0)
            new_top = jnp.maximum(top, log_totals.max(axis=0))
            shares, decay = jnp.exp(log_totals - new_top[None]), jnp.exp(top - new_top)
            weighted = weighted * decay + (values * shares).sum(axis=0)
            return new_top, total * decay + shares.sum(axis=0), weighted

        sums = lax.fori_loop(0, pl.cdiv(count, at_once), fold, sums)
    merged = sums[2] / jnp.where(sums[1] > 0, sums[1], 1)
    plt.store(out_ref.at[token, column], merged.astype(out_ref.dtype), mask=is_used)
