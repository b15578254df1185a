"""Merge the splits of paged attention, in jax.numpy."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.softmax import Softmax


class Partials(NamedTuple):
    """The attention over each split of one launch. Entries that no token names are undefined."""

    values: Array  # [places, J, lines, D], normalised within the split
    log_totals: Array  # f32[places, J, lines], the log of the split's summed weights
    first_place: Array  # i32[T]. A token's splits lie next to each other.
    num_splits: Array  # i32[T], 0 for a token that is not in this launch
    line: Array  # i32[T], the first of a token's G lines


def merge_splits_xla(
    partials: Sequence[Partials], *, group: int, dtype: DTypeLike, at_once: int = 1
) -> Array:
    """Combine each token's splits into its attention -> [T, H, D], or zeros if it has none.

    `at_once` is how many of a token's splits a kernel should read together.
    """
    (_, num_kv_heads, _, head_dim), num_tokens = partials[0].values.shape, len(partials[0].line)
    softmax = Softmax.empty((num_tokens, num_kv_heads, group, head_dim))
    for part in partials:

        def fold(index: Array, so_far: Softmax, part: Partials = part) -> Softmax:
            place, line = (x[:, None, None] for x in (part.first_place + index, part.line))
            at = place, jnp.arange(num_kv_heads)[:, None], line + jnp.arange(group)
            is_live = (index < part.num_splits)[:, None, None]
            log_total = jnp.where(is_live, part.log_totals[at], -jnp.inf)
            values = jnp.where(is_live[..., None], part.values[at], 0)
            return so_far.with_block(log_total[..., None], lambda share: share * values)

        softmax = lax.fori_loop(0, part.num_splits.max(), fold, softmax)
    return softmax.result().reshape(num_tokens, -1, head_dim).astype(dtype)
