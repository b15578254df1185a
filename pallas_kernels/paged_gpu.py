"""Paged attention as a Pallas (Triton) GPU kernel.

One program attends one tile of queries, for one KV head, over one split of the context. A tile's
lines are its tokens times the query heads that share the KV head, so keys are read once per group.
Decode uses narrow tiles and many splits, which lets one long request fill the card. Prefill uses
wide tiles and a single split.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from pallas_kernels.paged_rows import PagedRows, Tiles, check_shapes, cut_tiles
from pallas_kernels.softmax import Softmax
from pallas_kernels.tiles import max_tiles
from pallas_kernels.triton_rules import MIN_DOT, check_block, check_head_size, dot, padded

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


@functools.partial(jax.jit, static_argnames=("interpret", "block_keys"))
def paged_attention(
    queries: Array,
    pool: Array,
    rows: PagedRows,
    *,
    interpret: bool = False,
    block_keys: int | None = None,
) -> Array:
    """Attend ragged rows of queries to their pages, with scale D ** -0.5 and float32 sums.

    queries: [T, H, D]; pool: [2, J, N, P, D], keys then values, of the same dtype -> [T, H, D].
    Tokens that belong to no row, or that see no key, come out as zeros. `interpret` runs the
    kernel as plain JAX, on any device. `block_keys`, a power of two from 16, is for tuning.
    """
    check_shapes(queries, pool, rows)
    check_head_size(queries.shape[2])
    num_tokens, num_rows = len(queries), len(rows.query_len)
    attend = functools.partial(_attend_rows, queries, pool, rows, interpret)
    narrow, wide = _launches(queries, pool, num_rows)
    if block_keys:
        check_block(block_keys)
        narrow, wide = (launch._replace(block_keys=block_keys) for launch in (narrow, wide))
    if num_tokens <= MAX_NARROW_TOKENS:
        return attend(narrow, rows.query_len > 0)
    short = rows.query_len <= narrow.tile_tokens
    return attend(narrow, short) + attend(wide, ~short)


def _launches(queries: Array, pool: Array, num_rows: int) -> tuple[Launch, Launch]:
    """Tile sizes that fit the registers and shared memory of every card from Ampere on."""
    num_tokens, num_heads, head_dim = queries.shape
    num_kv_heads = pool.shape[1]
    group = num_heads // num_kv_heads
    line_bytes = padded(head_dim) * queries.dtype.itemsize
    exact = queries.dtype == jnp.float32  # no tensor cores, so operands live in registers
    block_keys = MIN_DOT if exact else 64 if line_bytes <= 256 else 32

    lines = padded(group)
    tokens = lines // group
    num_tiles = max_tiles(num_tokens, num_rows, tokens)
    if num_tokens > MAX_NARROW_TOKENS:
        num_tiles = min(num_rows, num_tokens)
    splits = min(max(TARGET_PROGRAMS // (num_tiles * num_kv_heads), MIN_SPLITS), MAX_SPLITS)
    narrow = Launch(lines, tokens, block_keys, 8 if line_bytes > 256 else 4, num_tiles, splits)

    lines = max(lines, MIN_DOT if exact else 64)
    tokens = lines // group
    num_tiles = max_tiles(num_tokens, num_rows, tokens)
    block_keys = min(block_keys, 32)  # with 64 lines, 64 keys spill on an A100 and an L4
    num_warps = 8 if group == 1 else narrow.num_warps  # as do 64 distinct tokens on 4 warps
    return narrow, Launch(lines, tokens, block_keys, num_warps, num_tiles, 1)


def _attend_rows(
    queries: Array, pool: Array, rows: PagedRows, interpret: bool, launch: Launch, chosen: Array
) -> Array:
    """Attention for the rows that `chosen` marks, and zeros for other tokens -> [T, H, D]."""
    tiles = cut_tiles(rows, chosen, launch.tile_tokens, launch.num_tiles)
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
    )(
        tiles,
        rows.page_table,
        None if rows.tail_mask is None else rows.tail_mask.astype(jnp.int32),
        queries,
        pool,
    )
    offset = jnp.arange(len(queries))[:, None] - tiles.first_token  # [T, tiles]
    in_tile = (offset >= 0) & (offset < tiles.num_tokens)
    at = jnp.where(in_tile, jnp.arange(launch.num_tiles) * launch.tile_tokens + offset, 0).sum(1)
    shares = jax.nn.softmax(log_totals[:, at], axis=0)[..., None]
    merged = (parts[:, at] * shares).sum(axis=0)
    return jnp.where(in_tile.any(axis=1)[:, None, None], merged, 0).astype(queries.dtype)


def _kernel(
    tile_refs: Tiles,
    table_ref: Any,
    mask_ref: Any,
    queries_ref: Any,
    pool_ref: Any,
    part_ref: Any,
    log_total_ref: Any,
    *,
    launch: Launch,
) -> None:
    index, kv_head, split = pl.program_id(0), pl.program_id(1), pl.program_id(2)
    tile = Tiles(*(ref[index] for ref in tile_refs))
    _, num_heads, head_dim = queries_ref.shape
    group = num_heads // pool_ref.shape[1]

    @pl.when(tile.num_tokens > 0)
    def attend() -> None:
        line = jnp.arange(launch.tile_lines)
        offset, head = lax.div(line, group), kv_head * group + lax.rem(line, group)
        dim = jnp.arange(padded(head_dim))[None]
        used = offset < tile.num_tokens
        cells = used[:, None] & (dim < head_dim)
        token = tile.first_token + offset
        queries = plt.load(queries_ref.at[token[:, None], head[:, None], dim], mask=cells, other=0)

        softmax = _attend_split(
            queries, offset, tile, kv_head, split, table_ref, mask_ref, pool_ref, launch
        )
        at = index * launch.tile_tokens + offset
        part = softmax.result().astype(part_ref.dtype)
        plt.store(part_ref.at[split, at[:, None], head[:, None], dim], part, mask=cells)
        log_total = softmax.top + jnp.log(softmax.divisor)
        plt.store(log_total_ref.at[split, at, head], log_total, mask=used)


def _attend_split(
    queries: Array,
    offset: Array,
    tile: Tiles,
    kv_head: Array,
    split: Array,
    table_ref: Any,
    mask_ref: Any,
    pool_ref: Any,
    launch: Launch,
) -> Softmax:
    """queries: [lines, D]; offset: i32[lines], each line's token within the tile."""
    *_, page_tokens, head_dim = pool_ref.shape
    block_keys = launch.block_keys
    dim = jnp.arange(queries.shape[1])[None]

    def fold(block: Array, softmax: Softmax, *, at_edge: bool) -> Softmax:
        positions = block * block_keys + jnp.arange(block_keys)
        live = positions < tile.reach
        column = lax.div(positions, page_tokens)
        page = plt.load(table_ref.at[tile.row, column], mask=live, other=0)
        at = kv_head, page[:, None], lax.rem(positions, page_tokens)[:, None], dim
        cells = live[:, None] & (dim < head_dim)
        keys = plt.load(pool_ref.at[0, *at], mask=cells, other=0)
        values = plt.load(pool_ref.at[1, *at], mask=cells, other=0)
        scores = dot(queries, keys.T) * head_dim**-0.5
        if at_edge:
            visible = live[None] & _visible(tile, offset, positions, mask_ref)
            scores = jnp.where(visible, scores, -jnp.inf)
        return softmax.with_block(scores, lambda weights: dot(weights, values))

    num_blocks = pl.cdiv(tile.reach, block_keys)
    span = jnp.maximum(pl.cdiv(num_blocks, launch.num_splits), MIN_SPLIT_KEYS // block_keys)
    first = jnp.minimum(split * span, num_blocks)
    last = jnp.minimum(first + span, num_blocks)
    # Blocks before the edge are seen whole by every query, and skip the mask.
    edge = lax.div(tile.position if mask_ref is None else tile.tail_start, block_keys)
    edge = jnp.clip(edge, first, last)
    softmax = Softmax.empty(queries.shape)
    softmax = lax.fori_loop(first, edge, functools.partial(fold, at_edge=False), softmax)
    return lax.fori_loop(edge, last, functools.partial(fold, at_edge=True), softmax)


def _visible(tile: Tiles, offset: Array, positions: Array, mask_ref: Any) -> Array:
    """Which of the keys at `positions` each line sees -> bool[lines, keys]."""
    causal = positions[None] <= tile.position + offset[:, None]
    if mask_ref is None:
        return causal
    in_tail = (positions - tile.tail_start)[None]
    masked = (in_tail >= 0) & (in_tail < mask_ref.shape[1]) & (offset < tile.num_tokens)[:, None]
    at = (tile.first_token + offset)[:, None], in_tail
    return jnp.where(masked, plt.load(mask_ref.at[at], mask=masked, other=0) != 0, causal)
