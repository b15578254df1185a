"""How a matmul is shared out among programs: tiles of rows, and splits of the inputs."""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.tiles import max_tiles, split_rows

MAX_TILE_ROWS = 64
TARGET_PROGRAMS = 256  # about two for each core of an H100
MAX_SPLITS = 8
# A batch-invariant matmul has one tile for any batch, so the same code multiplies every token.
INVARIANT_TOKENS, INVARIANT_GROUP_ROWS, INVARIANT_STEP = 64, 32, 64


def rows_in_tile(num_rows: int, num_groups: int) -> int:
    """The rows in a tile: twice a group's even share, so most groups read their matrix once."""
    return min(-(-2 * num_rows // num_groups), MAX_TILE_ROWS)


def cut_groups(num_rows: int, sizes: Array, tile_rows: int) -> Array:
    """Cut the groups into tiles -> i32[tiles, 3]: group, first row and count. Used tiles first."""
    group, offset, count = split_rows(sizes, tile_rows, max_tiles(num_rows, len(sizes), tile_rows))
    return jnp.column_stack([group, (jnp.cumsum(sizes) - sizes)[group] + offset, count])


def count_splits(output_tiles: int, token_tiles: int, num_steps: int) -> int:
    """How many splits of the inputs fill a card, each with a whole number of steps.

    In small batches they follow from the matrix alone, so that a token's sums keep their order.
    """
    return _most_even_splits(num_steps, TARGET_PROGRAMS // output_tiles if token_tiles == 1 else 1)


def count_invariant_splits(output_tiles: int, num_steps: int) -> int:
    """The splits of a batch-invariant matmul, which follow from the matrix alone.

    Each is summed from zero, and the splits are added in order. With few tokens each split has a
    program, to fill the card. With many, one program takes all splits, and writes only their sum.
    A split has at least two steps, or a compiler could fold its product into that sum.
    """
    return _most_even_splits(num_steps, min(TARGET_PROGRAMS // output_tiles, num_steps // 2))


def _most_even_splits(num_steps: int, wanted: int) -> int:
    """The greatest count, up to `wanted` and MAX_SPLITS, that divides the steps. At least 1."""
    most = max(min(wanted, MAX_SPLITS), 1)
    return max(count for count in range(1, most + 1) if num_steps % count == 0)
