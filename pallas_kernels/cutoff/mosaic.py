"""The sampler's cutoff as Mosaic GPU kernels."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.cutoff.passes import BLOCK, NUM_TRIALS, pad_rows, search_in_passes
from pallas_kernels.cutoff.reference import NO_CUTOFF, NUM_BITS, distance, search_bits
from pallas_kernels.mosaic_rules import NUM_THREADS, Target, load, repeated, spread, store

MAX_HELD = 16_384  # distances and weights that one program's registers hold together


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
    """`find_cutoff_xla` as Mosaic GPU kernels."""
    launch, (num_rows, length) = Target.current(interpret).launch, values.shape

    def weigh(blocks: Array, trials: Array, is_wanted: Array) -> Array:
        return launch(
            functools.partial(_weigh_kernel, by_mass=by_mass),
            name="weigh_cutoffs",
            grid=blocks.shape[:2],
            out_type=jax.ShapeDtypeStruct((*blocks.shape[:2], NUM_TRIALS), jnp.float32),
        )(blocks, trials, is_wanted)

    if length * (1 + by_mass) > MAX_HELD:
        return search_in_passes(weigh, values, target, is_wanted, is_invariant)
    return launch(
        functools.partial(_held_kernel, by_mass=by_mass),
        name="find_cutoff",
        grid=(num_rows,),
        out_type=jax.ShapeDtypeStruct((num_rows,), jnp.int32),
    )(pad_rows(values, 4 * NUM_THREADS), target, is_wanted.astype(jnp.int32))


def _held_kernel(
    row: Array, values_ref: Any, target_ref: Any, wanted_ref: Any, out_ref: Any, *, by_mass: bool
) -> None:
    values = load(values_ref.at[row], spread(values_ref.shape[1:]))
    distances, weights = distance(values), jnp.exp(values) if by_mass else 1.0

    def closer_than(trial: Array) -> Array:
        return jnp.where(distances < trial, weights, 0.0).sum()

    wanted = wanted_ref[row]
    cutoff = search_bits(closer_than, target_ref[row], wanted * NUM_BITS)
    out_ref[row] = jnp.where(wanted != 0, cutoff, NO_CUTOFF)


def _weigh_kernel(
    row: Array,
    block: Array,
    blocks_ref: Any,
    trials_ref: Any,
    wanted_ref: Any,
    out_ref: Any,
    *,
    by_mass: bool,
) -> None:
    shape = NUM_TRIALS, BLOCK
    layout = spread(shape, warp_axis=0)

    @pl.when(wanted_ref[row] != 0)
    def weigh() -> None:
        values = load(blocks_ref.at[row, block], layout.reduce(0))
        trials = repeated(load(trials_ref.at[row], layout.reduce(1)), shape, 1, layout)
        weights = repeated(jnp.exp(values), shape, 0, layout) if by_mass else 1.0
        is_closer = repeated(distance(values), shape, 0, layout) < trials
        store(out_ref.at[row, block], jnp.where(is_closer, weights, 0.0).sum(axis=1))
