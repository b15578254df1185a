"""The ragged batch that packed attention reads, and how it is cut into tiles of queries."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.paged.rows import Extras
from pallas_kernels.tiles import max_tiles, split_rows


class PackedRows(NamedTuple):
    """Whole sequences among the T tokens. Each attends to itself alone. An empty one is padding."""

    start: Array  # i32[R]
    length: Array  # i32[R]


class PackedTiles(NamedTuple):
    """Tiles of queries. Fields are i32[tiles], and all but the last index the T tokens.

    Tiles and blocks of keys count from their row's start, so where a row lies in the batch does not
    even change its rounding.
    """

    first_token: Array
    first_key: Array
    end_key: Array  # no query of the tile sees a key from here on
    num_tokens: Array  # 0 for an unused tile


def cut_packed(
    rows: PackedRows, num_tokens: int, tile_tokens: int, causal: bool, window: int | None
) -> PackedTiles:
    num_tiles = max_tiles(num_tokens, len(rows.length), tile_tokens)
    row, offset, count = split_rows(rows.length, tile_tokens, num_tiles)
    start = rows.start[row]
    reach = offset + count if causal else rows.length[row]
    first = jnp.maximum(offset + 1 - window, 0) if window else 0
    reach = jnp.minimum(reach, offset + count - 1 + window) if window else reach
    end = jnp.where(count > 0, reach, first)
    return PackedTiles(start + offset, start + first, start + end, count)


def as_paged_extras(rows: PackedRows, num_tokens: int, causal: bool, window: int | None) -> Extras:
    """The extras under which paged attention, which is causal, sees what these rows do."""
    offsets = jnp.arange(num_tokens)[:, None] - rows.start
    in_row = (offsets >= 0) & (offsets < rows.length)
    offset, num_later = (
        jnp.where(in_row, x, 0).sum(1) for x in (offsets, rows.length - 1 - offsets)
    )
    return Extras(
        first_seen=offset + 1 - window if window else None,
        num_ahead=None if causal else jnp.minimum(num_later, (window or num_tokens) - 1),
    )


def check_packed(queries: Array, keys: Array, values: Array) -> None:
    if queries.ndim != 3 or keys.shape != values.shape or keys.shape[::2] != queries.shape[::2]:
        raise ValueError(
            "need queries [T, H, D], and keys and values [T, J, D], "
            f"got {queries.shape}, {keys.shape}, {values.shape}"
        )
    if queries.shape[1] % keys.shape[1]:
        raise ValueError(f"{queries.shape[1]} heads do not divide among {keys.shape[1]} KV heads")
    if not queries.dtype == keys.dtype == values.dtype:
        raise ValueError(f"queries are {queries.dtype}, keys {keys.dtype}, values {values.dtype}")
