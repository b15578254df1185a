"""Paged attention for long rows as a Pallas (Triton) GPU kernel, shaped for the tensor cores.

One program attends one large tile of queries for one KV head, and writes its result in place. Only
the blocks of keys on the diagonal, at a window's edge or under the tail mask are masked. The
softmax is in base 2, which a card has an instruction for.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from pallas_kernels.paged_loads import Lines, load_block, visible_keys
from pallas_kernels.paged_rows import Extras, PagedRows, Tiles, cut_tiles
from pallas_kernels.softmax import Softmax
from pallas_kernels.tiles import max_tiles
from pallas_kernels.triton_rules import dot, padded


class PrefillTile(NamedTuple):
    lines: int
    block_keys: int
    num_warps: int
    num_stages: int


def prefill_tile(compute_capability: str, head_dim: int) -> PrefillTile:
    """The largest tile for 16-bit heads that fits a card's registers and shared memory."""
    is_hopper = compute_capability.startswith("9.")
    if padded(head_dim) > 256:
        return PrefillTile(32, 16, 8, 2)
    if padded(head_dim) > 128:
        return PrefillTile(128, 32, 8, 2) if is_hopper else PrefillTile(64, 32, 8, 2)
    return PrefillTile(128, 64, 8, 3) if is_hopper else PrefillTile(128, 32, 8, 3)


def attend_long_rows(
    out: Array,
    queries: Array,
    pool: Array,
    rows: PagedRows,
    extras: Extras,
    chosen: Array,
    shape: PrefillTile,
    interpret: bool,
) -> Array:
    """Fill `out`, [T, H, D], for the rows that `chosen` (bool[R]) marks."""
    num_kv_heads = pool.shape[1]
    tile_tokens = shape.lines // (queries.shape[1] // num_kv_heads)
    num_tiles = max_tiles(len(queries), len(rows.query_len), tile_tokens)
    tiles = cut_tiles(rows, chosen, tile_tokens, num_tiles, extras.first_seen)
    return pl.pallas_call(
        functools.partial(_kernel, shape=shape),
        out_shape=jax.ShapeDtypeStruct(out.shape, out.dtype),
        grid=(num_tiles * num_kv_heads,),
        input_output_aliases={0: 0},
        compiler_params=plt.CompilerParams(num_warps=shape.num_warps, num_stages=shape.num_stages),
        interpret=interpret,
        name="prefill_attention",
    )(out, tiles, rows.page_table, rows.tail_mask, extras, queries, pool)


def _kernel(
    _: Any,
    tile_refs: Tiles,
    table_ref: Any,
    mask_ref: Any,
    extra_refs: Extras,
    queries_ref: Any,
    pool_ref: Any,
    out_ref: Any,
    *,
    shape: PrefillTile,
) -> None:
    (_, num_heads, head_dim), num_kv_heads = queries_ref.shape, pool_ref.shape[1]
    # A row's last tiles see the most keys, so they start first.
    program = pl.num_programs(0) - 1 - pl.program_id(0)
    index, kv_head = lax.div(program, num_kv_heads), lax.rem(program, num_kv_heads)
    tile = tile_refs.at(index)
    gain, block_keys = math.log2(math.e) * head_dim**-0.5, shape.block_keys

    @pl.when(tile.num_tokens > 0)
    def attend() -> None:
        lines = Lines.of(tile, kv_head, shape.lines, num_heads // num_kv_heads, head_dim)
        queries = plt.load(lines.within(queries_ref, tile.first_token), mask=lines.cells, other=0)
        first_seen, sinks = lines.extras(extra_refs, tile)

        def fold(block: Array, so_far: Softmax, *, is_masked: bool) -> Softmax:
            positions = block * block_keys + jnp.arange(block_keys)
            keys, values = load_block(
                pool_ref, table_ref, tile, kv_head, positions, queries.dtype, is_whole=not is_masked
            )
            scores = dot(queries, keys.T)
            if is_masked:
                is_seen = visible_keys(tile, lines.offset, positions, mask_ref, first_seen)
                scores = jnp.where(is_seen, scores, -jnp.inf)
            top = jnp.maximum(so_far.top, scores.max(axis=1) * gain)
            weights, decay = jnp.exp2(scores * gain - top[:, None]), jnp.exp2(so_far.top - top)
            weighted = so_far.weighted * decay[:, None] + dot(weights, values)
            return Softmax(top, so_far.total * decay + weights.sum(axis=1), weighted)

        first, whole, gap_start, gap, diagonal, last = _blocks(tile, mask_ref, block_keys)

        def plain(block: Array, so_far: Softmax) -> Softmax:
            return fold(jnp.where(block < gap_start, block, block + gap), so_far, is_masked=False)

        def masked(step: Array, so_far: Softmax) -> Softmax:
            block = jnp.where(step < 0, whole, jnp.where(step < gap, gap_start, diagonal - gap))
            return fold(block + step, so_far, is_masked=True)

        softmax = Softmax.empty(queries.shape, None if sinks is None else sinks * math.log2(math.e))
        softmax = lax.fori_loop(whole, diagonal - gap, plain, softmax)
        softmax = lax.fori_loop(first - whole, gap + last - diagonal, masked, softmax)
        result = softmax.result().astype(out_ref.dtype)
        plt.store(lines.within(out_ref, tile.first_token), result, mask=lines.cells)


def _blocks(tile: Tiles, mask_ref: Any, block_keys: int) -> tuple[Array, ...]:
    """-> first, whole, gap_start, gap, diagonal and last.

    The tile reads the blocks from `first` to `last`. Those from `whole` to `diagonal` need no mask,
    apart from the `gap` blocks from `gap_start` that lie under the tail mask.
    """
    diagonal, last = lax.div(tile.position, block_keys), pl.cdiv(tile.reach, block_keys)
    first = whole = gap = jnp.int32(0)
    if tile.lowest is not None:
        whole = jnp.minimum(pl.cdiv(tile.highest, block_keys), diagonal)
        first = jnp.minimum(lax.div(tile.lowest, block_keys), whole)
    gap_start = diagonal
    if mask_ref is not None:
        gap_start = jnp.maximum(lax.div(tile.tail_start, block_keys), whole)
        gap_end = pl.cdiv(tile.tail_start + mask_ref.shape[1], block_keys)
        gap = jnp.clip(gap_end, gap_start, diagonal) - gap_start
    return first, whole, gap_start, gap, diagonal, last
