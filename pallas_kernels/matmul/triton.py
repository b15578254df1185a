"""The quantised, invariant and grouped matmuls as Triton kernels. Weights unpack in registers.

One program makes a tile of outputs for a tile of tokens, over one split of the inputs. The weights
are the left operand, which the tensor cores can take from registers. A run's two nibbles are
multiplied apart, each by its own inputs, so that nothing is shuffled.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from pallas_kernels.matmul.quantised import HALF, RUN, Quantised, high_place
from pallas_kernels.matmul.tiling import (
    INVARIANT_GROUP_ROWS,
    INVARIANT_STEP,
    INVARIANT_TOKENS,
    count_invariant_splits,
    count_splits,
    cut_groups,
    rows_in_tile,
)
from pallas_kernels.sums import sum_in_turn
from pallas_kernels.triton_rules import MIN_DOT, dot, launch, padded


class MatmulTile(NamedTuple):
    outputs: int
    tokens: int
    inputs: int
    num_warps: int
    num_stages: int


@functools.partial(jax.jit, static_argnames=("interpret", "tile"))
def quantised_matmul(
    x: Array, matrix: Quantised, *, interpret: bool = False, tile: Any = None
) -> Array:
    """`quantised_matmul_xla` as a Triton kernel. `tile` takes a `MatmulTile`, for tuning."""
    (num_tokens, depth), width = x.shape, matrix.shape[0]
    tile = MatmulTile(*tile) if tile else _default_tile(num_tokens, x.dtype, matrix)
    tile = tile._replace(inputs=math.gcd(tile.inputs, depth))
    grid = pl.cdiv(width, tile.outputs), pl.cdiv(num_tokens, tile.tokens)
    num_splits = count_splits(*grid, depth // tile.inputs)
    return _multiply(x, matrix, tile, num_splits, "quantised_matmul", interpret)


@functools.partial(jax.jit, static_argnames="interpret")
def invariant_matmul(x: Array, matrix: Array | Quantised, *, interpret: bool = False) -> Array:
    """`quantised_matmul`, for floats too, with each token's bits the same in any batch."""
    (width, depth), tile = matrix.shape, _default_tile(INVARIANT_TOKENS, x.dtype, matrix)
    if x.dtype != jnp.float32:  # more outputs make up for the few tokens in a prompt's tile
        tile = tile._replace(outputs=128, inputs=INVARIANT_STEP, num_warps=8)
    if isinstance(matrix, Quantised):
        tile = tile._replace(inputs=math.gcd(tile.inputs, depth))
    num_splits = count_invariant_splits(pl.cdiv(width, tile.outputs), pl.cdiv(depth, tile.inputs))
    return _multiply(x, matrix, tile, num_splits, "invariant_matmul", interpret)


def _multiply(
    x: Array,
    matrix: Array | Quantised,
    tile: MatmulTile,
    num_splits: int,
    name: str,
    interpret: bool,
) -> Array:
    """With one tile of tokens each split has a program. With more, a program takes all splits."""
    grid = pl.cdiv(matrix.shape[0], tile.outputs), pl.cdiv(len(x), tile.tokens)
    num_parts = num_splits if grid[1] == 1 else 1
    parts = launch(
        functools.partial(_kernel, tile=tile, num_splits=num_splits),
        out_shape=jax.ShapeDtypeStruct((num_parts, len(x), matrix.shape[0]), jnp.float32),
        grid=(*grid, num_parts),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        interpret=interpret,
        name=name,
    )(x, matrix)
    return sum_in_turn(parts, 0)


def _default_tile(num_tokens: int, dtype: Any, matrix: Quantised | Array) -> MatmulTile:
    if dtype == jnp.float32:  # no tensor cores, so operands live in registers
        return MatmulTile(32, MIN_DOT, RUN, 4, 2)
    inputs = 128 if isinstance(matrix, Quantised) and matrix.high is None else 64
    if num_tokens <= 64:
        return MatmulTile(64, padded(num_tokens), inputs, 4, 3)
    has_minimum = isinstance(matrix, Quantised) and matrix.minimum is not None
    return MatmulTile(128, 128, 64, 8, 2 if has_minimum else 3)  # with 3, Q4_K spills a register


def _kernel(x_ref: Any, refs: Any, out_ref: Any, *, tile: MatmulTile, num_splits: int) -> None:
    num_parts, num_tokens, width = out_ref.shape
    outputs = pl.program_id(0) * tile.outputs + jnp.arange(tile.outputs)
    tokens, part = pl.program_id(1) * tile.tokens + jnp.arange(tile.tokens), pl.program_id(2)
    # Past the edge a tile reads the last row again, which spares every load its mask.
    rows, x_rows = jnp.minimum(outputs, width - 1), jnp.minimum(tokens, num_tokens - 1)
    steps = pl.cdiv(x_ref.shape[1], tile.inputs) // num_splits

    def split_sums(split: Array) -> Array:
        sums = _quantised_sums if isinstance(refs, Quantised) else _float_sums
        return sums(x_ref, refs, rows[:, None], x_rows, tile, (split * steps, (split + 1) * steps))

    if num_parts == num_splits:
        total = split_sums(part)
    else:
        zeros = jnp.zeros((tile.outputs, tile.tokens), jnp.float32)
        total = lax.fori_loop(0, num_splits, lambda at, total: total + split_sums(at), zeros)
    is_used = (outputs < width)[:, None] & (tokens < num_tokens)[None]
    plt.store(out_ref.at[part, tokens[None], outputs[:, None]], total, mask=is_used)


def _quantised_sums(
    x_ref: Any,
    refs: Quantised,
    rows: Array,
    x_rows: Array,
    tile: MatmulTile,
    steps: tuple[Any, Any],
) -> Array:
    """One tile of the product, summed over the inputs between `steps` (in tiles).

    rows: i32[outputs, 1], of the matrix; x_rows: i32[tokens] -> f32[outputs, tokens].
    """
    depth = x_ref.shape[1]
    num_runs = tile.inputs // RUN
    column = jnp.arange(num_runs * HALF)[None]
    run, lane = lax.div(column, HALF), lax.rem(column, HALF)  # shifts would make loads scalar
    groups = {name: depth // ref.shape[1] for name, ref in refs.factors.items()}
    # A scale that holds for the whole step is applied to its sums, and the codes stay exact.
    scales_last = refs.minimum is None and groups["scale"] % tile.inputs == 0

    def factor(name: str, first: Array) -> Array:
        ref, group = getattr(refs, name), groups[name]
        entries = (first + jnp.arange(num_runs)[None] * RUN) // group
        by_run = plt.load(ref.at[rows, entries]).astype(jnp.float32)[:, :, None]
        return jnp.broadcast_to(by_run, (tile.outputs, num_runs, HALF)).reshape(tile.outputs, -1)

    def codes_of(step: Array, half: int) -> Array:
        """Load and unpack the codes of one half of each of the step's runs.

        Triton loads 16 bytes at once only from places that it can see are multiples of 16.
        """
        if refs.bits == 8:
            return plt.load(
                refs.codes.at[rows, step * tile.inputs + run * RUN + half * HALF + lane]
            )
        both = plt.load(refs.codes.at[rows, step * (num_runs * HALF) + column])
        codes = both >> 4 if half else both & 15
        if refs.high is None:
            return codes
        # Half a run has its high bits in four bytes, which its four quads of inputs all read.
        extra, word_column = refs.bits - 4, jnp.arange(num_runs * 4)[None]
        word = (step * num_runs + lax.div(word_column, 4)) * extra + half * extra // 2
        high = plt.load(refs.high.at[rows, word * 4 + lax.rem(word_column, 4)])
        quads = tile.outputs, num_runs, HALF // 4, 4
        high = jnp.broadcast_to(high.reshape(*quads[:2], 1, 4), quads).reshape(codes.shape)
        _, bit = high_place(half * HALF + lane, refs.bits)
        return codes | ((high >> bit.astype(jnp.uint8) & ((1 << extra) - 1)) << 4)

    def fold(step: Array, total: Array) -> Array:
        first = step * tile.inputs
        sums = jnp.zeros_like(total) if scales_last else total
        for half in range(2):
            names = [name for name in groups if name != "scale" or not scales_last]
            factors = {name: factor(name, first + half * HALF) for name in names}
            inputs = plt.load(x_ref.at[x_rows[:, None], first + run * RUN + half * HALF + lane])
            sums += dot(refs.values(codes_of(step, half), factors), inputs.T)
        if not scales_last:
            return sums
        return total + refs.scaled(sums, plt.load(refs.scale.at[rows, first // groups["scale"]]))

    return lax.fori_loop(*steps, fold, jnp.zeros((tile.outputs, tile.tokens), jnp.float32))


@functools.partial(jax.jit, static_argnames=("interpret", "is_invariant"))
def grouped_matmul(
    x: Array,
    matrices: Array | Quantised,
    sizes: Array,
    *,
    interpret: bool = False,
    is_invariant: bool = False,
) -> Array:
    """`grouped_matmul_xla` as a Triton kernel. `is_invariant` gives every batch the same tile."""
    _, width, depth = matrices.shape
    num_rows = INVARIANT_GROUP_ROWS if is_invariant else rows_in_tile(len(x), len(sizes))
    tile = _default_tile(num_rows, x.dtype, matrices)
    if isinstance(matrices, Quantised):
        tile = tile._replace(inputs=math.gcd(tile.inputs, depth))
    tiles = cut_groups(len(x), sizes, tile.tokens)
    return launch(
        functools.partial(_grouped_kernel, tile=tile),
        out_shape=jax.ShapeDtypeStruct((len(x), width), jnp.float32),
        grid=(len(tiles), pl.cdiv(width, tile.outputs)),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        interpret=interpret,
        name="grouped_matmul",
    )(tiles, x, jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), matrices))


def _grouped_kernel(
    tiles_ref: Any, x_ref: Any, refs: Any, out_ref: Any, *, tile: MatmulTile
) -> None:
    group, first, count = (tiles_ref[pl.program_id(0), field] for field in range(3))
    outputs, width = pl.program_id(1) * tile.outputs + jnp.arange(tile.outputs), out_ref.shape[1]

    @pl.when(count > 0)
    def multiply() -> None:
        line = jnp.arange(tile.tokens)
        rows = (group * width + jnp.minimum(outputs, width - 1))[:, None]
        sums = _quantised_sums if isinstance(refs, Quantised) else _float_sums
        steps = 0, pl.cdiv(x_ref.shape[1], tile.inputs)
        total = sums(x_ref, refs, rows, first + jnp.minimum(line, count - 1), tile, steps)
        is_used = (outputs < width)[:, None] & (line < count)[None]
        plt.store(out_ref.at[(first + line)[None], outputs[:, None]], total, mask=is_used)


def _float_sums(
    x_ref: Any,
    matrix_ref: Any,
    rows: Array,
    x_rows: Array,
    tile: MatmulTile,
    steps: tuple[Any, Any],
) -> Array:
    """`_quantised_sums` for a matrix of floats."""
    depth = x_ref.shape[1]

    def fold(step: Array, total: Array) -> Array:
        columns = (step * tile.inputs + jnp.arange(tile.inputs))[None]

        def load(ref: Any) -> Array:
            if depth % tile.inputs == 0:
                return plt.load(ref)
            return plt.load(ref, mask=jnp.broadcast_to(columns < depth, ref.shape), other=0)

        weights, inputs = (
            load(matrix_ref.at[rows, columns]),
            load(x_ref.at[x_rows[:, None], columns]),
        )
        return total + dot(weights, inputs.T)

    return lax.fori_loop(*steps, fold, jnp.zeros((tile.outputs, tile.tokens), jnp.float32))
