"""What the Triton backend asks of every kernel."""

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

MIN_DOT = 16  # a contraction shorter than this is miscompiled, with no error
MAX_HEAD_DIM, MAX_PAGED_HEAD_DIM = 256, 512


def padded(length: int) -> int:
    return max(MIN_DOT, pl.next_power_of_2(length))


def warps_for(num_values: int) -> int:
    """For a program that holds a power of two of values: about 16 for each thread."""
    return min(max(num_values // 512, 1), 16)


def check_block(num_keys: int) -> None:
    if num_keys != padded(num_keys):
        raise ValueError(f"block_keys must be a power of two from {MIN_DOT}, not {num_keys}")


def check_head_size(head_dim: int, limit: int = MAX_HEAD_DIM) -> None:
    if head_dim > limit:
        raise ValueError(f"head size {head_dim} is over the limit of {limit}")


def dot(left: Array, right: Array) -> Array:
    """-> float32. `left` is rounded to the dtype of `right`."""
    assert left.shape[1] >= MIN_DOT
    precision = "highest" if right.dtype == jnp.float32 else None  # the default would be TF32
    left = left.astype(right.dtype)
    return jnp.dot(left, right, precision=precision, preferred_element_type=jnp.float32)
