"""Compile one kernel for a card that is not there, and read what the compiler made of it.

Mosaic can compile for only one kind of card in a process, so each card has a process of its own.
Triton's cards share one.
"""

import contextlib
import ctypes
import functools
import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tests import conftest  # noqa: F401  (its settings come before JAX)

# isort: split
import jax

from pallas_kernels.backends import load_kernel
from tests.helpers.absent_cards import CARDS, compile_for, mesh_of, shape_on, spilled_bytes

KERNEL_NAMES = (
    "add_norm|rope_store|paged_attention|prefill_attention|packed_attention|merge_splits|"
    "find_cutoff|weigh_cutoffs|delta_step|delta_spans|quantised_matmul|invariant_matmul|grouped_matmul"
)

CPU_TEST_FLAGS = "--xla_backend_optimization_level", "--xla_llvm_", "--xla_cpu_"


class Compiled(NamedTuple):
    spills: list[int]  # bytes, of each distinct kernel of ours that the process had not yet seen
    ptx: str
    temporary_bytes: int
    aliased_bytes: int


def array(*dims, dtype="int32"):
    return jax.ShapeDtypeStruct(dims, dtype)


def compile_kernel(backend, card, name, *inputs, donate=(), **options):
    """`inputs`, and any options that are arrays, are trees of shapes."""
    return in_process_of(backend, card, _compile, backend, card, name, inputs, donate, options)


def in_process_of(backend, card, function, *arguments):
    return _process(card if backend == "mosaic" else None).submit(function, *arguments).result()


_started = []


@functools.cache
def _process(card):
    context = multiprocessing.get_context("spawn")
    _started.append(ProcessPoolExecutor(1, context, initializer=drop_cpu_test_flags))
    return _started[-1]


def drop_cpu_test_flags():
    """Restore XLA's normal optimisation. It runs in the new process, where conftest sets them."""
    flags = os.environ.get("XLA_FLAGS", "").split()
    os.environ["XLA_FLAGS"] = " ".join(f for f in flags if not f.startswith(CPU_TEST_FLAGS))


def stop_processes():
    while _started:
        _started.pop().shutdown()
    _process.cache_clear()


def _compile(backend, card, name, inputs, donate, options):
    mesh = mesh_of(CARDS[card])
    arrays = {key: x for key, x in options.items() if isinstance(x, jax.ShapeDtypeStruct)}
    kernel = functools.partial(load_kernel(name, backend), **options)
    inputs, arrays = jax.tree.map(lambda x: shape_on(mesh, x.shape, x.dtype), (inputs, arrays))
    run = jax.jit(
        lambda arrays, *inputs: kernel(*inputs, **arrays), donate_argnums=[n + 1 for n in donate]
    )
    with tempfile.TemporaryDirectory() as folder:
        dump = Path(folder)
        with _mosaic_output(dump / "mosaic.log"):
            memory = compile_for(mesh, run, arrays, *inputs, dump_to=dump).memory_analysis()
        if backend == "mosaic":
            ptx = (dump / "mosaic.log").read_text()
            spills = [*map(int, re.findall(r"(\d+) bytes spill stores", ptx))]
        else:
            sources = "\n".join(path.read_text() for path in dump.glob("*.ptx"))
            entries = re.findall(rf"\.entry (?:{KERNEL_NAMES}).*?^}}", sources, re.S | re.M)
            ptx, spills = "\n".join(entries), spilled_bytes(dump, KERNEL_NAMES)
    return Compiled(spills, ptx, memory.temp_size_in_bytes, memory.alias_size_in_bytes)


@contextlib.contextmanager
def _mosaic_output(path):
    """Mosaic prints each kernel's PTX, and what ptxas says of it, from C++."""
    os.environ.update(MOSAIC_GPU_DUMP_PTX="1", MOSAIC_GPU_DUMP_PTXAS="1")
    saved = {stream: os.dup(stream) for stream in (1, 2)}
    with path.open("w") as file:
        for stream in saved:
            os.dup2(file.fileno(), stream)
        try:
            yield
        finally:
            ctypes.CDLL(None).fflush(None)
            for stream, copy in saved.items():
                os.dup2(copy, stream)
                os.close(copy)
