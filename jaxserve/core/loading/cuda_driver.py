"""Ask NVIDIA's driver about a card's memory, for the allocators of XLA that keep no statistics."""

import ctypes
from typing import Any

from jaxserve.errors import StartError

LIBRARY = "libcuda.so.1"


def free_and_total_bytes(ordinal: int) -> tuple[int, int]:
    """`ordinal` counts among the cards that CUDA_VISIBLE_DEVICES leaves, as JAX's does."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    _call("cuDeviceGet", ctypes.byref(device), ordinal)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)  # the context that JAX uses
    _call("cuCtxPushCurrent_v2", context)
    _call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    _call("cuCtxPopCurrent_v2", ctypes.byref(context))
    _call("cuDevicePrimaryCtxRelease_v2", device)
    return free.value, total.value


def _call(name: str, *arguments: Any) -> None:
    try:
        if status := ctypes.CDLL(LIBRARY)[name](*arguments):
            raise OSError(f"{name} gave status {status}")
    except OSError as error:
        raise StartError(
            f"neither JAX's allocator nor the driver says how much of the card is free ({error}); "
            "unset XLA_PYTHON_CLIENT_ALLOCATOR"
        ) from error
