"""Search rows that are too long for one program's registers, for either backend.

A pass decides four bits of the cutoff by weighing 16 trial distances at once. Each block of a row
has a program of its own, so one row fills a card, and a vocabulary is read 8 times and not 31.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from pallas_kernels.cutoff.reference import NO_CUTOFF, NUM_BITS
from pallas_kernels.sums import sum_rows

BITS_IN_A_PASS = 4
NUM_TRIALS = 2**BITS_IN_A_PASS
BLOCK = 2048

# (values f32[R, blocks, BLOCK], trials i32[R, NUM_TRIALS], is_wanted i32[R]) -> the weight of each
# block's values that are closer than each trial, f32[R, blocks, NUM_TRIALS]; anything if unwanted.
WeighTrials = Callable[[Array, Array, Array], Array]


def search_in_passes(
    weigh: WeighTrials, values: Array, target: Array, is_wanted: Array, is_invariant: bool
) -> Array:
    """`is_invariant` adds a row's blocks in one order, whatever the number of rows."""
    blocks = pad_rows(values, BLOCK).reshape(len(values), -1, BLOCK)
    cutoff, digits = jnp.zeros(len(values), jnp.int32), jnp.arange(NUM_TRIALS)
    for shift in reversed(range(0, NUM_BITS, BITS_IN_A_PASS)):
        trials = cutoff[:, None] | (jnp.minimum(digits, NO_CUTOFF >> shift) << shift)
        by_block = weigh(blocks, trials, is_wanted.astype(jnp.int32))
        weights = sum_rows(by_block.swapaxes(1, 2)) if is_invariant else by_block.sum(axis=1)
        cutoff = jnp.where(weights < target[:, None], trials, cutoff[:, None]).max(axis=1)
    return jnp.where(is_wanted, cutoff, NO_CUTOFF)


def pad_rows(values: Array, multiple: int) -> Array:
    """Pad the rows to a multiple with -inf, which counts towards no finite cutoff."""
    return jnp.pad(values, [(0, 0), (0, -values.shape[1] % multiple)], constant_values=-jnp.inf)
