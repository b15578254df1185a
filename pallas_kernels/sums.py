"""Sums in a fixed order. XLA orders a reduction by the shapes around it, but never an addition."""

import functools

import jax.numpy as jnp
from jax import Array, lax


def sum_in_turn(x: Array, axis: int) -> Array:
    """Sum a short axis, from its first entry to its last."""
    return functools.reduce(jnp.add, jnp.unstack(x, axis=axis))


def sum_rows(x: Array, at_once: int = 16) -> Array:
    """Sum the last axis, in an order that only its length decides."""
    while (length := x.shape[-1]) > at_once:
        padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -length % at_once)])
        # The barrier keeps XLA from fusing all rounds, which would leave a row to one thread.
        x = lax.optimization_barrier(sum_in_turn(padded.reshape(*x.shape[:-1], at_once, -1), -2))
    return sum_in_turn(x, -1)
