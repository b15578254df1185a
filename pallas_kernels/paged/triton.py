"""Paged attention as a Triton kernel. One program attends one split for one KV head.

Narrow tiles and wide ones each have an inner loop. That of wide tiles is shaped for the tensor
cores: it masks only the blocks of keys on the diagonal, at a window's edge or under the tail mask,
and its softmax is in base 2, which a card has an instruction for.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from pallas_kernels.fp8 import from_pool
from pallas_kernels.limits import MAX_PAGED_HEAD_DIM, check_head_size
from pallas_kernels.merge.reference import merge_splits_xla
from pallas_kernels.merge.triton import merge_splits
from pallas_kernels.paged.rows import Extras, PagedRows, Tiles, check_shapes, count_head_groups
from pallas_kernels.paged.splits import Launch, Splits, TileShape, attend_in_splits, choose_shapes
from pallas_kernels.softmax import Softmax
from pallas_kernels.triton_rules import MIN_DOT, dot, launch, padded


@functools.partial(
    jax.jit,
    static_argnames=(
        "interpret",
        "block_keys",
        "fused_merge",
        "prefill_tile",
        "split_keys",
        "value_dim",
    ),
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
    split_keys: int | None = None,
    first_seen: Array | None = None,
    sinks: Array | None = None,
    num_ahead: Array | None = None,
    value_dim: int | None = None,
) -> Array:
    """`pallas_kernels.paged_attention` on Triton."""
    check_shapes(queries, pool, rows, extras := Extras(first_seen, sinks, num_ahead), value_dim)
    check_head_size(value_dim or queries.shape[2], MAX_PAGED_HEAD_DIM)
    head_dim, num_kv_heads = value_dim or queries.shape[2], count_head_groups(queries, pool)
    group = queries.shape[1] // num_kv_heads
    mask = None if rows.tail_mask is None else rows.tail_mask.astype(jnp.int32)
    shapes = choose_shapes(
        _default_shapes(queries.dtype, head_dim, group), block_keys, prefill_tile
    )

    def attend(plan: Launch) -> tuple[Array, Array, Array]:
        is_prefill = plan.is_wide and plan.shape == prefill_tile
        loop = _invariant_loop if split_keys else _prefill_loop if is_prefill else _decode_loop
        dims = len(plan.splits.ordinal), num_kv_heads, plan.shape.lines, head_dim
        values, log_totals = launch(
            functools.partial(_kernel, shape=plan.shape, loop=loop, is_prefill=is_prefill),
            out_shape=[
                jax.ShapeDtypeStruct(dims, queries.dtype if plan.is_wide else jnp.float32),
                jax.ShapeDtypeStruct(dims[:-1], jnp.float32),
            ],
            grid=(dims[0] * num_kv_heads,),
            num_warps=plan.shape.num_warps,
            num_stages=plan.shape.num_stages,
            interpret=interpret,
            name="prefill_attention" if is_prefill else "paged_attention",
        )(plan.splits, rows.page_table, mask, extras, queries, pool)
        return values, log_totals, (jnp.arange(len(queries)) - plan.tile_start) * group

    merge = functools.partial(merge_splits, interpret=interpret)
    merge_with = merge if fused_merge else merge_splits_xla
    return attend_in_splits(queries, pool, rows, extras, shapes, attend, merge_with, split_keys)


def prefill_tile(compute_capability: str, head_dim: int) -> TileShape:
    """The largest tile for 16-bit heads that fits a card's registers and shared memory."""
    is_hopper = compute_capability.startswith("9.")
    if padded(head_dim) > 256:
        return TileShape(32, 16, 8, 2)
    if padded(head_dim) > 128:
        return TileShape(128, 32, 8, 2) if is_hopper else TileShape(64, 32, 8, 2)
    return TileShape(128, 64, 8, 3) if is_hopper else TileShape(128, 32, 8, 3)


def _default_shapes(dtype: Any, head_dim: int, group: int) -> tuple[TileShape, TileShape]:
    """A narrow and a wide tile that fit the registers and shared memory of every card."""
    line_bytes = padded(head_dim) * dtype.itemsize
    exact = dtype == jnp.float32  # no tensor cores, so operands live in registers
    is_huge = line_bytes > 512
    block_keys = MIN_DOT if exact or is_huge else 64 if line_bytes <= 256 else 32
    narrow = TileShape(padded(group), block_keys, 8 if line_bytes > 256 else 4, 2)
    lines = max(narrow.lines, MIN_DOT if exact or is_huge else 64)
    block_keys = min(block_keys, 32)  # with 64 lines, 64 keys spill on an A100 and an L4
    num_warps = 8 if group == 1 else narrow.num_warps  # as do 64 distinct tokens on 4 warps
    return narrow, TileShape(lines, block_keys, num_warps, 2)


def _kernel(
    split_refs: Splits,
    table_ref: Any,
    mask_ref: Any,
    extra_refs: Extras,
    queries_ref: Any,
    pool_ref: Any,
    values_ref: Any,
    log_totals_ref: Any,
    *,
    shape: TileShape,
    loop: Callable[..., Softmax],
    is_prefill: bool,
) -> None:
    (_, num_heads, key_dim), (_, num_kv_heads, _, head_dim) = queries_ref.shape, values_ref.shape
    # A prompt's last tiles see the most keys, so they start first.
    program = pl.num_programs(0) - 1 - pl.program_id(0) if is_prefill else pl.program_id(0)
    place, kv_head = lax.div(program, num_kv_heads), lax.rem(program, num_kv_heads)
    split = split_refs.at(place)
    tile = split.tile

    @pl.when(tile.num_tokens > 0)
    def attend() -> None:
        # A latent's key is longer than its value. Its rest is read apart, to spare the padding.
        parts = [range(head_dim), *[range(head_dim, key_dim)] * (key_dim > head_dim)]
        lines = _Lines.of(tile, kv_head, shape.lines, num_heads // num_kv_heads)
        queries = [lines.queries(queries_ref, tile, part) for part in parts]
        extras = lines.extras(extra_refs, tile)
        if (sinks := extras.sinks) is not None:
            sinks = jnp.where(split.ordinal == 0, sinks, -jnp.inf)

        def read(block: Array, *, is_masked: bool, is_whole: bool = False) -> tuple[Array, Array]:
            positions = block * shape.block_keys + jnp.arange(shape.block_keys)
            keys, values = _load_block(
                pool_ref, table_ref, tile, kv_head, positions, parts, is_whole=is_whole
            )
            products = (dot(q, from_pool(k, q.dtype).T) for q, k in zip(queries, keys, strict=True))
            scores = functools.reduce(jnp.add, products)
            if is_masked:
                is_seen = _visible_keys(tile, lines.offset, positions, mask_ref, extras)
                scores = jnp.where(is_seen, scores, -jnp.inf)
            return scores, from_pool(values, queries_ref.dtype, keeps_nan=False)

        blocks = _Blocks.of(split, mask_ref, shape.block_keys)
        softmax = loop(read, blocks, key_dim**-0.5, queries[0].shape, sinks)
        line, result = jnp.arange(shape.lines), softmax.result().astype(values_ref.dtype)
        dim, cells = lines.cells(parts[0])
        plt.store(values_ref.at[place, kv_head, line[:, None], dim], result, mask=cells)
        log_total = softmax.top + jnp.log(softmax.divisor)
        plt.store(log_totals_ref.at[place, kv_head, line], log_total, mask=lines.is_used)


class _Blocks(NamedTuple):
    """A split's blocks of keys, from `first` to `last`.

    Those from `whole` to `diagonal` need no mask, apart from the `gap` blocks from `gap_start`,
    which lie under the tail mask.
    """

    first: Array
    whole: Array
    gap_start: Array
    gap: Array
    diagonal: Array
    last: Array

    @classmethod
    def of(cls, split: Splits, mask_ref: Any, block_keys: int) -> "_Blocks":
        tile, gap = split.tile, jnp.int32(0)
        first, last = lax.div(split.first_key, block_keys), pl.cdiv(split.end_key, block_keys)
        if tile.lowest is not None:
            first = jnp.clip(lax.div(tile.lowest, block_keys), first, last)
        gap_start = diagonal = jnp.clip(lax.div(tile.position, block_keys), first, last)
        whole = first
        if tile.lowest is not None:
            whole = jnp.clip(pl.cdiv(tile.highest, block_keys), first, diagonal)
        if mask_ref is not None:
            gap_start = jnp.clip(lax.div(tile.tail_start, block_keys), whole, diagonal)
            gap_end = pl.cdiv(tile.tail_start + mask_ref.shape[1], block_keys)
            gap = jnp.clip(gap_end, gap_start, diagonal) - gap_start
        return cls(first, whole, gap_start, gap, diagonal, last)


def _decode_loop(
    read: Callable[..., Any], blocks: _Blocks, scale: float, dims: Any, sinks: Array | None
) -> Softmax:
    def fold(block: Array, so_far: Softmax, *, is_masked: bool) -> Softmax:
        scores, values = read(block, is_masked=is_masked)
        return so_far.with_block(scores * scale, lambda weights: dot(weights, values))

    edge = jnp.where(blocks.whole == blocks.first, blocks.gap_start, blocks.first)
    softmax = Softmax.empty(dims, sinks)
    softmax = lax.fori_loop(blocks.first, edge, functools.partial(fold, is_masked=False), softmax)
    return lax.fori_loop(edge, blocks.last, functools.partial(fold, is_masked=True), softmax)


def _invariant_loop(
    read: Callable[..., Any], blocks: _Blocks, scale: float, dims: Any, sinks: Array | None
) -> Softmax:
    """`_decode_loop` with every block masked, so that one piece of code folds a key in any step."""
    return _decode_loop(read, blocks._replace(gap_start=blocks.first), scale, dims, sinks)


def _prefill_loop(
    read: Callable[..., Any], blocks: _Blocks, scale: float, dims: Any, sinks: Array | None
) -> Softmax:
    first, whole, gap_start, gap, diagonal, last = blocks
    gain = math.log2(math.e) * scale

    def fold(block: Array, so_far: Softmax, *, is_masked: bool) -> Softmax:
        scores, values = read(block, is_masked=is_masked, is_whole=not is_masked)
        top = jnp.maximum(so_far.top, scores.max(axis=1) * gain)
        weights, decay = jnp.exp2(scores * gain - top[:, None]), jnp.exp2(so_far.top - top)
        weighted = so_far.weighted * decay[:, None] + dot(weights, values)
        return Softmax(top, so_far.total * decay + weights.sum(axis=1), weighted)

    def plain(block: Array, so_far: Softmax) -> Softmax:
        return fold(jnp.where(block < gap_start, block, block + gap), so_far, is_masked=False)

    def masked(step: Array, so_far: Softmax) -> Softmax:
        block = jnp.where(step < 0, whole, jnp.where(step < gap, gap_start, diagonal - gap))
        return fold(block + step, so_far, is_masked=True)

    softmax = Softmax.empty(dims, None if sinks is None else sinks * math.log2(math.e))
    softmax = lax.fori_loop(whole, diagonal - gap, plain, softmax)
    softmax = lax.fori_loop(first - whole, gap + last - diagonal, masked, softmax)
    return softmax._replace(top=softmax.top * math.log(2))


class _Lines(NamedTuple):
    """A tile's tokens times the query heads that share its KV head, so keys are read once."""

    offset: Array  # i32[lines], of each line's token within the tile
    head: Array  # i32[lines]
    is_used: Array  # bool[lines]

    @classmethod
    def of(cls, tile: Tiles, kv_head: Array, count: int, group: int) -> "_Lines":
        line = jnp.arange(count)
        offset, head = lax.div(line, group), kv_head * group + lax.rem(line, group)
        return cls(offset, head, offset < tile.num_tokens)

    def cells(self, part: range) -> tuple[Array, Array]:
        """Part of a head's dimensions, i32[1, padded], and the used cells, bool[lines, padded]."""
        dim = _padded_dims(part)
        return dim, self.is_used[:, None] & (dim < part.stop)

    def queries(self, ref: Any, tile: Tiles, part: range) -> Array:
        dim, cells = self.cells(part)
        at = (tile.first_token + self.offset)[:, None], self.head[:, None], dim
        return plt.load(ref.at[at], mask=cells, other=0)

    def extras(self, refs: Extras, tile: Tiles) -> Extras:
        """Each line's entry of each of the extras."""
        places = tile.first_token + self.offset, self.head, tile.first_token + self.offset
        return Extras._make(
            None if ref is None else plt.load(ref.at[at], mask=self.is_used, other=0)
            for ref, at in zip(refs, places, strict=True)
        )


def _padded_dims(part: range) -> Array:
    dim = jnp.arange(padded(len(part)))[None]
    return dim + part.start if part.start else dim


def _load_block(
    pool_ref: Any,
    table_ref: Any,
    tile: Tiles,
    kv_head: Array,
    positions: Array,
    parts: list[range],
    *,
    is_whole: bool,
) -> tuple[list[Array], Array]:
    """Load the keys' parts and the values, [keys, padded], with zeros where no query looks.

    `is_whole` promises that there is no such position, which spares the loads their masks.
    """
    page_tokens, is_latent = pool_ref.shape[3], pool_ref.shape[0] == 1
    live = None if is_whole else positions < tile.reach
    if live is not None and tile.lowest is not None:
        live &= positions >= tile.lowest

    def load(ref: Any, mask: Array | None) -> Array:
        if mask is None:
            return plt.load(ref)
        return plt.load(ref, mask=jnp.broadcast_to(mask, ref.shape), other=0)

    page = load(table_ref.at[tile.row, lax.div(positions, page_tokens)], live)
    at = 0 if is_latent else kv_head, page[:, None], lax.rem(positions, page_tokens)[:, None]

    def load_part(half: int, part: range) -> Array:
        dim = _padded_dims(part)
        cells = None if len(part) == dim.size else dim < part.stop
        if live is not None:
            cells = live[:, None] if cells is None else live[:, None] & cells
        return load(pool_ref.at[half, *at, dim], cells)

    keys = [load_part(0, part) for part in parts]
    return keys, keys[0] if is_latent else load_part(1, parts[0])


def _visible_keys(
    tile: Tiles, offset: Array, positions: Array, mask_ref: Any, extras: Extras
) -> Array:
    """Which of the keys at `positions` each line sees -> bool[lines, keys]."""
    live = (positions < tile.reach)[None]
    if extras.first_seen is not None:
        live &= positions[None] >= extras.first_seen[:, None]
    own = tile.position + offset[:, None]
    is_seen = positions[None] <= own
    if mask_ref is not None:
        in_tail, is_used = (positions - tile.tail_start)[None], offset < tile.num_tokens
        masked = (in_tail >= 0) & (in_tail < mask_ref.shape[1]) & is_used[:, None]
        at = (tile.first_token + offset)[:, None], in_tail
        is_seen = jnp.where(masked, plt.load(mask_ref.at[at], mask=masked, other=0) != 0, is_seen)
    if extras.num_ahead is not None:
        is_seen |= (positions[None] > own) & (positions[None] <= own + extras.num_ahead[:, None])
    return live & is_seen
