"""Compile every program before the first request, and count compilations."""

import logging
import os
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import jax
from tqdm import tqdm

from jaxserve.runtime.runner import Runner
from jaxserve.runtime.state import blank_request
from jaxserve.scheduling.scheduler import Plan, Row
from jaxserve.scheduling.sequence import Sequence

logger = logging.getLogger(__name__)

_BUILT = "/jax/core/compile/backend_compile_duration"
_READ_FROM_DISK = "/jax/compilation_cache/cache_retrieval_time_sec"
_events: Counter[str] = Counter()
jax.monitoring.register_event_duration_secs_listener(
    lambda event, duration_secs, **_: _events.update([event])
)


def num_compilations() -> int:
    """Programs that this process has compiled or read from the disk cache."""
    return _events[_BUILT]


def enable_compile_cache() -> None:
    """Keep compiled programs on disk, where JAX_COMPILATION_CACHE_DIR says or in ~/.cache."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "jaxserve"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def warm_up(runner: Runner) -> None:
    """Launch a step of every shape, through the code that launches real ones."""
    started, before = time.monotonic(), _events.copy()
    for plan in tqdm(list(_plans(runner)), desc="Compiling", unit="shape", leave=False):
        list(runner.launch(plan).results())
    new = _events - before
    logger.info(
        "Warmed up in %.0f s: %d programs compiled, %d read from %s",
        time.monotonic() - started,
        new[_BUILT] - new[_READ_FROM_DISK],
        new[_READ_FROM_DISK],
        jax.config.values["jax_compilation_cache_dir"],
    )


def _plans(runner: Runner) -> Iterator[Plan]:
    """Rows that own no pages. They scribble on page 0, which no request has seen yet."""
    vocab_size = runner.model.arch.vocab_size
    for num_tokens in runner.token_buckets:
        # Row buckets are token buckets too, but for the last, which the next one up covers.
        num_rows = min(num_tokens, runner.limits.max_num_seqs)
        plan = Plan(num_tokens=num_tokens)
        for slot in range(num_rows):
            sequence = Sequence(blank_request(2, vocab_size))
            sequence.slot = slot
            plan.rows.append(Row(sequence, 0, 1, False, True, range(1 if slot == 0 else 0)))
        plan.admitted = plan.rows
        yield plan
