"""Cut ragged rows into tiles: runs of consecutive tokens of one row."""

import jax.numpy as jnp
from jax import Array


def split_rows(lengths: Array, tile_tokens: int, num_tiles: int) -> tuple[Array, Array, Array]:
    """Cut rows of `lengths`, i32[R], into tiles -> their rows, offsets and counts, i32[tiles].

    Used tiles come first, and the others have no tokens.
    """
    tiles_in_row = -(-lengths // tile_tokens)
    ends = jnp.cumsum(tiles_in_row)
    tile = jnp.arange(num_tiles)
    row = jnp.minimum((ends <= tile[:, None]).sum(axis=1), len(ends) - 1)
    offset = (tile - (ends - tiles_in_row)[row]) * tile_tokens
    return row, offset, jnp.clip(lengths[row] - offset, 0, tile_tokens)


def max_tiles(num_tokens: int, num_rows: int, tile_tokens: int) -> int:
    """The most tiles that `num_tokens` can need, however they are spread over the rows."""
    num_rows = min(num_rows, num_tokens)
    return num_rows + (num_tokens - num_rows) // tile_tokens
