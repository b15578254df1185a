"""The sampler's native kernels, with the contracts of their references."""

import jax.numpy as jnp
from jax import Array

from jaxserve.ops.cpu.library import as_floats, call_kernel
from pallas_kernels.cutoff.reference import NO_CUTOFF


def best_token_native(logits: Array) -> tuple[Array, Array]:
    return _best(logits, as_floats(None), as_floats(None))


def draw_token_native(logits: Array, keys: Array, is_noisy: Array) -> Array:
    return _best(logits, keys, is_noisy)[0]


def _best(logits: Array, keys: Array, is_noisy: Array) -> tuple[Array, Array]:
    (best,) = call_kernel("best_token", [(len(logits), 2)], logits, keys, is_noisy)
    return best[:, 0].astype(jnp.int32), best[:, 1]


def find_cutoff_native(values: Array, target: Array, is_wanted: Array, *, by_mass: bool) -> Array:
    inputs = values, target, is_wanted, jnp.full(len(values), NO_CUTOFF, jnp.int32)
    return call_kernel("find_cutoff", [], *inputs, in_place=3, by_mass=by_mass)[0]
