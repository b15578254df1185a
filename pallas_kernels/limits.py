"""The sizes that the GPU kernels can handle. A caller may check them with no backend imported."""

import math
from typing import Any

MAX_HEAD_DIM, MAX_PAGED_HEAD_DIM = 256, 512
MIN_BLOCK_KEYS = 16
# Pallas gives Triton signed 32-bit offsets, in elements, for any array of up to 2**32 bytes. So the
# far end of an array of one-byte elements between these two sizes would wrap to before its start.
TRITON_SAFE_ELEMENTS, TRITON_WIDE_BYTES = 2**31, 2**32


class OperandSizeError(ValueError):
    """A kernel cannot address an array of that size."""


class NotInvariantError(ValueError):
    """A kernel cannot take these inputs, and its reference's bits would depend on the batch."""


def triton_can_address(array: Any) -> bool:
    num_elements = math.prod(array.shape)
    is_wide = num_elements * array.dtype.itemsize > TRITON_WIDE_BYTES
    return is_wide or num_elements <= TRITON_SAFE_ELEMENTS


def check_triton_operand(kernel_name: str, array: Any) -> None:
    if not triton_can_address(array):
        raise OperandSizeError(
            f"the Triton kernel {kernel_name} cannot address an array of 2 to 4 GiB of single "
            f"bytes, and was given {array.dtype}{list(array.shape)}"
        )


def check_head_size(head_dim: int, limit: int = MAX_HEAD_DIM) -> None:
    if head_dim > limit:
        raise ValueError(f"head size {head_dim} is over the limit of {limit}")


def check_block(num_keys: int) -> None:
    if num_keys < MIN_BLOCK_KEYS or num_keys.bit_count() != 1:
        raise ValueError(f"block_keys must be a power of two from {MIN_BLOCK_KEYS}, not {num_keys}")
