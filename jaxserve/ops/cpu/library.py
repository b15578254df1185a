"""Compile the kernels for this CPU and this jaxlib, once, and register them."""

import contextlib
import ctypes
import functools
import hashlib
import logging
import math
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxserve.config import cache_folder

logger = logging.getLogger(__name__)

SOURCE = Path(__file__).with_name("kernels.cc")
QUANTISED_SOURCE = SOURCE.with_name("quantised_kernels.cc")
KERNELS = ["matmul", "add_low_rank", "paged_attention", "store_tokens", "split_heads", "add_norm"]
KERNELS += ["norm", "activate", "softmax", "weighted_sum", "best_token", "find_cutoff"]
KERNELS += ["delta_spans", "delta_tree", "delta_fold"]
TARGETS = tuple(f"jaxserve_{name}" for name in KERNELS)
FLAGS = ["-std=c++17", "-O2", "-ffp-contract=off", "-fPIC", "-shared", "-pthread", "-w"]
FLAGS += ["-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"]
MAX_THREADS = 32

_threads = ctypes.c_void_p()


class NativeKernelsError(Exception):
    """The native kernels were expected but could not be built. A new Placement does without."""


def call_kernel(
    name: str,
    shapes: Sequence[Sequence[int]],
    *inputs: ArrayLike,
    in_place: int | None = None,
    **settings: float,
) -> Sequence[Array]:
    """Call a kernel of kernels.cc, which gives a float32 result for each of `shapes`.

    It may also change the input at index `in_place`, which is then its last result.
    """
    results, aliases = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes], {}
    if in_place is not None:
        changed = jax.typeof(inputs[in_place])
        aliases[in_place] = len(results)
        results.append(jax.ShapeDtypeStruct(changed.shape, changed.dtype))
    call = jax.ffi.ffi_call(
        f"jaxserve_{name}", results, vmap_method="sequential", input_output_aliases=aliases
    )
    return call(*inputs, **{key: np.float32(value) for key, value in settings.items()})


def as_floats(array: ArrayLike | None) -> Array:
    """An input in float32. A kernel takes an empty one for an input that is left out."""
    return jnp.zeros(0, jnp.float32) if array is None else jnp.asarray(array, jnp.float32)


def load() -> bool:
    """Build and register the kernels, and return whether that worked. If not, the log says why."""
    return load_soon().result()


@functools.cache
def load_soon() -> Future[bool]:
    """Start building and registering the kernels on another thread, once."""
    thread = ThreadPoolExecutor(1, "c++")
    future = thread.submit(_load)
    thread.shutdown(wait=False)
    return future


@functools.cache
def load_quantised() -> bool:
    """`load` for the quantised matmul, a separate library that shares the others' threads."""
    library = _try_to_open(QUANTISED_SOURCE)
    if not (library and load()):
        return False
    library.jaxserve_share_threads(_threads)
    _register(library, "jaxserve_quantised_matmul")
    return True


def _load() -> bool:
    if not (library := _try_to_open(SOURCE)):
        return False
    library.jaxserve_start_threads.restype = ctypes.c_void_p
    _threads.value = library.jaxserve_start_threads(num_threads())
    _register(library, *TARGETS)
    return True


def _try_to_open(source: Path) -> ctypes.CDLL | None:
    try:
        return _open(source)
    except OSError as error:
        logger.warning("Using XLA's slower CPU kernels: %s", " ".join(str(error).split()))
        return None


def _register(library: ctypes.CDLL, *names: str) -> None:
    for name in names:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")


def num_threads() -> int:
    """OMP_NUM_THREADS if it is set, or else the cores that this process may use."""
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(asked):
        return min(int(asked), os.cpu_count() or 1)
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [count or 1, MAX_THREADS]
    with contextlib.suppress(OSError, ValueError):  # a container's quota, if there is one
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def has_fast_bfloat16() -> bool:
    """Whether the CPU's bfloat16 dot product beats float32. Intel's has one, but it is slower."""
    words = " ".join(cpu_features()).split()
    return "avx512_bf16" in words and "AMD" in words


def _open(source: Path | None = None) -> ctypes.CDLL:
    """Load the library for `source` from the cache, compiling it if it is not there."""
    source = source or SOURCE
    sources = [path.read_text() for path in (source, *sorted(source.parent.glob("*.h")))]
    key = repr([sources, os.environ.get("CXX"), FLAGS, jaxlib.__version__, cpu_features()])
    name = f"{source.stem}-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    # A file's name ends with its own hash: loading a damaged library could crash the process.
    for path in cache_folder().glob(f"{name}-*.so"):
        with contextlib.suppress(OSError):
            if path.name == _file_name(name, path):
                return ctypes.CDLL(str(path))
    with tempfile.TemporaryDirectory() as scratch:
        built = _compile(source, Path(scratch) / f"{name}.so")
        with contextlib.suppress(OSError):  # with a read-only cache, each start compiles
            cache_folder().mkdir(parents=True, exist_ok=True)
            partial = shutil.copy(built, cache_folder() / f"{name}.{os.getpid()}")
            built = Path(partial).replace(cache_folder() / _file_name(name, built))
        return ctypes.CDLL(str(built))


def _file_name(name: str, library: Path) -> str:
    return f"{name}-{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so"


def _compile(source: Path, output: Path) -> Path:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise OSError(f"there is no C++ compiler named {compiler[0]}; install one, or set CXX")
    logger.info("Compiling the native CPU kernels in %s", source.name)
    command = [*compiler, *FLAGS, "-I", jax.ffi.include_dir(), str(source), "-o", str(output)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise OSError(f"{compiler[0]} failed: {done.stderr:.300}")
    return output


def cpu_features() -> list[str]:
    """The CPU's model and features.

    They are part of the cache key, since machines that share a home folder must not share a library
    that is tuned for one of them.
    """
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return [platform.platform(), platform.node()]
    return sorted({line for line in lines if line.startswith(("flags", "Features", "model name"))})
