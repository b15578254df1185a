"""The product with a quantised matrix as a Pallas (Triton) GPU kernel, which unpacks in registers.

One program makes a tile of outputs for a tile of tokens, over one split of the inputs. The weights
are the left operand, which the tensor cores can take from registers. A run's two nibbles are
multiplied apart, each by its own inputs, so that nothing is shuffled.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from pallas_kernels.quantised import RUN, Quantised, high_place
from pallas_kernels.triton_rules import MIN_DOT, dot, padded

HALF = RUN // 2
TARGET_PROGRAMS = 256  # about two for each core of an H100
MAX_SPLITS = 8


class MatmulTile(NamedTuple):
    outputs: int
    tokens: int
    inputs: int
    num_warps: int
    num_stages: int


@functools.partial(jax.jit, static_argnames=("interpret", "tile"))
def quantised_matmul(
    x: Array, matrix: Quantised, *, interpret: bool = False, tile: MatmulTile | None = None
) -> Array:
    """x: [T, in]; matrix: [out, in] -> f32[T, out]. Weights are rounded to the dtype of x.

    `tile` is for tuning; the default fits every card.
    """
    (num_tokens, depth), width = x.shape, matrix.shape[0]
    tile = tile or default_tile(num_tokens, x.dtype, matrix)
    tile = tile._replace(inputs=math.gcd(tile.inputs, depth))
    grid = pl.cdiv(width, tile.outputs), pl.cdiv(num_tokens, tile.tokens)
    # Splits follow from the matrix alone, so that a token's sums keep their order in small batches.
    most = min(TARGET_PROGRAMS // grid[0], MAX_SPLITS) if grid[1] == 1 else 1
    num_splits = max(n for n in range(1, max(most, 1) + 1) if depth // tile.inputs % n == 0)
    return pl.pallas_call(
        functools.partial(_kernel, tile=tile),
        out_shape=jax.ShapeDtypeStruct((num_splits, num_tokens, width), jnp.float32),
        grid=(*grid, num_splits),
        compiler_params=plt.CompilerParams(num_warps=tile.num_warps, num_stages=tile.num_stages),
        interpret=interpret,
        name="quantised_matmul",
    )(x, matrix).sum(axis=0)


def default_tile(num_tokens: int, dtype: Any, matrix: Quantised | Array) -> MatmulTile:
    if dtype == jnp.float32:  # no tensor cores, so operands live in registers
        return MatmulTile(32, MIN_DOT, RUN, 4, 2)
    inputs = 128 if isinstance(matrix, Quantised) and matrix.high is None else 64
    if num_tokens <= 64:
        return MatmulTile(64, padded(num_tokens), inputs, 4, 3)
    return MatmulTile(128, 128, 64, 8, 3)


def _kernel(x_ref: Any, refs: Quantised, out_ref: Any, *, tile: MatmulTile) -> None:
    num_splits, num_tokens, width = out_ref.shape
    outputs = pl.program_id(0) * tile.outputs + jnp.arange(tile.outputs)
    tokens, split = pl.program_id(1) * tile.tokens + jnp.arange(tile.tokens), pl.program_id(2)
    # Past the edge a tile reads the last row again, which spares every load its mask.
    rows, own = jnp.minimum(outputs, width - 1), jnp.minimum(tokens, num_tokens - 1)
    steps = x_ref.shape[1] // tile.inputs // num_splits
    total = tile_sums(x_ref, refs, rows[:, None], own, tile, (split * steps, (split + 1) * steps))
    is_used = (outputs < width)[:, None] & (tokens < num_tokens)[None]
    plt.store(out_ref.at[split, tokens[None], outputs[:, None]], total, mask=is_used)


def tile_sums(
    x_ref: Any, refs: Quantised, rows: Array, own: Array, tile: MatmulTile, steps: tuple[Any, Any]
) -> Array:
    """rows: i32[outputs, 1] of the matrix; own: i32[tokens] of x -> f32[outputs, tokens].

    `steps` bound the inputs, in units of the tile's.
    """
    depth = x_ref.shape[1]
    num_runs = tile.inputs // RUN
    column = jnp.arange(num_runs * HALF)[None]
    run, lane = column >> 4, column & (HALF - 1)
    groups = {name: depth // ref.shape[1] for name, ref in refs.factors.items()}
    # A scale that holds for the whole step is applied to its sums, and the codes stay exact.
    scales_last = refs.minimum is None and groups["scale"] % tile.inputs == 0

    def factor(name: str, first: Array) -> Array:
        ref, group = getattr(refs, name), groups[name]
        if group % tile.inputs == 0:
            return plt.load(ref.at[rows, first // group]).astype(jnp.float32)
        entries = (first + jnp.arange(num_runs)[None] * RUN) // group
        by_run = plt.load(ref.at[rows, entries]).astype(jnp.float32)[:, :, None]
        return jnp.broadcast_to(by_run, (tile.outputs, num_runs, HALF)).reshape(tile.outputs, -1)

    def codes_of(first: Array, half: int) -> Array:
        if refs.bits == 8:
            return plt.load(refs.codes.at[rows, first + run * RUN + half * HALF + lane])
        both = plt.load(refs.codes.at[rows, (first >> 1) + column])
        codes = both >> 4 if half else both & 15
        if refs.high is None:
            return codes
        extra, (byte, bit) = refs.bits - 4, high_place(half * HALF + lane, refs.bits)
        high = plt.load(refs.high.at[rows, ((first >> 5) + run) * 4 * extra + byte])
        return codes | ((high >> bit.astype(jnp.uint8) & ((1 << extra) - 1)) << 4)

    def fold(step: Array, total: Array) -> Array:
        first = step * tile.inputs
        sums = jnp.zeros_like(total) if scales_last else total
        for half in range(2):
            names = [name for name in groups if name != "scale" or not scales_last]
            factors = {name: factor(name, first + half * HALF) for name in names}
            inputs = plt.load(x_ref.at[own[:, None], first + run * RUN + half * HALF + lane])
            sums += dot(refs.values(codes_of(first, half), factors), inputs.T)
        return total + sums * factor("scale", first) if scales_last else sums

    return jax.lax.fori_loop(*steps, fold, jnp.zeros((tile.outputs, tile.tokens), jnp.float32))
