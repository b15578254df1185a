"""Compile every program before the first request, and count compilations."""

import contextlib
import functools
import logging
import re
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
from tqdm import tqdm

from jaxserve.config import cache_folder
from jaxserve.core.runtime.compiling.compiler import Compiler
from jaxserve.core.scheduling.buckets import Buckets
from jaxserve.errors import StartError

logger = logging.getLogger(__name__)

TIMINGS = 3

_BUILT = "/jax/core/compile/backend_compile_duration"
_READ_FROM_DISK = "/jax/compilation_cache/cache_retrieval_time_sec"
_events: Counter[str] = Counter()
jax.monitoring.register_event_duration_secs_listener(
    lambda event, duration_secs, **_: _events.update([event])
)


class WarmupShape(NamedTuple):
    """A launch of one shape with no rows, for warm-up to compile and to time."""

    launch: Callable[[], Any]  # returns arrays to wait for
    buckets: Buckets | None = None  # whose `seconds[bucket]` gets its time
    bucket: int = 0


def bucket_shapes(buckets: Buckets, launch: Callable[[int], Any]) -> Iterator[WarmupShape]:
    for bucket, length in enumerate(buckets.lengths):
        yield WarmupShape(functools.partial(launch, length), buckets, bucket)


def num_compilations() -> int:
    """How many programs this process has compiled or read from the disk cache."""
    return _events[_BUILT]


def enable_compile_cache() -> None:
    """Keep compiled programs on disk, where JAX_COMPILATION_CACHE_DIR says or in ~/.cache.

    It changes the whole process, so the commands call it and the library does not.
    """
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder()))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    _delete_damaged_entries()


@functools.cache
def _delete_damaged_entries() -> None:
    """Hook Python's warnings, to delete each cache entry that JAX says it cannot read.

    JAX warns of a damaged entry and compiles the program again, but never replaces the entry.
    """
    show = warnings.showwarning

    def mend(message: Any, *where: Any) -> None:
        match = re.match(
            r"Error (reading|writing) persistent compilation .*? '(\S+)'", str(message)
        )
        if not match:
            return show(message, *where)
        folder = jax.config.values["jax_compilation_cache_dir"]
        if not _events[match[1]]:
            logger.warning("The compile cache in %s is damaged or full; compiling instead", folder)
        _events[match[1]] += 1
        for entry in Path(folder).glob(f"{match[2]}-*") if match[1] == "reading" else ():
            with contextlib.suppress(OSError):
                entry.unlink()

    warnings.showwarning = mend  # type: ignore[assignment]


def warm_up(
    compiler: Compiler,
    warmup_shapes: list[WarmupShape],
    have_arrays: Callable[[], None],
    *,
    timed: bool,
) -> None:
    """Compile every warm-up shape, and then run each once.

    Both passes go through the code that launches real steps. `have_arrays` is called in between,
    and must put arrays in place of the shapes.
    """
    logger.info("Warming up %d shapes", len(warmup_shapes))
    on_cpu = compiler.mesh.devices.flat[0].platform == "cpu"
    started, before = time.monotonic(), _events.copy()
    try:
        with compiler.ahead():
            for shape in tqdm(
                warmup_shapes, desc="Tracing", unit="shape", leave=False, disable=None
            ):
                shape.launch()
            if on_cpu:  # where filling the pools takes seconds
                have_arrays()
        if not on_cpu:  # XLA tunes on the card as it compiles, and wants memory for that
            have_arrays()
        jax.block_until_ready([shape.launch() for shape in warmup_shapes][-1])
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise StartError(
            f"{error!s:.200}; lower --kv-cache-tokens or --max-num-batched-tokens"
        ) from error
    if timed:
        _measure(warmup_shapes)
    new = _events - before
    logger.info(
        "Warmed up in %.0f s: %d programs compiled, %d read from %s",
        time.monotonic() - started,
        new[_BUILT] - new[_READ_FROM_DISK],
        new[_READ_FROM_DISK],
        jax.config.values["jax_compilation_cache_dir"] or "no cache",
    )


def _measure(warmup_shapes: list[WarmupShape]) -> None:
    """Time each bucket. The best of several rounds counts, so that a busy moment does not."""
    warmup_shapes = [shape for shape in warmup_shapes if shape.buckets]
    times = [
        _seconds(shape)
        for shape in tqdm(warmup_shapes * TIMINGS, desc="Timing", leave=False, disable=None)
    ]
    for index, (_, buckets, bucket) in enumerate(warmup_shapes):
        assert buckets
        buckets.seconds[bucket] = min(times[index :: len(warmup_shapes)])


def _seconds(shape: WarmupShape) -> float:
    started = time.perf_counter()
    jax.block_until_ready(shape.launch())
    return time.perf_counter() - started
