"""The ragged batch that paged attention reads, and how it is cut into tiles of queries."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.tiles import split_rows

MAX_LATENT_HEADS = 16  # that one program takes


class PagedRows(NamedTuple):
    """Where each row's queries and keys lie. A row with no queries is padding.

    A row's queries are its last `query_len` positions, its *tail*, and their keys and values are
    already in the pool. Attention is causal unless `tail_mask` is given. Then entry [t, w] says
    whether query t sees position w of its row's tail, even a later one. Everything before the tail
    is always seen, and tail positions from W on stay causal.
    """

    query_start: Array  # i32[R], index into the T tokens
    query_len: Array  # i32[R]
    context_len: Array  # i32[R], the tail included
    page_table: Array  # i32[R, M]; entries beyond the context may hold anything
    tail_mask: Array | None = None  # bool[T, W]


class Extras(NamedTuple):
    """A layer's optional arrays, which `paged_attention_xla` describes."""

    first_seen: Any = None  # i32[T]
    sinks: Any = None  # f32[H]
    num_ahead: Any = None  # i32[T]


class Tiles(NamedTuple):
    """Runs of consecutive queries of one row. Each field is i32[tiles]; used tiles come first."""

    row: Array
    first_token: Array  # index into the T tokens
    num_tokens: Array  # 0 for an unused tile
    position: Array  # of the first query, in its row's context
    tail_start: Array
    reach: Array  # no query of the tile sees a position from here on
    lowest: Any = None  # with a window: the least `first_seen` of its queries
    highest: Any = None

    def at(self, index: Array) -> "Tiles":
        """The tile at `index`, from arrays or from a kernel's references."""
        return jax.tree.map(lambda field: field[index], self)


def cut_tiles(
    rows: PagedRows, chosen: Array, tile_tokens: int, num_tiles: int, extras: Extras
) -> Tiles:
    """Cut the rows that `chosen` (bool[R]) marks into at most `num_tiles` tiles."""
    query_len = jnp.where(chosen, rows.query_len, 0)
    row, offset, num_tokens = split_rows(query_len, tile_tokens, num_tiles)
    tail_start = (rows.context_len - rows.query_len)[row]
    mask_width = 0 if rows.tail_mask is None else rows.tail_mask.shape[1]
    tail_reach = jnp.maximum(offset + num_tokens, jnp.minimum(mask_width, query_len[row]))
    tiles = Tiles(
        row=row,
        first_token=rows.query_start[row] + offset,
        num_tokens=num_tokens,
        position=tail_start + offset,
        tail_start=tail_start,
        reach=jnp.where(num_tokens > 0, tail_start + tail_reach, 0),
    )
    in_tile = jnp.minimum(jnp.arange(tile_tokens), num_tokens[:, None] - 1)
    tokens = tiles.first_token[:, None] + in_tile
    if extras.num_ahead is not None:
        furthest = (in_tile + extras.num_ahead.at[tokens].get(mode="clip")).max(axis=1)
        reach = jnp.minimum(tiles.position + furthest + 1, rows.context_len[row])
        tiles = tiles._replace(reach=jnp.where(num_tokens > 0, jnp.maximum(tiles.reach, reach), 0))
    if extras.first_seen is None:
        return tiles
    firsts = jnp.clip(extras.first_seen.at[tokens].get(mode="clip"), 0, tiles.reach[:, None])
    return tiles._replace(lowest=firsts.min(axis=1), highest=firsts.max(axis=1))


def count_head_groups(queries: Any, pool: Any) -> int:
    """Into how many groups a kernel's programs divide the query heads.

    There is one for each KV head. Heads that all share a latent would not fit one program.
    """
    if pool.shape[0] == 2:
        return pool.shape[1]
    num_heads = queries.shape[1]
    return num_heads // max(n for n in range(1, MAX_LATENT_HEADS + 1) if num_heads % n == 0)


def check_shapes(
    queries: Array, pool: Array, rows: PagedRows, extras: Extras, value_dim: int | None = None
) -> None:
    form, leading = ("[1, 1, N, P, D]", (1, 1)) if value_dim else ("[2, J, N, P, D]", (2,))
    is_pool = pool.ndim == 5 and pool.shape[: len(leading)] == leading
    if queries.ndim != 3 or not is_pool or pool.shape[4] != queries.shape[2]:
        raise ValueError(
            f"need queries [T, H, D] and a pool {form}, got {queries.shape}, {pool.shape}"
        )
    if value_dim and value_dim >= pool.shape[4]:
        raise ValueError(f"value_dim must be under the keys' {pool.shape[4]}, not {value_dim}")
    if queries.shape[1] % pool.shape[1]:
        raise ValueError(f"{queries.shape[1]} heads do not divide among {pool.shape[1]} KV heads")
    if pool.dtype not in (queries.dtype, jnp.uint8):
        raise ValueError(f"queries are {queries.dtype} but the pool is {pool.dtype}")
    if rows.tail_mask is not None and len(rows.tail_mask) != len(queries):
        raise ValueError(f"tail_mask has {len(rows.tail_mask)} rows for {len(queries)} tokens")
    lengths = len(queries), queries.shape[1], len(queries)
    for name, array, length in zip(Extras._fields, extras, lengths, strict=True):
        if array is not None and array.shape != (length,):
            raise ValueError(f"{name} has shape {array.shape}, not ({length},)")
