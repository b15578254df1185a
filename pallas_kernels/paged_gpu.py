"""Paged attention as a Pallas (Triton) GPU kernel.

One program attends one tile of queries, for one KV head, over one split of the context. Short rows
use narrow tiles and many splits, which lets one long request fill the card. Long rows go to the
prefill kernel if it is given a tile, and else use wide tiles here, with a single split.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from pallas_kernels.merge import merge_splits, merge_splits_xla
from pallas_kernels.paged_loads import Lines, load_block, visible_keys
from pallas_kernels.paged_rows import Extras, PagedRows, Tiles, check_shapes, cut_tiles
from pallas_kernels.prefill_gpu import PrefillTile, attend_long_rows
from pallas_kernels.softmax import Softmax
from pallas_kernels.tiles import max_tiles
from pallas_kernels.triton_rules import (
    MAX_PAGED_HEAD_DIM,
    MIN_DOT,
    check_block,
    check_head_size,
    dot,
    padded,
)

MAX_NARROW_TOKENS = 64  # up to here one launch with narrow tiles serves every row
TARGET_PROGRAMS = 512  # about four for each core of an H100
MIN_SPLITS, MAX_SPLITS = 4, 128
MIN_SPLIT_KEYS = 128  # a shorter split costs more to merge than it saves


class Launch(NamedTuple):
    """The static shape of one launch."""

    tile_lines: int
    tile_tokens: int
    block_keys: int
    num_warps: int
    num_tiles: int
    num_splits: int


@functools.partial(
    jax.jit, static_argnames=("interpret", "block_keys", "fused_merge", "prefill_tile")
)
def paged_attention(
    queries: Array,
    pool: Array,
    rows: PagedRows,
    *,
    interpret: bool = False,
    block_keys: int | None = None,
    fused_merge: bool = True,
    prefill_tile: tuple[int, int, int, int] | None = None,
    first_seen: Array | None = None,
    sinks: Array | None = None,
) -> Array:
    """Attend ragged rows of queries to their pages, with scale D ** -0.5 and float32 sums.

    queries: [T, H, D]; pool: [2, J, N, P, D], keys then values -> [T, H, D]. The pool has the
    dtype of the queries, or is uint8 and holds e4m3.

    first_seen: i32[T] makes a sliding window. A query sees no position before its own entry, and
    pages that lie wholly before those of a row's queries are not read. sinks: f32[H] adds one more
    score to each head's softmax, for a key whose value is zero.

    Tokens that belong to no row, or that see no key, come out as zeros. `interpret` runs the
    kernel as plain JAX, on any device. `block_keys`, a power of two from 16, is for tuning.
    `fused_merge` joins a context's splits in one kernel, and not in XLA's several. `prefill_tile`
    holds lines, keys, warps and stages for long rows; the default fits every card.
    """
    check_shapes(queries, pool, rows, extras := Extras(first_seen, sinks))
    check_head_size(queries.shape[2], MAX_PAGED_HEAD_DIM)
    num_tokens, num_rows = len(queries), len(rows.query_len)
    if rows.tail_mask is not None:
        rows = rows._replace(tail_mask=rows.tail_mask.astype(jnp.int32))
    merge = (
        functools.partial(merge_splits, interpret=interpret) if fused_merge else merge_splits_xla
    )
    attend = functools.partial(_attend_rows, queries, pool, rows, extras, merge, interpret)
    narrow, wide = _launches(queries, pool, num_rows)
    if block_keys:
        check_block(block_keys)
        narrow, wide = (launch._replace(block_keys=block_keys) for launch in (narrow, wide))
    if num_tokens <= MAX_NARROW_TOKENS:
        return attend(narrow, rows.query_len > 0)
    short = rows.query_len <= narrow.tile_tokens
    out = attend(narrow, short)
    if not prefill_tile or prefill_tile[0] < narrow.tile_lines:  # too few lines for one token
        return out + attend(wide, ~short)
    check_block(prefill_tile[1])
    tile = PrefillTile(*prefill_tile)
    return attend_long_rows(out, queries, pool, rows, extras, ~short, tile, interpret)


def _launches(queries: Array, pool: Array, num_rows: int) -> tuple[Launch, Launch]:
    """Tile sizes that fit the registers and shared memory of every card from Ampere on."""
    num_tokens, num_heads, head_dim = queries.shape
    num_kv_heads = pool.shape[1]
    group = num_heads // num_kv_heads
    line_bytes = padded(head_dim) * queries.dtype.itemsize
    exact = queries.dtype == jnp.float32  # no tensor cores, so operands live in registers
    is_huge = line_bytes > 512
    block_keys = MIN_DOT if exact or is_huge else 64 if line_bytes <= 256 else 32

    lines = padded(group)
    tokens = lines // group
    num_tiles = max_tiles(num_tokens, num_rows, tokens)
    if num_tokens > MAX_NARROW_TOKENS:
        num_tiles = min(num_rows, num_tokens)
    splits = min(max(TARGET_PROGRAMS // (num_tiles * num_kv_heads), MIN_SPLITS), MAX_SPLITS)
    narrow = Launch(lines, tokens, block_keys, 8 if line_bytes > 256 else 4, num_tiles, splits)

    lines = max(lines, MIN_DOT if exact or is_huge else 64)
    tokens = lines // group
    num_tiles = max_tiles(num_tokens, num_rows, tokens)
    block_keys = min(block_keys, 32)  # with 64 lines, 64 keys spill on an A100 and an L4
    num_warps = 8 if group == 1 else narrow.num_warps  # as do 64 distinct tokens on 4 warps
    return narrow, Launch(lines, tokens, block_keys, num_warps, num_tiles, 1)


def _attend_rows(
    queries: Array,
    pool: Array,
    rows: PagedRows,
    extras: Extras,
    merge: Callable[..., Array],
    interpret: bool,
    launch: Launch,
    chosen: Array,
) -> Array:
    """Attention for the rows that `chosen` marks, and zeros for other tokens -> [T, H, D]."""
    tiles = cut_tiles(rows, chosen, launch.tile_tokens, launch.num_tiles, extras.first_seen)
    shape = (launch.num_splits, launch.num_tiles * launch.tile_tokens, *queries.shape[1:])
    parts, log_totals = pl.pallas_call(
        functools.partial(_kernel, launch=launch),
        out_shape=[
            jax.ShapeDtypeStruct(shape, jnp.float32 if launch.num_splits > 1 else queries.dtype),
            jax.ShapeDtypeStruct(shape[:-1], jnp.float32),
        ],
        grid=(launch.num_tiles, pool.shape[1], launch.num_splits),
        compiler_params=plt.CompilerParams(num_warps=launch.num_warps, num_stages=2),
        interpret=interpret,
        name="paged_attention",
    )(tiles, rows.page_table, rows.tail_mask, extras, queries, pool)
    offset = jnp.arange(len(queries))[:, None] - tiles.first_token  # [T, tiles]
    in_tile = (offset >= 0) & (offset < tiles.num_tokens)
    places = jnp.arange(launch.num_tiles) * launch.tile_tokens + offset
    return merge(parts, log_totals, jnp.where(in_tile, places, shape[1]).min(axis=1), queries.dtype)


def _kernel(
    tile_refs: Tiles,
    table_ref: Any,
    mask_ref: Any,
    extra_refs: Extras,
    queries_ref: Any,
    pool_ref: Any,
    part_ref: Any,
    log_total_ref: Any,
    *,
    launch: Launch,
) -> None:
    index, kv_head, split = pl.program_id(0), pl.program_id(1), pl.program_id(2)
    tile = tile_refs.at(index)
    _, num_heads, head_dim = queries_ref.shape
    group = num_heads // pool_ref.shape[1]

    @pl.when(tile.num_tokens > 0)
    def attend() -> None:
        lines = Lines.of(tile, kv_head, launch.tile_lines, group, head_dim)
        queries = plt.load(lines.within(queries_ref, tile.first_token), mask=lines.cells, other=0)
        own = queries, lines.offset, lines.extras(extra_refs, tile)
        softmax = _attend_split(*own, tile, kv_head, split, table_ref, mask_ref, pool_ref, launch)
        first = index * launch.tile_tokens
        part = softmax.result().astype(part_ref.dtype)
        plt.store(lines.within(part_ref, first, split), part, mask=lines.cells)
        at = split, first + lines.offset, lines.head
        plt.store(log_total_ref.at[at], softmax.top + jnp.log(softmax.divisor), mask=lines.is_used)


def _attend_split(
    queries: Array,
    offset: Array,
    extras: Extras,
    tile: Tiles,
    kv_head: Array,
    split: Array,
    table_ref: Any,
    mask_ref: Any,
    pool_ref: Any,
    launch: Launch,
) -> Softmax:
    """queries: [lines, D]; offset: i32[lines], each line's token within the tile."""
    head_dim, block_keys = pool_ref.shape[-1], launch.block_keys

    def fold(block: Array, softmax: Softmax, *, at_edge: bool) -> Softmax:
        positions = block * block_keys + jnp.arange(block_keys)
        keys, values = load_block(
            pool_ref, table_ref, tile, kv_head, positions, queries.dtype, is_whole=False
        )
        scores = dot(queries, keys.T) * head_dim**-0.5
        if at_edge:
            is_seen = visible_keys(tile, offset, positions, mask_ref, extras.first_seen)
            scores = jnp.where(is_seen, scores, -jnp.inf)
        return softmax.with_block(scores, lambda weights: dot(weights, values))

    start = 0 if tile.lowest is None else lax.div(tile.lowest, block_keys)
    end = pl.cdiv(tile.reach, block_keys)
    span = jnp.maximum(pl.cdiv(end - start, launch.num_splits), MIN_SPLIT_KEYS // block_keys)
    first = jnp.minimum(start + split * span, end)
    last = jnp.minimum(first + span, end)
    sinks = None if extras.sinks is None else jnp.where(split == 0, extras.sinks, -jnp.inf)
    softmax, edge = Softmax.empty(queries.shape, sinks), first
    if tile.lowest is None:  # blocks before the edge are seen whole, and skip the mask
        edge = lax.div(tile.position if mask_ref is None else tile.tail_start, block_keys)
        edge = jnp.clip(edge, first, last)
        softmax = lax.fori_loop(first, edge, functools.partial(fold, at_edge=False), softmax)
    return lax.fori_loop(edge, last, functools.partial(fold, at_edge=True), softmax)
