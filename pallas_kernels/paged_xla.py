"""Paged attention in jax.numpy: the kernel's twin, and the backend on a CPU.

Gathering a whole page table would cost its width. The loops here have dynamic bounds, so a step
costs what its rows really hold.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.paged_rows import (
    NO_SCORE,
    PagedRows,
    Tiles,
    check_shapes,
    cut_tiles,
    max_tiles,
)

PREFILL_TILE_TOKENS = 64
DECODE_BLOCK_KEYS = 64
PREFILL_BLOCK_KEYS = 128

Softmax = tuple[Array, Array, Array]  # running maximum, sum of weights, weighted values


@jax.jit
def paged_attention_xla(queries: Array, pool: Array, rows: PagedRows) -> Array:
    """The same contract as `paged_attention`, on any device."""
    check_shapes(queries, pool, rows)
    out = jnp.zeros_like(queries)
    out = _attend_rows(out, queries, pool, rows, rows.query_len == 1, 1, DECODE_BLOCK_KEYS)
    if len(queries) > 1:
        tile_tokens = min(len(queries), PREFILL_TILE_TOKENS)
        longer = rows.query_len > 1
        out = _attend_rows(out, queries, pool, rows, longer, tile_tokens, PREFILL_BLOCK_KEYS)
    return out


def _attend_rows(
    out: Array,
    queries: Array,
    pool: Array,
    rows: PagedRows,
    chosen: Array,
    tile_tokens: int,
    block_keys: int,
) -> Array:
    """Fill `out` [T, H, D] for the rows that `chosen` marks, one tile at a time."""
    tiles = cut_tiles(rows, chosen, tile_tokens, max_tiles(len(queries), len(chosen), tile_tokens))
    table = jnp.stack(tiles, axis=1)

    def attend(index: Array, out: Array) -> Array:
        tile = Tiles(*table[index])
        offsets = jnp.arange(tile_tokens)
        tokens = jnp.where(offsets < tile.num_tokens, tile.first_token + offsets, len(queries))
        attended = _attend_tile(queries, pool, rows, tile, tokens, block_keys)
        return out.at[tokens].set(attended.astype(out.dtype), mode="drop")

    return lax.fori_loop(0, jnp.count_nonzero(tiles.num_tokens), attend, out)


def _attend_tile(
    queries: Array, pool: Array, rows: PagedRows, tile: Tiles, tokens: Array, block_keys: int
) -> Array:
    """tokens: i32[t], the tile's queries -> f32[t, H, D], by an online softmax over key blocks."""
    _, num_kv_heads, _, page_tokens, head_dim = pool.shape
    block_pages = -(-block_keys // page_tokens)
    block_keys = block_pages * page_tokens
    grouped = jnp.take(queries, tokens, axis=0, mode="clip").astype(jnp.float32) * head_dim**-0.5
    grouped = grouped.reshape(len(tokens), num_kv_heads, -1, head_dim).transpose(1, 2, 0, 3)

    def fold(block: Array, softmax: Softmax) -> Softmax:
        top, total, weighted = softmax
        columns = block * block_pages + jnp.arange(block_pages)
        pages = rows.page_table.at[tile.row, columns].get(mode="clip")
        positions = block * block_keys + jnp.arange(block_keys)
        keys = _gather(pool, 0, pages)
        # A zero weight would not silence a stale NaN in a page that the row does not own.
        values = jnp.where((positions < tile.reach)[:, None], _gather(pool, 1, pages), 0)
        scores = jnp.einsum("jgtd,jkd->jgtk", grouped, keys, precision="highest")
        scores = jnp.where(_visible(rows, tile, tokens, positions), scores, -jnp.inf)
        new_top = jnp.maximum(top, scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        mixed = jnp.einsum("jgtk,jkd->jgtd", weights, values, precision="highest")
        total = total * decay + weights.sum(axis=-1, keepdims=True)
        return new_top, total, weighted * decay + mixed

    zeros = jnp.zeros((*grouped.shape[:-1], 1), jnp.float32)
    start = zeros + NO_SCORE, zeros, jnp.zeros_like(grouped)
    _, total, weighted = lax.fori_loop(0, -(-tile.reach // block_keys), fold, start)
    attended = weighted / jnp.where(total > 0, total, 1)
    return attended.transpose(2, 0, 1, 3).reshape(len(tokens), -1, head_dim)


def _gather(pool: Array, half: int, pages: Array) -> Array:
    """The keys (half 0) or values (half 1) in `pages` -> f32[J, keys, D]."""
    heads = jnp.arange(pool.shape[1])[:, None]
    block = pool.at[jnp.full_like(heads, half), heads, pages].get(mode="clip")
    return block.reshape(len(heads), -1, pool.shape[4]).astype(jnp.float32)


def _visible(rows: PagedRows, tile: Tiles, tokens: Array, positions: Array) -> Array:
    """Which of the keys at `positions` each query of the tile sees -> bool[t, keys]."""
    visible = positions <= tile.position + jnp.arange(len(tokens))[:, None]
    if rows.tail_mask is not None:
        in_tail = positions - tile.tail_start
        masked = (in_tail >= 0) & (in_tail < rows.tail_mask.shape[1])
        allowed = rows.tail_mask.at[tokens[:, None], in_tail].get(mode="clip")
        visible = jnp.where(masked, allowed, visible)
    return visible & (positions < tile.reach)
