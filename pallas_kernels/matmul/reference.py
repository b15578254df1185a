"""The quantised and grouped matmuls in jax.numpy. N counts the matrices of a grouped one.

Groups are cut into tiles of rows, so a matrix whose group is empty is never read.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.matmul.quantised import Quantised, dequantise
from pallas_kernels.matmul.tiling import cut_groups, rows_in_tile


def quantised_matmul_xla(x: Array, matrix: Quantised) -> Array:
    """Multiply by a quantised matrix, whose weights are rounded to the dtype of x.

    x: [T, in]; matrix: [out, in] -> f32[T, out].
    """
    x, matrix = lax.optimization_barrier((x, matrix))  # one matrix at a time, not all at the start
    precision = "highest" if x.dtype == jnp.float32 else None
    weights = dequantise(matrix).astype(x.dtype)
    return jnp.dot(x, weights.T, precision=precision, preferred_element_type=jnp.float32)


@jax.jit
def grouped_matmul_xla(x: Array, matrices: Array | Quantised, sizes: Array) -> Array:
    """Multiply each group of consecutive rows by its own matrix.

    x: [M, in]; matrices: [N, out, in]; sizes: i32[N] -> f32[M, out].

    The first `sizes[0]` rows meet the first matrix, and so on. The result is undefined for any rows
    after the last group. Matrices have the dtype of x, or are quantised and are rounded to it.
    """
    tile_rows = rows_in_tile(len(x), len(sizes))
    tiles, line = cut_groups(len(x), sizes, tile_rows), jnp.arange(tile_rows)
    precision = "highest" if x.dtype == jnp.float32 else None

    def multiply(index: Array, out: Array) -> Array:
        group, first, count = tiles[index]
        matrix = jax.tree.map(lambda array: array[group], matrices)
        matrix = dequantise(matrix).astype(x.dtype) if isinstance(matrix, Quantised) else matrix
        inputs = x.at[at := jnp.where(line < count, first + line, len(x))].get(mode="clip")
        product = jnp.dot(inputs, matrix.T, precision=precision, preferred_element_type=jnp.float32)
        return out.at[at].set(product, mode="drop")

    zeros = jnp.zeros_like(x, jnp.float32, (len(x), matrices.shape[1]))
    return lax.fori_loop(0, jnp.count_nonzero(tiles[:, 2]), multiply, zeros)


@jax.jit
def grouped_outer_xla(left: Array, right: Array, sizes: Array) -> Array:
    """The sum of the outer products of each group's rows: [M, out], [M, in] -> f32[N, out, in]."""
    tile_rows = rows_in_tile(len(left), len(sizes))
    tiles, line = cut_groups(len(left), sizes, tile_rows), jnp.arange(tile_rows)
    precision = "highest" if left.dtype == jnp.float32 else None

    def add(index: Array, sums: Array) -> Array:
        group, first, count = tiles[index]
        at = jnp.where(line < count, first + line, len(left))
        a, b = (x.at[at].get(mode="fill", fill_value=0) for x in (left, right))
        return sums.at[group].add(
            jnp.dot(a.T, b, precision=precision, preferred_element_type=jnp.float32)
        )

    zeros = jnp.zeros_like(left, jnp.float32, (len(sizes), left.shape[1], right.shape[1]))
    return lax.fori_loop(0, jnp.count_nonzero(tiles[:, 2]), add, zeros)
