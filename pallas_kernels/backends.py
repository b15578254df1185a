"""Find the GPU backends that the installed JAX has, and import the kernels of one of them.

Nothing else imports a backend, so the references work with any JAX.
"""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import jax

BACKENDS = ("triton", "mosaic")  # in order of preference: only Triton's have been timed on a card
FIRST_MOSAIC_JAX = (0, 12, 1)  # 0.11.2 has `mma` and `cp.async`, but no layout for narrow heads
_FOLDERS = {
    "paged_attention": "paged",
    "prefill_tile": "paged",
    "packed_attention": "packed",
    "add_norm": "norm",
    "rope_store": "rope",
    "delta_step": "delta",
    "delta_spans": "delta",
    "quantised_matmul": "matmul",
    "invariant_matmul": "matmul",
    "grouped_matmul": "matmul",
    "find_cutoff": "cutoff",
}
_NEEDS = {
    "triton": "a jax before 0.12.2, which removed it",
    "mosaic": "jax 0.12.1 or newer, and so Python 3.12 or newer",
}


class MissingBackendError(ValueError):
    """The installed JAX lacks the backend that was asked for."""


def installed_backends() -> list[str]:
    is_there = {
        "triton": importlib.util.find_spec("jax.experimental.pallas.triton") is not None,
        "mosaic": jax.__version_info__ >= FIRST_MOSAIC_JAX,
    }
    return [backend for backend in BACKENDS if is_there[backend]]


def choose_backend(wanted: str = "auto") -> str:
    installed = installed_backends()
    if wanted == "auto":
        return installed[0]
    if wanted not in BACKENDS:
        raise ValueError(f"backend must be auto, {' or '.join(BACKENDS)}, not {wanted!r}")
    if wanted not in installed:
        raise MissingBackendError(
            f"jax {jax.__version__} cannot run the {wanted} kernels; "
            f"choose {installed[0]}, or install {_NEEDS[wanted]}"
        )
    return wanted


def load_kernel(name: str, backend: str = "auto") -> Callable[..., Any]:
    """Import the kernel `name` from the backend's file. Every kernel takes `interpret`."""
    module = f"pallas_kernels.{_FOLDERS[name]}.{choose_backend(backend)}"
    return getattr(importlib.import_module(module), name)
