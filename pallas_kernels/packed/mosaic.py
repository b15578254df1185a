"""Packed attention on Mosaic GPU: the rows' keys are laid out as pages, for the paged kernel.

Its copies must start at whole tiles of rows. With each row on pages of its own, blocks of keys also
count from the row's start, so where a row lies in the batch does not change its rounding.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.limits import check_head_size
from pallas_kernels.mosaic_rules import MMA_DEPTH, Target
from pallas_kernels.packed.reference import packed_attention_xla
from pallas_kernels.packed.rows import PackedRows, as_paged_extras, check_packed
from pallas_kernels.paged.mosaic import PAGE_TOKENS, Sight, attend_splits, default_shapes
from pallas_kernels.paged.rows import PagedRows, cut_tiles
from pallas_kernels.paged.splits import choose_shapes, list_splits
from pallas_kernels.tiles import max_tiles, split_rows


@functools.partial(jax.jit, static_argnames=("causal", "window", "interpret", "block_keys"))
def packed_attention(
    queries: Array,
    keys: Array,
    values: Array,
    rows: PackedRows,
    *,
    causal: bool = False,
    window: int | None = None,
    bias: Array | None = None,
    interpret: bool = False,
    block_keys: int | None = None,
) -> Array:
    """`packed_attention_xla` as a Mosaic GPU kernel.

    A bias goes to that reference, since Mosaic cannot gather, and on a card so does float32.
    """
    check_packed(queries, keys, values)
    check_head_size(queries.shape[2])
    target, (num_tokens, num_kv_heads, head_dim) = Target.current(interpret), keys.shape
    if bias is not None or not target.can_multiply(queries.dtype):
        options: dict[str, Any] = {"causal": causal, "window": window, "bias": bias}
        return packed_attention_xla(queries, keys, values, rows, **options)
    padding = [(0, 0), (0, 0), (0, -head_dim % MMA_DEPTH)]
    queries, keys, values = (jnp.pad(x, padding) for x in (queries, keys, values))
    pool, table = _lay_out_pages(keys, values, rows)

    group = queries.shape[1] // num_kv_heads
    _, shape = choose_shapes(default_shapes(group, queries.shape[2]), block_keys, None)
    num_tiles = max_tiles(num_tokens, len(rows.length), shape.lines // group)
    paged = PagedRows(rows.start, rows.length, rows.length, table)
    extras = as_paged_extras(rows, num_tokens, causal, window)
    tiles = cut_tiles(paged, rows.length > 0, shape.lines // group, num_tiles, extras)
    offset = jnp.arange(num_tokens)[:, None] - rows.start
    in_row = (offset >= 0) & (offset < rows.length)  # bool[T, R]
    last_seen = jnp.where(in_row, offset, 0).sum(axis=1) + (0 if causal else extras.num_ahead)
    if not (causal or window):  # every query is as if it were its row's last, and needs no mask
        tiles = tiles._replace(position=rows.length[tiles.row] - 1)
    origin = jnp.zeros_like(tiles.reach)  # and one split holds all of a row
    plan = list_splits(shape, True, tiles, origin, num_tokens, num_tiles, num_tokens)

    inputs = plan, queries, pool, table, Sight(last_seen, extras.first_seen)
    parts, _, line = attend_splits(target, *inputs, scale=head_dim**-0.5, name="packed_attention")
    place, line = plan.first_place[:, None, None], line[:, None, None] + jnp.arange(group)
    out = parts[place, jnp.arange(num_kv_heads)[:, None], line, :head_dim]
    return jnp.where(in_row.any(axis=1)[:, None, None], out.reshape(num_tokens, -1, head_dim), 0)


def _lay_out_pages(keys: Array, values: Array, rows: PackedRows) -> tuple[Array, Array]:
    """Copy keys and values, [T, J, D], into a pool, [2, J, N, P, D]. Return it and its table."""
    num_pages = max_tiles(len(keys), len(rows.length), PAGE_TOKENS)
    row, offset, _ = split_rows(rows.length, PAGE_TOKENS, num_pages)
    token = (rows.start[row] + offset)[:, None] + jnp.arange(PAGE_TOKENS)
    pool = jnp.stack([x.at[token].get(mode="clip") for x in (keys, values)])
    counts = pl.cdiv(rows.length, PAGE_TOKENS)
    table = (jnp.cumsum(counts) - counts)[:, None] + jnp.arange(pl.cdiv(len(keys), PAGE_TOKENS))
    return pool.transpose(0, 3, 1, 2, 4), table
