"""Softmax attention taken one block of keys at a time, in kernels and in their references."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

# A finite start for a running maximum, so that a query which has seen no key yet makes no NaN.
NO_SCORE = -1e30


class Softmax(NamedTuple):
    """Attention over some of the keys, before normalising. Leading axes are the queries'."""

    top: Array  # f32[...], the largest score
    total: Array  # f32[...], the sum of exp(score - top)
    weighted: Array  # f32[..., D], the values times those weights

    @classmethod
    def empty(cls, shape: tuple[int, ...], sinks: Array | None = None) -> "Softmax":
        """The state before any key. A sink is the score of a key whose value is zero."""
        zeros = jnp.zeros(shape[:-1], jnp.float32)
        if sinks is None:
            return cls(zeros + NO_SCORE, zeros, jnp.zeros(shape, jnp.float32))
        top = jnp.maximum(zeros + sinks, NO_SCORE)
        return cls(top, jnp.exp(sinks - top), jnp.zeros(shape, jnp.float32))

    def raised_to(self, top: Array) -> "Softmax":
        """The same sums, rescaled to the larger maximum `top`."""
        decay = jnp.exp(self.top - top)
        return Softmax(top, self.total * decay, self.weighted * decay[..., None])

    def with_block(self, scores: Array, weigh: Callable[[Array], Array]) -> "Softmax":
        """Add a block of keys.

        scores: f32[..., keys], -inf where unseen. `weigh` multiplies weights by the values.
        """
        top, total, weighted = self.raised_to(jnp.maximum(self.top, scores.max(axis=-1)))
        weights = jnp.exp(scores - top[..., None])
        return Softmax(top, total + weights.sum(axis=-1), weighted + weigh(weights))

    @property
    def divisor(self) -> Array:
        return jnp.where(self.total > 0, self.total, 1)

    def result(self) -> Array:
        return self.weighted / self.divisor[..., None]
