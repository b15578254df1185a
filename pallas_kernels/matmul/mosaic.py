"""The quantised, invariant and grouped matmuls as one Mosaic GPU kernel.

One program makes a tile of outputs for a tile of tokens, over one split of the inputs. The weights
are the left operand, so the four warps share them, and each is unpacked once, in registers. They
are multiplied 16 inputs at a time, which is half a run of codes and lies within one group of every
factor.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.limits import NotInvariantError
from pallas_kernels.matmul.quantised import HALF, RUN, Quantised
from pallas_kernels.matmul.reference import grouped_matmul_xla, quantised_matmul_xla
from pallas_kernels.matmul.tiling import (
    INVARIANT_GROUP_ROWS,
    INVARIANT_STEP,
    INVARIANT_TOKENS,
    count_invariant_splits,
    count_splits,
    cut_groups,
    rows_in_tile,
)
from pallas_kernels.mosaic_rules import (
    MMA_COLUMNS,
    MMA_ROWS,
    NUM_WARPS,
    MmaLayouts,
    Target,
    filled,
    load,
    repeated,
    store,
    swizzled,
)
from pallas_kernels.sums import sum_in_turn

OUTPUTS = NUM_WARPS * MMA_ROWS  # of a tile
MAX_TOKENS = 128
NUM_STAGES = 3
LAYOUTS = MmaLayouts.of(NUM_WARPS)


class _Job(NamedTuple):
    target: Target
    name: str
    is_invariant: bool = False


@functools.partial(jax.jit, static_argnames="interpret")
def quantised_matmul(x: Array, matrix: Quantised, *, interpret: bool = False) -> Array:
    """`quantised_matmul_xla` as a kernel. Inputs that `_fits` refuses go to that reference."""
    target = Target.current(interpret)
    if not _fits(target, x):
        return quantised_matmul_xla(x, matrix)
    tile_tokens = 1 if len(x) == 1 else _tile_tokens(len(x))  # padding would cost a launch
    return _multiply_one(_Job(target, "quantised_matmul"), x, matrix, tile_tokens)


@functools.partial(jax.jit, static_argnames="interpret")
def invariant_matmul(x: Array, matrix: Array | Quantised, *, interpret: bool = False) -> Array:
    """`quantised_matmul`, for floats too, with each token's bits the same in any batch."""
    _check_fits(target := Target.current(interpret), x)
    job = _Job(target, "invariant_matmul", is_invariant=True)
    return _multiply_one(job, x, matrix, INVARIANT_TOKENS)


@functools.partial(jax.jit, static_argnames=("interpret", "is_invariant"))
def grouped_matmul(
    x: Array,
    matrices: Array | Quantised,
    sizes: Array,
    *,
    interpret: bool = False,
    is_invariant: bool = False,
) -> Array:
    """`grouped_matmul_xla` as a kernel. `is_invariant` gives every batch the same tile.

    Without that, inputs that `_fits` refuses go to the reference.
    """
    target = Target.current(interpret)
    if is_invariant:
        _check_fits(target, x)
    elif not _fits(target, x):
        return grouped_matmul_xla(x, matrices, sizes)
    num_rows = INVARIANT_GROUP_ROWS if is_invariant else rows_in_tile(len(x), len(sizes))
    tile_tokens = _tile_tokens(num_rows)
    group, first, count = cut_groups(len(x), sizes, tile_tokens).T
    tiles = x.at[first[:, None] + jnp.arange(tile_tokens)].get(mode="clip")
    groups = jnp.where(count > 0, group, -1)
    products = _multiply(_Job(target, "grouped_matmul"), tiles, matrices, groups)
    row = jnp.arange(len(x))
    tile = ((first + count <= row[:, None]) & (count > 0)).sum(axis=1)
    return products.at[tile, row - first.at[tile].get(mode="clip")].get(mode="clip")


def _fits(target: Target, x: Array) -> bool:
    return target.can_multiply(x.dtype) and x.shape[1] % RUN == 0


def _check_fits(target: Target, x: Array) -> None:
    if not _fits(target, x):
        raise NotInvariantError(f"Mosaic's matmul cannot take {x.shape[1]} inputs of {x.dtype}")


def _tile_tokens(num_tokens: int) -> int:
    return min(max(pl.next_power_of_2(num_tokens), MMA_COLUMNS), MAX_TOKENS)


def _multiply_one(job: _Job, x: Array, matrix: Array | Quantised, tile_tokens: int) -> Array:
    """Multiply all tokens by one matrix."""
    tiles = jnp.pad(x, [(0, -len(x) % tile_tokens), (0, 0)]).reshape(-1, tile_tokens, x.shape[1])
    products = _multiply(job, tiles, jax.tree.map(lambda array: array[None], matrix), None)
    return products.reshape(-1, matrix.shape[0])[: len(x)]


def _multiply(job: _Job, x: Array, matrices: Array | Quantised, groups: Array | None) -> Array:
    """Multiply each tile of tokens by its matrix.

    x: [tiles, tokens, in]; matrices: [N, out, in] -> f32[tiles, tokens, out].

    groups: i32[tiles] names each tile's matrix, or is -1 to skip it. `None` names the first.
    """
    output_tiles, num_left = divmod(matrices.shape[1], OUTPUTS)
    parts = []
    if output_tiles:
        parts.append(_multiply_whole_tiles(job, x, matrices, groups))
    if num_left:  # only these are copied, to make up a tile
        padding = [(0, 0), (0, OUTPUTS - num_left), (0, 0)]
        last = jax.tree.map(lambda array: jnp.pad(array[:, -num_left:], padding), matrices)
        parts.append(_multiply_whole_tiles(job, x, last, groups)[:, :, :num_left])
    return jnp.concatenate(parts, axis=2)


def _multiply_whole_tiles(
    job: _Job, x: Array, matrices: Array | Quantised, groups: Array | None
) -> Array:
    (num_tiles, tile_tokens, depth), output_tiles = x.shape, matrices.shape[1] // OUTPUTS
    weights: Any = matrices
    factors = None
    if isinstance(matrices, Quantised):
        weights, factors = matrices.codes, dataclasses.replace(matrices, codes=None)
    if job.is_invariant:
        step = math.gcd(depth, INVARIANT_STEP)
        num_splits = count_invariant_splits(output_tiles, depth // step)
    else:
        step = math.gcd(depth, 128 if factors and tile_tokens <= 64 else 64)
        num_splits = count_splits(output_tiles, num_tiles, depth // step) if groups is None else 1
    num_parts = num_splits if num_tiles == 1 else 1
    # Copies move tiles of 8 rows, and more than one run wide. Other operands are read in place.
    can_copy = step > RUN and matrices.shape[1] % 8 == 0
    buffers = [
        swizzled((NUM_STAGES, count, step * array.shape[2] // depth), array.dtype, count)
        for array, count in [(weights, OUTPUTS), (x, tile_tokens)]
        if can_copy and count > 1
    ]
    dims = num_parts, num_tiles, max(tile_tokens, MMA_COLUMNS), output_tiles * OUTPUTS
    sums = job.target.launch(
        functools.partial(_kernel, target=job.target, step_inputs=step, num_splits=num_splits),
        name=job.name,
        grid=(num_tiles, output_tiles, num_parts),
        out_type=jax.ShapeDtypeStruct(dims, jnp.float32),
        scratch=buffers,
    )(groups, weights, x, factors)
    return sum_in_turn(sums[:, :, :tile_tokens], 0)


def _kernel(
    token_tile: Array,
    output_tile: Array,
    part: Array,
    groups_ref: Any,
    weights_ref: Any,
    x_ref: Any,
    factor_refs: Quantised | None,
    out_ref: Any,
    *buffers: Any,
    target: Target,
    step_inputs: int,
    num_splits: int,
) -> None:
    """One program, whose part of the inputs is one split or all of them.

    `buffers` is shared memory for the weights and x, the weights, or neither.
    """
    (num_parts, _, tile_tokens, _), depth = out_ref.shape, x_ref.shape[2]
    num_steps, outputs = depth // step_inputs // num_parts, pl.ds(output_tile * OUTPUTS, OUTPUTS)
    group = jnp.int32(0) if groups_ref is None else groups_ref[token_tile]

    def sources(step: Array) -> list[Any]:
        index, columns = part * num_steps + step, step_inputs * weights_ref.shape[2] // depth
        return [
            weights_ref.at[group, outputs, pl.ds(index * columns, columns)],
            x_ref.at[token_tile, :, pl.ds(index * step_inputs, step_inputs)],
        ]

    def copies(step: Array, stage: Array) -> list[tuple[Any, Any]]:
        return [
            (ref, buffer.at[stage]) for ref, buffer in zip(sources(step), buffers, strict=False)
        ]

    def fold(step: Array, stage: Array, sums: Array) -> Array:
        refs = [buffer.at[stage] for buffer in buffers] + sources(step)[len(buffers) :]
        weights, x = load(refs[0], LAYOUTS.left), _load_tokens(refs[1])
        if factor_refs is None:
            return target.mma(sums, weights, x)
        first_input = (part * num_steps + step) * step_inputs
        unpacker = _Unpacker(factor_refs, (group, outputs), depth, first_input, step_inputs, {})
        for start in range(0, step_inputs, HALF):
            values = unpacker.values(weights, start).astype(x.dtype)
            sums = target.mma(sums, values, x[start : start + HALF])
        return sums

    def zeros() -> Array:
        return filled((OUTPUTS, tile_tokens), 0, LAYOUTS.sums)

    def fold_splits(step: Array, stage: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        total, sums = carry[0], fold(step, stage, carry[1])
        ends_split = lax.rem(step + 1, num_steps // num_splits) == 0
        return lax.cond(ends_split, lambda: (total + sums, zeros()), lambda: (total, sums))

    def run(fold: Callable[[Array, Array, Any], Any], carry: Any) -> Any:
        if not buffers:
            return lax.fori_loop(0, num_steps, lambda step, carry: fold(step, step, carry), carry)
        counts = {"num_steps": num_steps, "num_stages": NUM_STAGES, "num_copies": len(buffers)}
        return target.pipeline(copies, fold, carry, **counts)

    @pl.when(group >= 0)
    def multiply() -> None:
        is_one_split = num_parts == num_splits
        sums = run(fold, zeros()) if is_one_split else run(fold_splits, (zeros(), zeros()))[0]
        by_token = plgpu.layout_cast(sums, plgpu.Layout.WGMMA_TRANSPOSED)
        store(out_ref.at[part, token_tile, :, outputs].T, by_token)


def _load_tokens(ref: Any) -> Array:
    """Load [tokens, inputs] as the right operand, transposed. A lone token fills all columns."""
    if ref.shape[0] > 1:
        return load(ref.T, LAYOUTS.right)
    token = load(ref.at[0], LAYOUTS.right.reduce(1))
    return repeated(token, (len(token), MMA_COLUMNS), 1, LAYOUTS.right)


class _Unpacker(NamedTuple):
    """Widens the codes of one step of a tile."""

    refs: Quantised  # all but the codes
    rows: tuple[Array, Any]  # the tile's matrix and outputs
    depth: int
    first_input: Array
    step_inputs: int
    cache: dict[Any, Array]  # factors and high bits that this step has already loaded

    def values(self, codes: Array, start: int) -> Array:
        """codes: u8[outputs, n] -> f32[outputs, 16], for the step's inputs from `start`."""
        refs, (run, half) = self.refs, divmod(start // HALF, 2)
        factors = {name: self._factor(name, start) for name in refs.factors}
        if refs.bits == 8:
            return refs.values(codes[:, start : start + HALF], factors)
        both = codes[:, run * HALF : (run + 1) * HALF].astype(jnp.int32)
        unpacked = both >> 4 if half else both & 15
        if refs.high is not None:
            unpacked |= self._high_bits(run, half) << 4
        return refs.values(unpacked, factors)

    def _factor(self, name: str, start: int) -> Array:
        group = self.depth // getattr(self.refs, name).shape[2]
        # Go back to the first input that is sure to share the factor.
        start -= start % math.gcd(group, self.step_inputs)
        if (name, start) not in self.cache:
            column = self._column(name, lax.div(self.first_input + start, group))
            self.cache[name, start] = self._across(column.astype(jnp.float32))
        return self.cache[name, start]

    def _high_bits(self, run: int, half: int) -> Array:
        """The codes' high bits for half a run. They lie in four bytes, read as one word.

        `Quantised` gives their places.
        """
        extra = self.refs.bits - 4
        word, first_bit = divmod(half * 4 * extra, 8)
        if (key := ("high", run, word)) not in self.cache:
            first = ((lax.div(self.first_input, RUN) + run) * extra + word) * 4
            parts = (self._column("high", first + i).astype(jnp.int32) << 8 * i for i in range(4))
            self.cache[key] = self._across(functools.reduce(jnp.bitwise_or, parts))
        column = plgpu.broadcasted_iota(jnp.int32, (OUTPUTS, HALF), 1, layout=LAYOUTS.left)
        shift = (column & 3) * 8 + (column >> 2) * extra + first_bit
        return (self.cache[key] >> shift) & ((1 << extra) - 1)

    def _column(self, name: str, index: Array) -> Array:
        return load(getattr(self.refs, name).at[*self.rows, index], LAYOUTS.left.reduce(1))

    def _across(self, each_output: Array) -> Array:
        return repeated(each_output, (OUTPUTS, HALF), 1, LAYOUTS.left)
