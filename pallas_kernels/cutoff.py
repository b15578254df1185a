"""Find where a row's best values end, with no sort: a Pallas kernel and its twin.

Values are at most 0, and a value's *distance* is the bits of its magnitude, which order like an
integer. So a cutoff can be found one bit at a time.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from pallas_kernels.triton_rules import padded, warps_for

NUM_BITS = 31
NO_CUTOFF = 2**NUM_BITS - 1
MAX_HELD = 16_384  # a row this short stays in registers; a longer one is read again for each bit
BLOCK = 4096


def distance(values: Array) -> Array:
    """f32 -> i32."""
    return lax.bitcast_convert_type(jnp.abs(values), jnp.int32)


def find_cutoff_xla(values: Array, target: Array, is_wanted: Array, *, by_mass: bool) -> Array:
    """The same contract as `find_cutoff`, on any device."""
    distances, weights = distance(values), jnp.exp(values) if by_mass else 1.0

    def closer_than(trial: Array) -> Array:
        return jnp.where(distances < trial[:, None], weights, 0).sum(axis=1)

    cutoff = _search(closer_than, target, jnp.where(is_wanted.any(), NUM_BITS, 0))
    return jnp.where(is_wanted, cutoff, NO_CUTOFF)


def find_cutoff(
    values: Array, target: Array, is_wanted: Array, *, by_mass: bool, interpret: bool = False
) -> Array:
    """The distance of the last of the fewest best values whose weights reach `target`.

    values: f32[R, n]; target: f32[R]; is_wanted: bool[R] -> i32[R]. A value weighs 1, or `by_mass`
    its exponential. A row that is not wanted costs nothing, and gets NO_CUTOFF.
    """
    num_rows, length = values.shape
    block = padded(length) if length <= MAX_HELD else BLOCK
    return pl.pallas_call(
        functools.partial(_kernel, block=block, by_mass=by_mass),
        out_shape=jax.ShapeDtypeStruct((num_rows,), jnp.int32),
        grid=(num_rows,),
        compiler_params=plt.CompilerParams(num_warps=warps_for(block), num_stages=1),
        interpret=interpret,
        name="find_cutoff",
    )(values, target, is_wanted.astype(jnp.int32))


def _search(closer_than: Callable[[Array], Array], target: Array, num_bits: Array) -> Array:
    def refine(step: Array, cutoff: Array) -> Array:
        trial = cutoff | (1 << (NUM_BITS - 1 - step))
        return jnp.where(closer_than(trial) < target, trial, cutoff)

    return lax.fori_loop(0, num_bits, refine, jnp.zeros(target.shape, jnp.int32))


def _kernel(
    values_ref: Any, target_ref: Any, wanted_ref: Any, out_ref: Any, *, block: int, by_mass: bool
) -> None:
    row, length = pl.program_id(0), values_ref.shape[1]

    def read(index: Array | int) -> tuple[Array, Any]:
        column = index * block + jnp.arange(block)
        values = plt.load(values_ref.at[row, column], mask=column < length, other=-jnp.inf)
        return distance(values), jnp.exp(values) if by_mass else 1.0

    held = read(0) if length <= block else None

    def closer_than(trial: Array) -> Array:
        def add(index: Array | int, sums: Array) -> Array:
            distances, weights = held or read(index)
            return sums + jnp.where(distances < trial, weights, 0.0)

        sums = jnp.zeros(block, jnp.float32)
        return (add(0, sums) if held else lax.fori_loop(0, pl.cdiv(length, block), add, sums)).sum()

    wanted = wanted_ref[row]
    cutoff = _search(closer_than, target_ref[row], wanted * NUM_BITS)
    out_ref[row] = jnp.where(wanted != 0, cutoff, NO_CUTOFF)
