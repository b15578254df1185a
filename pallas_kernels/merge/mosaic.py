"""Merge the splits of paged attention in a Mosaic GPU kernel.

One program makes some of one token's KV heads. It folds their splits one by one, in order, so the
result does not depend on how many it reads at once.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.merge.reference import Partials
from pallas_kernels.mosaic_rules import Target, filled, load, repeated, spread, store
from pallas_kernels.softmax import NO_SCORE

BLOCK_VALUES = 8192  # of all the splits that a program reads at once


def merge_splits(
    partials: Sequence[Partials],
    *,
    group: int,
    dtype: DTypeLike,
    at_once: int,
    interpret: bool = False,
) -> Array:
    """`merge_splits_xla` as a Mosaic GPU kernel."""
    (_, num_kv_heads, _, head_dim), num_tokens = partials[0].values.shape, len(partials[0].line)
    fit = max(BLOCK_VALUES // (group * head_dim), 1)  # KV heads of one split
    at_once = min(at_once, fit, *(len(each.values) for each in partials))
    heads = max(count for count in range(1, fit // at_once + 1) if num_kv_heads % count == 0)
    merged = Target.current(interpret).launch(
        functools.partial(_kernel, shape=(heads, group, head_dim), at_once=at_once),
        name="merge_splits",
        grid=(num_tokens, num_kv_heads // heads),
        out_type=jax.ShapeDtypeStruct((num_tokens, num_kv_heads, group, head_dim), dtype),
        approx_math=True,
    )(list(partials))
    return merged.reshape(num_tokens, -1, head_dim)


def _kernel(
    token: Array,
    block: Array,
    partial_refs: list[Partials],
    out_ref: Any,
    *,
    shape: tuple[int, int, int],
    at_once: int,
) -> None:
    heads, layout = pl.ds(block * shape[0], shape[0]), spread(shape)
    by_line = layout.reduce(2)

    def fold_list(sums: Any, refs: Partials) -> Any:
        first, count, line = (ref[token] for ref in refs[2:])

        def fold(step: Array, sums: Any) -> Any:
            top, total, weighted = sums
            for offset in range(at_once):  # past the last split, that one is read and weighs 0
                index = step * at_once + offset
                at = first + jnp.minimum(index, count - 1), heads, pl.ds(line, shape[1])
                log_total = load(refs.log_totals.at[at], by_line)
                log_total += jnp.where(index < count, 0, -jnp.inf)
                new_top = jnp.maximum(top, log_total)
                top, decay, share = new_top, jnp.exp(top - new_top), jnp.exp(log_total - new_top)
                values = load(refs.values.at[at], layout).astype(jnp.float32)
                total, weighted = total * decay + share, weighted * across(decay)
                weighted += values * across(share)
            return top, total, weighted

        return lax.fori_loop(0, pl.cdiv(count, at_once), fold, sums)

    def across(each_line: Array) -> Array:
        return repeated(each_line, shape, 2, layout)

    empty = filled(shape[:2], NO_SCORE, by_line), filled(shape[:2], 0, by_line)
    _, total, weighted = functools.reduce(
        fold_list, partial_refs, (*empty, filled(shape, 0, layout))
    )
    store(out_ref.at[token, heads], weighted / across(jnp.where(total > 0, total, 1)))
