"""Find each row's top-k or top-p cutoff without a sort, in jax.numpy.

Values are at most 0, and a value's *distance* is the bits of its magnitude, which order like an
integer. So a cutoff can be found one bit at a time.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

NUM_BITS = 31
NO_CUTOFF = 2**NUM_BITS - 1


def distance(values: Array) -> Array:
    """The bits of each value's magnitude: f32 -> i32."""
    return lax.bitcast_convert_type(jnp.abs(values), jnp.int32)


def find_cutoff_xla(values: Array, target: Array, is_wanted: Array, *, by_mass: bool) -> Array:
    """The distance of the last of the fewest best values whose weights reach `target`.

    values: f32[R, n]; target: f32[R]; is_wanted: bool[R] -> i32[R]. A value weighs 1, or `by_mass`
    its exponential. A row that is not wanted gets NO_CUTOFF, and costs a kernel nothing.
    """
    distances, weights = distance(values), jnp.exp(values) if by_mass else 1.0

    def closer_than(trial: Array) -> Array:
        return jnp.where(distances < trial[:, None], weights, 0).sum(axis=1)

    cutoff = search_bits(closer_than, target, jnp.where(is_wanted.any(), NUM_BITS, 0))
    return jnp.where(is_wanted, cutoff, NO_CUTOFF)


def search_bits(closer_than: Callable[[Array], Array], target: Array, num_bits: Array) -> Array:
    """The greatest distance below which the weights fall short of `target`."""

    def refine(step: Array, cutoff: Array) -> Array:
        trial = cutoff | (1 << (NUM_BITS - 1 - step))
        return jnp.where(closer_than(trial) < target, trial, cutoff)

    return lax.fori_loop(0, num_bits, refine, jnp.zeros(target.shape, jnp.int32))
