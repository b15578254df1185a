"""Share paged attention out among a card's programs, for either backend.

Rows are cut into tiles of queries: narrow tiles for decodes and drafts, and wide ones for prompts.
A tile's context is cut into *splits*, and one program attends one split for one KV head. The splits
of all tiles form one list, so a long context gets the programs that short ones leave unused. A
*line* is one query head of one token, and a tile's lines are its tokens times the G heads.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.limits import check_block
from pallas_kernels.merge.reference import Partials
from pallas_kernels.paged.rows import Extras, PagedRows, Tiles, count_head_groups, cut_tiles
from pallas_kernels.tiles import max_tiles, split_rows

TARGET_PROGRAMS = 512  # about four for each core of an H100, or two if their tiles are wide
SPLITS_FOR_A_ROW = 4  # on average, however many rows there are
MAX_SPLITS = 128  # of one tile
SPLIT_GRAIN = 128  # keys. A shorter split costs more to merge than it saves.
MIN_WIDE_SPLIT = 512
MAX_NARROW_TOKENS = 64  # in a step of up to this many, every row takes narrow tiles
SHORT_ROW_TILES, SHORT_ROW_TOKENS = 4, 8  # in a larger step, a row within either of these does


class TileShape(NamedTuple):
    lines: int
    block_keys: int
    num_warps: int
    num_stages: int


class Splits(NamedTuple):
    """The list of splits. Each array is i32[splits], and the used entries come first."""

    tile: Tiles  # `num_tokens` is 0 for an unused entry
    first_key: Array  # a multiple of the keys in a block
    end_key: Array
    ordinal: Array  # among the splits of its tile

    def at(self, place: Array) -> "Splits":
        """The split at `place`, from arrays or from a kernel's references."""
        return jax.tree.map(lambda field: field[place], self)


class Launch(NamedTuple):
    """One launch of an attention kernel. `Partials` explains the last three arrays."""

    shape: TileShape
    is_wide: bool
    splits: Splits
    first_place: Array
    num_splits: Array
    tile_start: Array  # i32[T], the first token of each token's tile


# (launch) -> the values and log totals of `Partials`, and each token's line there, i32[T].
AttendSplits = Callable[[Launch], tuple[Array, Array, Array]]


def choose_shapes(
    defaults: tuple[TileShape, TileShape],
    block_keys: int | None,
    prefill_tile: tuple[int, int, int, int] | None,
) -> tuple[TileShape, TileShape]:
    """A backend's narrow and wide tile, with the caller's tuning applied."""
    narrow, wide = defaults
    if block_keys:
        narrow, wide = (shape._replace(block_keys=block_keys) for shape in defaults)
    if prefill_tile and prefill_tile[0] >= narrow.lines:  # or one token might not fit
        wide = TileShape(*prefill_tile)
    for shape in (narrow, wide):
        check_block(shape.block_keys)
    return narrow, wide


def attend_in_splits(
    queries: Array,
    pool: Array,
    rows: PagedRows,
    extras: Extras,
    shapes: tuple[TileShape, TileShape],
    attend: AttendSplits,
    merge: Callable[..., Array],
    split_keys: int | None,
    num_programs: int = TARGET_PROGRAMS,
) -> Array:
    """Plan the step for the narrow and the wide shape, run `attend` for each, and merge."""
    if split_keys is not None and (split_keys < SPLIT_GRAIN or split_keys.bit_count() != 1):
        raise ValueError(f"split_keys must be a power of two from {SPLIT_GRAIN}, not {split_keys}")
    launches = plan_launches(queries, pool, rows, extras, shapes, split_keys, num_programs)
    partials = []
    for launch in launches:
        values, log_totals, line = attend(launch)
        partials.append(Partials(values, log_totals, launch.first_place, launch.num_splits, line))
    # With few tokens, each has many splits, and the merge must not wait for them one by one.
    is_sparse = len(launches[0].splits.ordinal) > 8 * len(queries)
    at_once = 1 if split_keys else 16 if is_sparse else 4
    group = queries.shape[1] // count_head_groups(queries, pool)
    return merge(partials, group=group, dtype=queries.dtype, at_once=at_once)


def plan_launches(
    queries: Any,
    pool: Any,
    rows: PagedRows,
    extras: Extras,
    shapes: tuple[TileShape, TileShape],
    split_keys: int | None = None,
    num_programs: int = TARGET_PROGRAMS,
) -> list[Launch]:
    """Plan a step's launches: one with narrow tiles, and in a large step one with wide tiles.

    With `split_keys` there is only the wide one. It reads only the shapes of the queries and the
    pool, so all layers share one plan.
    """
    (num_tokens, num_heads, _), page_tokens = queries.shape, pool.shape[3]
    num_kv_heads = count_head_groups(queries, pool)
    num_rows, group = min(len(rows.query_len), num_tokens), num_heads // num_kv_heads
    longest = rows.page_table.shape[1] * page_tokens
    narrow_tokens, wide_tokens = (shape.lines // group for shape in shapes)

    def plan(is_wide: bool, chosen: Array, num_tiles: int, num_spare: int) -> Launch:
        shape = shapes[is_wide]
        tiles = cut_tiles(rows, chosen, shape.lines // group, num_tiles, extras)
        grain = max(split_keys or SPLIT_GRAIN, shape.block_keys)
        least = max(grain, MIN_WIDE_SPLIT) if is_wide and not split_keys else grain
        most_spare = num_tiles * (-(-longest // least) - 1)
        num_spare = most_spare if split_keys else max(num_spare, 1)
        origin, size = _size_splits(tiles, num_spare, grain, least, is_fixed=bool(split_keys))
        num_places = num_tiles + min(num_spare, most_spare)
        return list_splits(shape, is_wide, tiles, origin, size, num_places, num_tokens)

    if split_keys:
        return [plan(True, rows.query_len > 0, max_tiles(num_tokens, num_rows, wide_tokens), 0)]
    num_tiles = max_tiles(num_tokens, num_rows, narrow_tokens)
    num_spare = max(num_programs // num_kv_heads, SPLITS_FOR_A_ROW * num_rows) - num_rows
    if num_tokens <= MAX_NARROW_TOKENS:
        return [plan(False, rows.query_len > 0, num_tiles, num_spare)]
    short = max(SHORT_ROW_TILES * narrow_tokens, SHORT_ROW_TOKENS)
    num_tiles = min(num_tiles, num_rows * -(-short // narrow_tokens))
    num_wide = max_tiles(num_tokens, min(num_rows, max(num_tokens // (short + 1), 1)), wide_tokens)
    return [
        plan(False, rows.query_len <= short, num_tiles, num_spare),
        plan(True, rows.query_len > short, num_wide, num_programs // 2 // num_kv_heads),
    ]


def _size_splits(
    tiles: Tiles, num_spare: int, grain: int, least: int, *, is_fixed: bool
) -> tuple[Array, Any]:
    """Where each tile's first split starts, and the number of keys in a split.

    A tile needs one split more than the whole ones that it holds, so an even share of all the keys
    for each spare entry is sure to fit the list.
    """
    origin = jnp.zeros_like(tiles.reach)
    if is_fixed:  # even under a window, or the split that holds the sink would depend on the tile
        return origin, least
    if tiles.lowest is not None:
        origin = tiles.lowest // grain * grain
    grains = -((origin - tiles.reach) // grain)
    share = jnp.maximum(-(-grains.sum() // num_spare), -(-grains.max() // MAX_SPLITS))
    return origin, jnp.maximum(share * grain, least)


def list_splits(
    shape: TileShape,
    is_wide: bool,
    tiles: Tiles,
    origin: Array,
    size: Any,
    num_places: int,
    num_tokens: int,
) -> Launch:
    """Cut each tile's keys, from `origin` to its reach, into splits of `size`."""
    counts = jnp.where(tiles.num_tokens > 0, jnp.maximum(-((origin - tiles.reach) // size), 1), 0)
    owner, index, is_used = split_rows(counts, 1, num_places)
    tile, first_key = tiles.at(owner), origin[owner] + index * size
    end_key = jnp.minimum(first_key + size, tile.reach)
    splits = Splits(tile._replace(num_tokens=tile.num_tokens * is_used), first_key, end_key, index)

    offset = jnp.arange(num_tokens)[:, None] - tiles.first_token
    in_tile = (offset >= 0) & (offset < tiles.num_tokens)  # bool[T, tiles]
    fields = jnp.cumsum(counts) - counts, counts, tiles.first_token
    by_token = (jnp.where(in_tile, field, 0).sum(axis=1) for field in fields)
    return Launch(shape, is_wide, splits, *by_token)
