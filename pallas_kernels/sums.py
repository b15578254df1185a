"""Sums in a fixed order, written as additions, which XLA does not reorder as it does reductions."""

import functools

import jax.numpy as jnp
from jax import Array, lax

TERMS_IN_A_ROUND = 16


def sum_in_turn(x: Array, axis: int) -> Array:
    """Sum a short axis, from its first entry to its last."""
    return functools.reduce(jnp.add, jnp.unstack(x, axis=axis))


def sum_rows(x: Array) -> Array:
    """Sum the last axis, in an order that only its length decides."""
    while (length := x.shape[-1]) > TERMS_IN_A_ROUND:
        padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -length % TERMS_IN_A_ROUND)])
        # The barrier keeps XLA from fusing all rounds, which would leave a row to one thread.
        terms = padded.reshape(*x.shape[:-1], TERMS_IN_A_ROUND, -1)
        x = lax.optimization_barrier(sum_in_turn(terms, -2))
    return sum_in_turn(x, -1)
