"""What the Triton backend asks of every kernel."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from pallas_kernels.limits import check_triton_operand

MIN_DOT = 16  # a contraction shorter than this is miscompiled, with no error


def launch(
    kernel: Callable[..., None], *, name: str, num_warps: int, num_stages: int = 1, **options: Any
) -> Callable[..., Any]:
    """`pl.pallas_call`, but it refuses an operand that the kernel would address wrongly."""
    params = plt.CompilerParams(num_warps=num_warps, num_stages=num_stages)
    call = pl.pallas_call(kernel, name=name, compiler_params=params, **options)

    def checked(*inputs: Any) -> Any:
        for operand in jax.tree.leaves([inputs, options["out_shape"]]):
            check_triton_operand(name, operand)
        return call(*inputs)

    return checked


def padded(length: int) -> int:
    return max(MIN_DOT, pl.next_power_of_2(length))


def warps_for(num_values: int) -> int:
    """The warps for a program of `num_values`, a power of two, at about 16 values a thread."""
    return min(max(num_values // 512, 1), 16)


def dot(left: Array, right: Array) -> Array:
    """A matmul with float32 sums. `left` is rounded to the dtype of `right`."""
    assert left.shape[1] >= MIN_DOT
    precision = "highest" if right.dtype == jnp.float32 else None  # the default would be TF32
    left = left.astype(right.dtype)
    return jnp.dot(left, right, precision=precision, preferred_element_type=jnp.float32)
