"""Rotary position embeddings, plain, scaled, partial, and along several axes."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxserve.checkpoint.configs.records import (
    DividedScaling,
    Llama3Scaling,
    LongScaling,
    Rope,
    Scaling,
    YarnScaling,
)
from jaxserve.ops.operations import Operations
from pallas_kernels.rope.reference import Rotation


def rotation_at(
    ops: Operations, positions: Array, rope: Rope, is_long: Array | None = None
) -> Rotation:
    """The cosines and sines that rotate tokens at these positions.

    positions: i32[T], or for M-RoPE i32[3, T]: time, row and column.

    is_long: bool[T] marks the tokens of sequences that LongRoPE counts as long.
    """
    scaling, is_moving = (
        rope.scaling,
        np.arange(rope.num_pairs) < rope.num_pairs - rope.num_unrotated,
    )
    frequencies: Any = _frequencies(rope.theta, rope.num_pairs, scaling) * is_moving
    if isinstance(scaling, LongScaling) and is_long is not None:
        slow = _frequencies(rope.theta, rope.num_pairs, DividedScaling(scaling.long))
        frequencies = jnp.where(is_long[:, None], slow, frequencies)
    if positions.ndim == 1:
        by_pair = positions[:, None]
    else:
        turn, axis = np.divmod(np.arange(rope.num_pairs), 3)
        by_pair = positions[np.where(turn < np.array(rope.sections)[axis], axis, 0)].T
    angles = by_pair.astype(jnp.float32) * frequencies
    gain = scaling.attention_factor if isinstance(scaling, YarnScaling | LongScaling) else 1.0

    def sines() -> Rotation:
        return _rotation_by(ops, angles, gain)

    def sines_once() -> Rotation:
        """`sines` behind a branch, or XLA:CPU would recompute them for each head and layer."""
        return lax.cond(angles[0, 0] < jnp.inf, sines, lambda: Rotation(angles, angles))

    rotation = lax.platform_dependent(cpu=sines_once, default=sines)
    return rotation._replace(query_gain=_query_gain(ops, by_pair[:, 0], rope))


def rotation_on_grid(ops: Operations, places: Array, theta: float, head_dim: int) -> Rotation:
    """2D RoPE for image patches: half of the pairs turn with the row, and half with the column.

    places: i32[2, T].
    """
    frequencies = _frequencies(theta, head_dim // 4, None)
    angles = (places.T[:, :, None] * frequencies).reshape(places.shape[1], -1)
    return _rotation_by(ops, angles, 1.0)


def _rotation_by(ops: Operations, angles: Array, gain: float) -> Rotation:
    cos, sin = (ops.activate(angles, function=name) * gain for name in ("cos", "sin"))
    return Rotation(cos, sin)


def _query_gain(ops: Operations, positions: Array, rope: Rope) -> Array | None:
    if rope.query_growth:
        rate, period = rope.query_growth
        return rope.query_gain * (1 + ops.activate(positions // period, rate, function="log1p"))
    is_usual = math.isclose(rope.query_gain, 1)
    return None if is_usual else jnp.full(len(positions), rope.query_gain, jnp.float32)


def _frequencies(theta: float, num_pairs: int, scaling: Scaling | None) -> np.ndarray:
    """Each pair's radians per position, f32[pairs]. Llama 3 and YaRN slow only the slow pairs."""
    pairs = np.arange(num_pairs)
    # Rounded before the division, as in training: a last-bit difference grows with the position.
    plain = 1 / (theta ** (pairs / num_pairs)).astype(np.float32)
    if scaling is None:
        return plain
    if isinstance(scaling, DividedScaling | LongScaling):
        divisors = scaling.short if isinstance(scaling, LongScaling) else scaling.divisors
        return plain / np.array(divisors, np.float32)
    if isinstance(scaling, Llama3Scaling):
        turns = scaling.original_positions * plain / (2 * math.pi)
        slowed = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [1, 0])
    else:
        slowed = np.interp(pairs, _yarn_ramp(scaling, theta, 2 * num_pairs), [0, 1])
    return (plain * (1 - slowed + slowed / scaling.factor)).astype(np.float32)


def _yarn_ramp(scaling: YarnScaling, theta: float, head_dim: int) -> tuple[float, float]:
    """The ends of YaRN's ramp: the pairs that turn beta_fast and beta_slow times.

    Turns are counted over the original context length.
    """
    first, last = (
        head_dim / 2 * math.log(scaling.original_positions / (2 * math.pi * turns), theta)
        for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first = max(first, 0)
    return first, max(min(last, head_dim - 1), first + 1e-3)
