"""Multiply each group of rows by a matrix of its own: a Pallas (Triton) GPU kernel and its twin.

Groups are cut into tiles of rows, so a matrix whose group is empty is never read. N counts the
matrices.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from pallas_kernels.quantised import Quantised, dequantise
from pallas_kernels.quantised_gpu import MatmulTile, default_tile, tile_sums
from pallas_kernels.tiles import max_tiles, split_rows
from pallas_kernels.triton_rules import dot

MAX_TILE_ROWS = 64


@jax.jit
def grouped_matmul_xla(x: Array, matrices: Array | Quantised, sizes: Array) -> Array:
    """The same contract as `grouped_matmul`, on any device."""
    tile_rows = _tile_rows(len(x), len(sizes))
    tiles, line = _cut(len(x), sizes, tile_rows), jnp.arange(tile_rows)
    precision = "highest" if x.dtype == jnp.float32 else None

    def multiply(index: Array, out: Array) -> Array:
        group, first, count = tiles[index]
        matrix = jax.tree.map(lambda array: array[group], matrices)
        matrix = dequantise(matrix).astype(x.dtype) if isinstance(matrix, Quantised) else matrix
        own = x.at[at := jnp.where(line < count, first + line, len(x))].get(mode="clip")
        product = jnp.dot(own, matrix.T, precision=precision, preferred_element_type=jnp.float32)
        return out.at[at].set(product, mode="drop")

    zeros = jnp.zeros_like(x, jnp.float32, (len(x), matrices.shape[1]))
    return lax.fori_loop(0, jnp.count_nonzero(tiles[:, 2]), multiply, zeros)


@jax.jit
def grouped_outer_xla(left: Array, right: Array, sizes: Array) -> Array:
    """[M, out], [M, in] -> f32[N, out, in]: the sum of the outer products of each group's rows."""
    tile_rows = _tile_rows(len(left), len(sizes))
    tiles, line = _cut(len(left), sizes, tile_rows), jnp.arange(tile_rows)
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


@functools.partial(jax.jit, static_argnames="interpret")
def grouped_matmul(
    x: Array, matrices: Array | Quantised, sizes: Array, *, interpret: bool = False
) -> Array:
    """x: [M, in]; matrices: [N, out, in]; sizes: i32[N] -> f32[M, out].

    The first `sizes[0]` rows meet the first matrix, and so on. The result is undefined for any rows
    after the last group. Matrices have the dtype of x, or are quantised and are rounded to it.
    """
    _, width, depth = matrices.shape
    tile = default_tile(_tile_rows(len(x), len(sizes)), x.dtype, matrices)
    if isinstance(matrices, Quantised):
        tile = tile._replace(inputs=math.gcd(tile.inputs, depth))
    tiles = _cut(len(x), sizes, tile.tokens)
    return pl.pallas_call(
        functools.partial(_kernel, tile=tile),
        out_shape=jax.ShapeDtypeStruct((len(x), width), jnp.float32),
        grid=(len(tiles), pl.cdiv(width, tile.outputs)),
        compiler_params=plt.CompilerParams(num_warps=tile.num_warps, num_stages=tile.num_stages),
        interpret=interpret,
        name="grouped_matmul",
    )(tiles, x, jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), matrices))


def _tile_rows(num_rows: int, num_groups: int) -> int:
    """Twice a group's even share, so that most groups read their matrix once."""
    return min(-(-2 * num_rows // num_groups), MAX_TILE_ROWS)


def _cut(num_rows: int, sizes: Array, tile_rows: int) -> Array:
    """-> i32[tiles, 3]: each one's group, first row and count of rows. Used tiles come first."""
    group, offset, count = split_rows(sizes, tile_rows, max_tiles(num_rows, len(sizes), tile_rows))
    return jnp.column_stack([group, (jnp.cumsum(sizes) - sizes)[group] + offset, count])


def _kernel(tiles_ref: Any, x_ref: Any, refs: Any, out_ref: Any, *, tile: MatmulTile) -> None:
    group, first, count = (tiles_ref[pl.program_id(0), field] for field in range(3))
    outputs, width = pl.program_id(1) * tile.outputs + jnp.arange(tile.outputs), out_ref.shape[1]

    @pl.when(count > 0)
    def multiply() -> None:
        line = jnp.arange(tile.tokens)
        rows = (group * width + jnp.minimum(outputs, width - 1))[:, None]
        sums = tile_sums if isinstance(refs, Quantised) else _float_sums
        steps = 0, pl.cdiv(x_ref.shape[1], tile.inputs)
        total = sums(x_ref, refs, rows, first + jnp.minimum(line, count - 1), tile, steps)
        is_used = (outputs < width)[:, None] & (line < count)[None]
        plt.store(out_ref.at[(first + line)[None], outputs[:, None]], total, mask=is_used)


def _float_sums(
    x_ref: Any, matrix_ref: Any, rows: Array, own: Array, tile: MatmulTile, steps: tuple[Any, Any]
) -> Array:
    """As `tile_sums`."""
    depth = x_ref.shape[1]

    def fold(step: Array, total: Array) -> Array:
        columns = (step * tile.inputs + jnp.arange(tile.inputs))[None]

        def load(ref: Any) -> Array:
            if depth % tile.inputs == 0:
                return plt.load(ref)
            return plt.load(ref, mask=jnp.broadcast_to(columns < depth, ref.shape), other=0)

        weights, inputs = load(matrix_ref.at[rows, columns]), load(x_ref.at[own[:, None], columns])
        return total + dot(weights, inputs.T)

    return lax.fori_loop(*steps, fold, jnp.zeros((tile.outputs, tile.tokens), jnp.float32))
