"""Paged attention as a Mosaic GPU kernel. One program attends one split for one KV head.

Pages are copied to shared memory ahead of their use. In a narrow tile the four warps share each
block of keys, and in a wide one they share the lines.

Mosaic has no masked loads. So a tile's queries are a window of lines that lies within the
array, and lines of other rows are computed and ignored. A block reads its row's nearest page in
place of any that it must not, and at such an edge the scores are masked and the values zeroed.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.fp8 import from_pool
from pallas_kernels.limits import MAX_PAGED_HEAD_DIM, NotInvariantError, check_head_size
from pallas_kernels.merge.mosaic import merge_splits
from pallas_kernels.merge.reference import merge_splits_xla
from pallas_kernels.mosaic_rules import (
    MMA_COLUMNS,
    MMA_DEPTH,
    MMA_ROWS,
    NUM_WARPS,
    MmaLayouts,
    Target,
    filled,
    load,
    repeated,
    spread,
    store,
    swizzled,
)
from pallas_kernels.paged.reference import paged_attention_xla
from pallas_kernels.paged.rows import Extras, PagedRows, check_shapes, count_head_groups
from pallas_kernels.paged.splits import (
    TARGET_PROGRAMS,
    Launch,
    Splits,
    TileShape,
    attend_in_splits,
    choose_shapes,
)
from pallas_kernels.softmax import NO_SCORE

PAGE_TOKENS = 16
WORD = 32  # keys whose bits of the tail mask share an int32
INTERPRETED_PROGRAMS = 16  # the interpreter pays for every program, even an unused one


class Sight(NamedTuple):
    """Which keys each token sees. The kernel gets these by line, with T * G for T."""

    last: Array  # i32[T], a position
    first: Any = None  # i32[T], under a window
    # i32[words, T]: a bit for each key from the word that the tail starts in. They replace `last`.
    tail_words: Any = None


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
    """`pallas_kernels.paged_attention` on Mosaic GPU. Every tile has four warps.

    It falls back to the reference for float32 on a card, for pages of other than 16 tokens, and
    for a head size that is no multiple of 16, or of 32 in fp8. With `split_keys` it refuses those.
    """
    check_shapes(queries, pool, rows, extras := Extras(first_seen, sinks, num_ahead), value_dim)
    check_head_size(value_dim or queries.shape[2], MAX_PAGED_HEAD_DIM)
    target, (*_, page_tokens, head_dim) = Target.current(interpret), pool.shape
    is_tiled = page_tokens == PAGE_TOKENS and head_dim % max(MMA_DEPTH, 32 // pool.itemsize) == 0
    if not (is_tiled and target.can_multiply(queries.dtype)):
        if split_keys:
            raise NotInvariantError(
                f"Mosaic's attention cannot take {queries.dtype} heads of {head_dim}"
            )
        return paged_attention_xla(queries, pool, rows, **extras._asdict(), value_dim=value_dim)
    defaults = default_shapes(queries.shape[1] // count_head_groups(queries, pool), head_dim)
    shapes = choose_shapes(defaults, block_keys, prefill_tile)
    sight = _sight_of(rows, len(queries), extras)

    def attend(plan: Launch) -> tuple[Array, Array, Array]:
        name = "prefill_attention" if plan.is_wide else "paged_attention"
        inputs = plan, queries, pool, rows.page_table, sight, sinks
        return attend_splits(target, *inputs, scale=head_dim**-0.5, name=name)

    merge = functools.partial(merge_splits, interpret=interpret)
    options = (
        merge if fused_merge else merge_splits_xla,
        split_keys,
        INTERPRETED_PROGRAMS if interpret else TARGET_PROGRAMS,
    )
    return attend_in_splits(queries, pool, rows, extras, shapes, attend, *options)[:, :, :value_dim]


def prefill_tile(compute_capability: str, head_dim: int) -> TileShape:
    """The largest tile for 16-bit heads that fits a card's registers and shared memory."""
    if head_dim <= 96:
        return TileShape(128, 64 if head_dim <= 64 else 32, NUM_WARPS, 3)
    return default_shapes(1, head_dim)[1]


def default_shapes(group: int, head_dim: int) -> tuple[TileShape, TileShape]:
    """A narrow and a wide tile that fit the registers and shared memory of every card."""
    # Four warps that share 16 lines each take an eighth of 32 columns; other heads need more lines.
    fewest = MMA_ROWS if head_dim % (NUM_WARPS * MMA_COLUMNS) == 0 else 2 * MMA_ROWS
    lines = max(fewest, pl.next_power_of_2(group))
    narrow = TileShape(lines, 64 if head_dim <= 128 else 32, NUM_WARPS, 2 if head_dim <= 256 else 1)
    most = 64 if head_dim <= 128 else 32 if head_dim <= 256 else 16
    return narrow, narrow._replace(lines=max(lines, most))


def _sight_of(rows: PagedRows, num_tokens: int, extras: Extras) -> Sight:
    offset = jnp.arange(num_tokens)[:, None] - rows.query_start
    in_row = (offset >= 0) & (offset < rows.query_len)  # bool[T, R]
    tail_starts = rows.context_len - rows.query_len
    fields = tail_starts + offset, tail_starts, rows.query_len
    position, tail_start, query_len = (jnp.where(in_row, x, 0).sum(axis=1) for x in fields)
    last, first_seen = position, extras.first_seen
    if extras.num_ahead is not None:
        last = jnp.minimum(position + extras.num_ahead, tail_start + query_len - 1)
    if rows.tail_mask is None:
        return Sight(last, first_seen)
    width = rows.tail_mask.shape[1]
    key = jnp.arange((pl.cdiv(width, WORD) + 1) * WORD) + (tail_start // WORD * WORD)[:, None]
    in_tail = key - tail_start[:, None]
    allowed = jnp.take_along_axis(rows.tail_mask, in_tail, axis=1, mode="clip").astype(bool)
    is_masked = (in_tail >= 0) & (in_tail < jnp.minimum(width, query_len)[:, None])
    if extras.num_ahead is not None:
        allowed |= (key > position[:, None]) & (key <= last[:, None])
    bits = jnp.where(is_masked, allowed, key <= last[:, None]).reshape(num_tokens, -1, WORD)
    return Sight(last, first_seen, (bits.astype(jnp.int32) << jnp.arange(WORD)).sum(axis=2).T)


def attend_splits(
    target: Target,
    plan: Launch,
    queries: Array,
    pool: Array,
    page_table: Array,
    sight: Sight,
    sinks: Array | None = None,
    *,
    scale: float,
    name: str,
) -> tuple[Array, Array, Array]:
    """Launch the kernel for a list of splits, and return what `AttendSplits` describes."""
    (num_tokens, num_heads, head_dim), num_kv_heads = (
        queries.shape,
        count_head_groups(queries, pool),
    )
    group, shape = num_heads // num_kv_heads, plan.shape
    shape = shape._replace(block_keys=max(shape.block_keys, WORD))
    num_lines = min(shape.lines, num_tokens * group)

    def window_start(first_token: Array) -> Array:
        return jnp.minimum(first_token * group, num_tokens * group - num_lines)

    def by_line(field: Array) -> Array:
        lines = jnp.repeat(field, group, axis=-1)
        return jnp.pad(lines, [(0, 0)] * (field.ndim - 1) + [(0, shape.lines - num_lines)])

    by_head = queries.reshape(num_tokens, num_kv_heads, group, head_dim).swapaxes(0, 1)
    if sinks is not None:
        sinks = sinks.reshape(num_kv_heads, group)[:, jnp.arange(shape.lines + group) % group]
    dims = len(plan.splits.ordinal), num_kv_heads, shape.lines, head_dim
    values, log_totals = target.launch(
        functools.partial(_kernel, target=target, shape=shape, num_lines=num_lines, scale=scale),
        name=name,
        grid=dims[:2],
        out_type=(
            jax.ShapeDtypeStruct(dims, queries.dtype if plan.is_wide else jnp.float32),
            jax.ShapeDtypeStruct(dims[:-1], jnp.float32),
        ),
        scratch=_Buffers.shapes(shape, num_lines, pool, queries.dtype),
        approx_math=True,
    )(
        plan.splits,
        window_start(plan.splits.tile.first_token),
        jax.tree.map(by_line, sight),
        sinks,
        page_table,
        by_head.reshape(num_kv_heads, -1, head_dim),
        pool,
    )
    return values, log_totals, jnp.arange(num_tokens) * group - window_start(plan.tile_start)


class _Buffers(NamedTuple):
    """A program's shared memory."""

    queries: Any  # [lines, D]
    weights: Any  # [lines, keys], on their way from one product's layout to the other's
    keys: Any  # [stages, keys, D], as the pool has them
    values: Any
    widened: Any = None  # [keys, D], for an fp8 pool: first the keys, and then the values

    @staticmethod
    def shapes(shape: TileShape, num_lines: int, pool: Array, dtype: Any) -> list[Any]:
        (*_, page_tokens, head_dim), keys = pool.shape, shape.block_keys
        pages = swizzled((shape.num_stages, keys, head_dim), pool.dtype, page_tokens)
        widened = [swizzled((keys, head_dim), dtype, keys)] if pool.dtype != dtype else []
        queries = swizzled((shape.lines, head_dim), dtype, 32)
        if num_lines < shape.lines:  # Mosaic finds a form that lets that many be stored
            queries = plgpu.SMEM((shape.lines, head_dim), dtype)
        return [queries, swizzled((shape.lines, keys), dtype, 32), pages, pages, *widened]


def _kernel(
    place: Array,
    kv_head: Array,
    split_refs: Splits,
    first_line_ref: Any,
    sight_refs: Sight,
    sinks_ref: Any,
    table_ref: Any,
    queries_ref: Any,
    pool_ref: Any,
    values_ref: Any,
    log_totals_ref: Any,
    *scratch: Any,
    target: Target,
    shape: TileShape,
    num_lines: int,
    scale: float,
) -> None:
    (*_, page_tokens, head_dim), (lines, block_keys, _, num_stages) = pool_ref.shape, shape
    buffers, layouts = _Buffers(*scratch), MmaLayouts.of(min(lines // MMA_ROWS, NUM_WARPS))
    place = values_ref.shape[0] - 1 - place  # a prompt's last tiles see most keys, so they go first
    by_line, pages_in_block = layouts.sums.reduce(1), block_keys // page_tokens
    value_half, pool_head = (1, kv_head) if pool_ref.shape[0] == 2 else (0, 0)

    def across(each_line: Array, width: int) -> Array:
        return repeated(each_line, (lines, width), 1, layouts.sums)

    @pl.when(split_refs.tile.num_tokens[place] > 0)
    def attend() -> None:
        split, first_line = split_refs.at(place), first_line_ref[place]
        tile = split.tile
        lowest = 0 if tile.lowest is None else jnp.minimum(tile.lowest, tile.reach - 1)
        first_block = lax.div(jnp.maximum(split.first_key, lowest), block_keys)
        mask = _Mask(tile, sight_refs, pl.ds(first_line, lines), layouts.sums)
        chosen = queries_ref.at[kv_head, pl.ds(first_line, num_lines)]
        store(buffers.queries.at[:num_lines], load(chosen, spread(chosen.shape, 8)))

        def copies(step: Array, stage: Array) -> list[tuple[Any, Any]]:
            pairs, bounds = [], [lax.div(key, page_tokens) for key in (lowest, tile.reach - 1)]
            for index in range(pages_in_block):
                column = jnp.clip((first_block + step) * pages_in_block + index, *bounds)
                page, at = table_ref[tile.row, column], pl.ds(index * page_tokens, page_tokens)
                pairs += [(pool_ref.at[0, pool_head, page], buffers.keys.at[stage, at])]
                pairs += [(pool_ref.at[value_half, pool_head, page], buffers.values.at[stage, at])]
            return pairs

        def fold(step: Array, stage: Array, so_far: Any) -> Any:
            (top, total, weighted), first_key = so_far, (first_block + step) * block_keys
            keys = load(_ready_keys(buffers, stage).T, layouts.right)
            queries = load(buffers.queries, layouts.left)
            scores = target.mma(filled((lines, block_keys), 0, layouts.sums), queries, keys)
            scores = mask.applied(scores * scale, first_key)
            new_top = jnp.maximum(top, scores.max(axis=1))
            decay, weights = jnp.exp(top - new_top), jnp.exp(scores - across(new_top, block_keys))
            store(buffers.weights, weights)
            row_keys = lowest - first_key, tile.reach - first_key
            values = load(_ready_values(buffers, stage, *row_keys), layouts.right)
            weighted *= across(decay, head_dim)
            weighted = target.mma(weighted, load(buffers.weights, layouts.left), values)
            return new_top, total * decay + weights.sum(axis=1), weighted

        top, total = filled((lines,), NO_SCORE, by_line), filled((lines,), 0, by_line)
        if sinks_ref is not None:
            first_head = lax.rem(first_line, sinks_ref.shape[1] - lines)
            sinks = load(sinks_ref.at[kv_head, pl.ds(first_head, lines)], by_line).astype(top.dtype)
            sinks += jnp.where(split.ordinal == 0, 0, -jnp.inf)
            top = jnp.maximum(sinks, NO_SCORE)
            total = jnp.exp(sinks - top)
        top, total, weighted = target.pipeline(
            copies,
            fold,
            (top, total, filled((lines, head_dim), 0, layouts.sums)),
            num_steps=pl.cdiv(split.end_key, block_keys) - first_block,
            num_stages=num_stages,
            num_copies=2 * pages_in_block,
        )
        divisor = jnp.where(total > 0, total, 1)
        store(values_ref.at[place, kv_head], weighted * across(1 / divisor, head_dim))
        store(log_totals_ref.at[place, kv_head], top + jnp.log(divisor))


class _Mask(NamedTuple):
    """Which keys a tile's lines see."""

    tile: Any
    refs: Sight
    lines: Any  # the tile's slice of them
    layout: Any

    def applied(self, scores: Array, first_key: Array) -> Array:
        """`scores`, f32[lines, keys], with -inf where a line does not see a key."""
        tile = self.tile
        seen_by_all = tile.position if self.refs.tail_words is None else tile.tail_start - 1
        is_edge = first_key + scores.shape[1] - 1 > seen_by_all
        if tile.highest is not None:
            is_edge |= first_key < tile.highest
        return lax.cond(
            is_edge,
            lambda: jnp.where(self._is_seen(scores.shape, first_key), scores, -jnp.inf),
            lambda: scores,
        )

    def _is_seen(self, shape: tuple[int, ...], first_key: Array) -> Array:
        def read(ref: Any, *leading: Array) -> Array:
            each_line = load(ref.at[*leading, self.lines], self.layout.reduce(1))
            return repeated(each_line, shape, 1, self.layout)

        column = plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=self.layout)
        shown = jnp.where(column <= read(self.refs.last) - first_key, 1, 0)
        if (words_ref := self.refs.tail_words) is not None:
            first_word = lax.div(first_key, WORD) - lax.div(self.tile.tail_start, WORD)
            for offset in range(shape[1] // WORD):
                word = jnp.clip(first_word + offset, 0, words_ref.shape[0] - 1)
                bit = (read(words_ref, word) >> (column & (WORD - 1))) & 1
                shown = jnp.where(first_word + (column >> 5) == word, bit, shown)
        is_seen = shown == 1
        if self.refs.first is not None:
            is_seen &= column >= read(self.refs.first) - first_key
        return is_seen


def _ready_keys(buffers: _Buffers, stage: Array) -> Any:
    """A reference to a block's keys in shared memory, in the dtype of the queries."""
    ref = buffers.keys.at[stage]
    if buffers.widened is None:
        return ref
    store(buffers.widened, from_pool(load(ref, spread(ref.shape, 8)), buffers.widened.dtype))
    return buffers.widened


def _ready_values(buffers: _Buffers, stage: Array, start: Array, end: Array) -> Any:
    """`_ready_keys` for the values, with no NaN outside the keys from `start` to `end`.

    A zero weight would not silence one.
    """
    ref = buffers.values.at[stage]
    layout = spread(ref.shape, 16 // max(ref.dtype.itemsize, 2))
    if buffers.widened is not None:  # every code is widened to a number
        values = from_pool(load(ref, layout), buffers.widened.dtype, keeps_nan=False)
        store(buffers.widened, values)
        return buffers.widened

    @pl.when((start > 0) | (end < ref.shape[0]))
    def zero_outside() -> None:
        key = plgpu.broadcasted_iota(jnp.int32, ref.shape, 0, layout=layout)
        store(ref, jnp.where((key >= start) & (key < end), load(ref, layout), 0))

    return ref
