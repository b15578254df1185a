"""Rotary position embeddings, plain, scaled, partial, and along several axes."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxserve.architectures.records import DividedScaling, Llama3Scaling, Rope, YarnScaling
from pallas_kernels.rope_xla import Rotation


def rotation_at(positions: Array, rope: Rope, head_dim: int) -> Rotation:
    """positions: i32[T], or for M-RoPE i32[3, T]: time, row and column."""
    frequencies = _frequencies(rope, int(head_dim * rope.fraction))
    if positions.ndim == 1:
        by_pair = positions[:, None]
    else:
        turn, axis = np.divmod(np.arange(len(frequencies)), 3)
        by_pair = positions[np.where(turn < np.array(rope.sections)[axis], axis, 0)].T
    angles = by_pair.astype(jnp.float32) * frequencies
    gain = rope.scaling.attention_factor if isinstance(rope.scaling, YarnScaling) else 1.0

    def sines() -> Rotation:
        return Rotation(jnp.cos(angles) * gain, jnp.sin(angles) * gain)

    def sines_once() -> Rotation:
        """XLA:CPU would take the sines again for every head of every layer, but for this branch."""
        return lax.cond(angles[0, 0] < jnp.inf, sines, lambda: Rotation(angles, angles))

    return lax.platform_dependent(cpu=sines_once, default=sines)


def rotation_on_grid(places: Array, theta: float, head_dim: int) -> Rotation:
    """places: i32[2, T]. Half of the pairs turn with the row, and half with the column."""
    frequencies = _frequencies(Rope(theta, None), head_dim // 2)
    angles = (places.T[:, :, None] * frequencies).reshape(places.shape[1], -1)
    return Rotation(jnp.cos(angles), jnp.sin(angles))


def _frequencies(rope: Rope, head_dim: int) -> np.ndarray:
    """Radians per position -> f32[D/2]. Scalings slow the slow pairs and keep the fast."""
    pairs = np.arange(head_dim // 2)
    # Rounded before the division, as in training: a last-bit difference grows with the position.
    plain = 1 / (rope.theta ** (2 * pairs / head_dim)).astype(np.float32)
    scaling = rope.scaling
    if scaling is None:
        return plain
    if isinstance(scaling, DividedScaling):
        return plain / np.array(scaling.divisors, np.float32)
    if isinstance(scaling, Llama3Scaling):
        turns = scaling.original_positions * plain / (2 * math.pi)
        slowed = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [1, 0])
    else:
        slowed = np.interp(pairs, _yarn_ramp(scaling, rope.theta, head_dim), [0, 1])
    return (plain * (1 - slowed + slowed / scaling.factor)).astype(np.float32)


def _yarn_ramp(scaling: YarnScaling, theta: float, head_dim: int) -> tuple[float, float]:
    """The pairs that make beta_fast and beta_slow turns within the original window."""
    first, last = (
        head_dim / 2 * math.log(scaling.original_positions / (2 * math.pi * turns), theta)
        for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first = max(first, 0)
    return first, max(min(last, head_dim - 1), first + 1e-3)
