"""The sampler's cutoff as Triton kernels."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from pallas_kernels.cutoff.passes import NUM_TRIALS, search_in_passes
from pallas_kernels.cutoff.reference import NO_CUTOFF, NUM_BITS, distance, search_bits
from pallas_kernels.triton_rules import launch, padded, warps_for

MAX_HELD = 16_384  # a row this short stays in one program's registers


@functools.partial(jax.jit, static_argnames=("by_mass", "interpret", "is_invariant"))
def find_cutoff(
    values: Array,
    target: Array,
    is_wanted: Array,
    *,
    by_mass: bool,
    interpret: bool = False,
    is_invariant: bool = False,
) -> Array:
    """`find_cutoff_xla` as Triton kernels."""
    num_rows, length = values.shape

    def weigh(blocks: Array, trials: Array, is_wanted: Array) -> Array:
        return launch(
            functools.partial(_weigh_kernel, by_mass=by_mass),
            out_shape=jax.ShapeDtypeStruct((*blocks.shape[:2], NUM_TRIALS), jnp.float32),
            grid=blocks.shape[:2],
            num_warps=8,
            interpret=interpret,
            name="weigh_cutoffs",
        )(blocks, trials, is_wanted)

    if length > MAX_HELD:
        return search_in_passes(weigh, values, target, is_wanted, is_invariant)
    return launch(
        functools.partial(_held_kernel, by_mass=by_mass),
        out_shape=jax.ShapeDtypeStruct((num_rows,), jnp.int32),
        grid=(num_rows,),
        num_warps=warps_for(padded(length)),
        interpret=interpret,
        name="find_cutoff",
    )(values, target, is_wanted.astype(jnp.int32))


def _held_kernel(
    values_ref: Any, target_ref: Any, wanted_ref: Any, out_ref: Any, *, by_mass: bool
) -> None:
    row, length = pl.program_id(0), values_ref.shape[1]
    column = jnp.arange(padded(length))
    values = plt.load(values_ref.at[row, column], mask=column < length, other=-jnp.inf)
    distances, weights = distance(values), jnp.exp(values) if by_mass else 1.0

    def closer_than(trial: Array) -> Array:
        return jnp.where(distances < trial, weights, 0.0).sum()

    wanted = wanted_ref[row]
    cutoff = search_bits(closer_than, target_ref[row], wanted * NUM_BITS)
    out_ref[row] = jnp.where(wanted != 0, cutoff, NO_CUTOFF)


def _weigh_kernel(
    blocks_ref: Any, trials_ref: Any, wanted_ref: Any, out_ref: Any, *, by_mass: bool
) -> None:
    row, block = pl.program_id(0), pl.program_id(1)

    @pl.when(wanted_ref[row] != 0)
    def weigh() -> None:
        values, trials = blocks_ref[row, block][None], trials_ref[row][:, None]
        weights = jnp.exp(values) if by_mass else 1.0
        out_ref[row, block] = jnp.where(distance(values) < trials, weights, 0.0).sum(axis=1)
