"""Paged attention in jax.numpy.

Gathering a whole page table would cost its width. The loops here have dynamic bounds, so a step
costs what its rows really hold.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.fp8 import from_pool
from pallas_kernels.paged.rows import Extras, PagedRows, Tiles, check_shapes, cut_tiles
from pallas_kernels.softmax import Softmax
from pallas_kernels.tiles import max_tiles

DECODE_ROW_TOKENS = 4  # up to here, the tokens of a row cost less one by one than as a tile
DECODE_BLOCK_KEYS = 64
DECODE_BLOCKS_AT_ONCE = 8
PREFILL_TILE_TOKENS = 64
PREFILL_BLOCK_KEYS = 128


@functools.partial(jax.jit, static_argnames="value_dim")
def paged_attention_xla(
    queries: Array,
    pool: Array,
    rows: PagedRows,
    *,
    first_seen: Array | None = None,
    sinks: Array | None = None,
    num_ahead: Array | None = None,
    value_dim: int | None = None,
) -> Array:
    """Attend ragged rows of queries to their pages, with scale D ** -0.5 and float32 sums.

    queries: [T, H, D]; pool: [2, J, N, P, D], keys then values -> [T, H, D]. The pool has the
    dtype of the queries, or is uint8 and holds e4m3.

    first_seen: i32[T] makes a sliding window. A query sees no position before its own entry, and
    pages that lie wholly before those of a row's queries are not read. sinks: f32[H] adds one more
    score to each head's softmax, for a key whose value is zero. num_ahead: i32[T] lets a query also
    see so many positions after its own, as an image's tokens may.

    With `value_dim` the pool is [1, 1, N, P, D] and holds latents: all heads share one key, whose
    first `value_dim` numbers are also the value -> [T, H, value_dim].

    Tokens that belong to no row, or that see no key, come out as zeros.
    """
    check_shapes(queries, pool, rows, extras := Extras(first_seen, sinks, num_ahead), value_dim)
    num_tokens, _, head_dim = queries.shape
    grouped = queries.reshape(num_tokens, pool.shape[1], -1, head_dim).astype(jnp.float32)
    grouped *= head_dim**-0.5
    extras = extras._replace(sinks=None if sinks is None else sinks.reshape(pool.shape[1], -1, 1))
    out = _decode(grouped, pool, rows, extras)
    if num_tokens > DECODE_ROW_TOKENS:
        out = _prefill(out, grouped, pool, rows, extras)
    return out.reshape(queries.shape)[:, :, :value_dim].astype(queries.dtype)


def _decode(queries: Array, pool: Array, rows: PagedRows, extras: Extras) -> Array:
    """Attend for the short rows: f32[T, J, G, D] -> f32[T, J, G, D], with zeros for the others.

    One block for one query is too little work for a loop step, so the blocks of all rows form
    one list that is taken several at a time.
    """
    num_tiles = min(len(queries), len(rows.query_len) * DECODE_ROW_TOKENS)
    tiles = cut_tiles(rows, rows.query_len <= DECODE_ROW_TOKENS, 1, num_tiles, extras)
    block_keys = _whole_pages(DECODE_BLOCK_KEYS, pool)
    end_blocks = -(-tiles.reach // block_keys)
    num_blocks = end_blocks - _first_block(tiles, block_keys)
    ends = jnp.cumsum(num_blocks)
    at_once = min(DECODE_BLOCKS_AT_ONCE, 2 * num_tiles)
    empty = Softmax.empty((num_tiles, *queries.shape[1:3], 1, queries.shape[3]), extras.sinks)
    inputs = queries, pool, rows, extras

    def attend(item: Array) -> tuple[Array, Softmax]:
        # An item beyond the list becomes a block beyond the last tile's reach, which adds nothing.
        index = jnp.minimum((ends <= item).sum(), num_tiles - 1)
        tile = _tile_at(tiles, index)
        first_key = (item - (ends - end_blocks)[index]) * block_keys
        tokens = tile.first_token[None]
        none = Softmax.empty(empty.weighted.shape[1:])
        return index, _attend_block(none, *inputs, tile, tokens, first_key, block_keys)

    def fold(step: Array, so_far: Softmax) -> Softmax:
        index, parts = jax.vmap(attend)(step * at_once + jnp.arange(at_once))
        so_far = so_far.raised_to(so_far.top.at[index].max(parts.top))
        parts = parts.raised_to(so_far.top[index])
        total = so_far.total.at[index].add(parts.total)
        return Softmax(so_far.top, total, so_far.weighted.at[index].add(parts.weighted))

    attended = lax.fori_loop(0, -(-ends[-1] // at_once), fold, empty).result()[:, :, :, 0]
    tokens = jnp.where(tiles.num_tokens > 0, tiles.first_token, len(queries))
    return jnp.zeros_like(queries).at[tokens].set(attended, mode="drop")


def _prefill(out: Array, queries: Array, pool: Array, rows: PagedRows, extras: Extras) -> Array:
    """Fill `out`, f32[T, J, G, D], for the longer rows, one tile at a time."""
    tile_tokens = min(len(queries), PREFILL_TILE_TOKENS)
    num_tiles = max_tiles(len(queries), len(rows.query_len), tile_tokens)
    is_long = rows.query_len > DECODE_ROW_TOKENS
    tiles = cut_tiles(rows, is_long, tile_tokens, num_tiles, extras)
    inputs = queries, pool, rows, extras
    block_keys = _whole_pages(PREFILL_BLOCK_KEYS, pool)

    def attend(index: Array, out: Array) -> Array:
        tile = _tile_at(tiles, index)
        offsets = jnp.arange(tile_tokens)
        tokens = jnp.where(offsets < tile.num_tokens, tile.first_token + offsets, len(queries))

        def fold(block: Array, so_far: Softmax) -> Softmax:
            return _attend_block(so_far, *inputs, tile, tokens, block * block_keys, block_keys)

        empty = Softmax.empty((*queries.shape[1:3], tile_tokens, queries.shape[3]), extras.sinks)
        blocks = _first_block(tile, block_keys), -(-tile.reach // block_keys)
        attended = lax.fori_loop(*blocks, fold, empty).result()
        return out.at[tokens].set(attended.transpose(2, 0, 1, 3), mode="drop")

    return lax.fori_loop(0, jnp.count_nonzero(tiles.num_tokens), attend, out)


def _tile_at(tiles: Tiles, index: Array) -> Tiles:
    """`tiles.at(index)` in one gather, and not one for each field."""
    return Tiles(*jnp.stack(jax.tree.leaves(tiles), axis=1)[index])


def _first_block(tiles: Tiles, block_keys: int) -> Array | int:
    return 0 if tiles.lowest is None else tiles.lowest // block_keys


def _whole_pages(num_keys: int, pool: Array) -> int:
    return -(-num_keys // pool.shape[3]) * pool.shape[3]


def _attend_block(
    so_far: Softmax,
    queries: Array,
    pool: Array,
    rows: PagedRows,
    extras: Extras,
    tile: Tiles,
    tokens: Array,
    first_key: Array,
    num_keys: int,
) -> Softmax:
    """Add one block of the row's keys to the softmax of the tile's queries.

    tokens: i32[t] says where those lie. The softmax's leading axes are [J, G, t].
    """
    page_tokens = pool.shape[3]
    columns = first_key // page_tokens + jnp.arange(num_keys // page_tokens)
    pages = rows.page_table.at[tile.row, columns].get(mode="clip")
    positions = first_key + jnp.arange(num_keys)
    is_in_reach, is_seen = positions < tile.reach, _visible(rows, tile, tokens, positions)
    if extras.num_ahead is not None:
        ahead = positions - tile.position - jnp.arange(len(tokens))[:, None]
        most = extras.num_ahead.at[tokens].get(mode="clip")[:, None]
        is_seen |= is_in_reach & (ahead > 0) & (ahead <= most)
    if (first_seen := extras.first_seen) is not None:
        is_in_reach &= positions >= tile.lowest
        is_seen &= positions >= first_seen.at[tokens].get(mode="clip")[:, None]
    # A zero weight would not silence a stale NaN in a page that the row does not own.
    values = jnp.where(is_in_reach[:, None], _gather(pool, len(pool) - 1, pages), 0)
    tile_queries = queries.at[tokens].get(mode="clip").transpose(1, 2, 0, 3)
    scores = jnp.einsum(
        "jgtd,jkd->jgtk", tile_queries, _gather(pool, 0, pages), precision="highest"
    )
    scores = jnp.where(is_seen, scores, -jnp.inf)
    return so_far.with_block(
        scores, lambda weights: jnp.einsum("jgtk,jkd->jgtd", weights, values, precision="highest")
    )


def _gather(pool: Array, half: int, pages: Array) -> Array:
    """The keys (half 0) or values (half 1) in `pages` -> f32[J, keys, D]."""
    heads = jnp.arange(pool.shape[1])[:, None]
    block = pool.at[jnp.full_like(heads, half), heads, pages].get(mode="clip")
    return from_pool(block.reshape(len(heads), -1, pool.shape[4]), jnp.float32)


def _visible(rows: PagedRows, tile: Tiles, tokens: Array, positions: Array) -> Array:
    """Which of the keys at `positions` each query of the tile sees -> bool[t, keys]."""
    visible = positions <= tile.position + jnp.arange(len(tokens))[:, None]
    if rows.tail_mask is not None:
        in_tail = positions - tile.tail_start
        masked = (in_tail >= 0) & (in_tail < rows.tail_mask.shape[1])
        allowed = rows.tail_mask.at[tokens[:, None], in_tail].get(mode="clip")
        visible = jnp.where(masked, allowed, visible)
    return visible & (positions < tile.reach)
