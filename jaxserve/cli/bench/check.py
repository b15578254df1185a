"""Check a card, part by part, and report each result as it comes.

Every run has a process of its own, since XLA reads its allocator's name once, and a kernel that
faults leaves the process unable to use the card. This process never touches the device.
"""

import argparse
import json
import os
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxserve.processes import start_module

PARTS = {
    "kernels": "each kernel against its reference, and its speed",
    "decode": "greedy and sampled replies against --attention-backend xla",
    "pool": "the same, in an fp8 pool of over 2 GiB",
    "hybrid": "the same for Gated DeltaNet, and the speed of its prefill",
    "drafter": "the same with a DSpark drafter and hedges",
    "invariant": "--batch-invariant gives the same bits in any batch, and what it costs",
    "speed": "tokens a second over HTTP",
    "allocators": "the same under XLA's default and vmm allocators",
    "fp8": "one stream with fp8 weights",
    "int4": "one stream with int4 weights",
}
RUN_SECONDS = 180
ALLOCATOR_VARIABLE = "XLA_PYTHON_CLIENT_ALLOCATOR"
Result = tuple[dict[str, Any], str]  # a JSON line, which a heading leaves empty, and the text


class Run(NamedTuple):
    """What one process is asked to do."""

    part: str
    backends: Sequence[str]
    sizes: dict[str, Any]  # the flags that size a load; None leaves one to the device
    roofline: Sequence[float] = ()


def part_names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    for name in (name for name in names if name not in PARTS):
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(PARTS)}")
    return list(dict.fromkeys(names))


def results(
    parts: Sequence[str], backends: Sequence[str], sizes: dict[str, Any]
) -> Iterator[Result]:
    machine: dict[str, Any] = {}
    for machine, text in _in_a_process(Run("machine", backends, sizes)):
        yield {"part": "machine"} | machine, text
    if machine["failed"]:
        return
    roofline, failed = [machine["bytes_a_second"], machine["flops_a_second"]], []
    for part in parts:
        started, num_failed = time.monotonic(), 0
        yield {}, f"\n{part}: {PARTS[part]}"
        runs = _runs(part, backends, on_gpu=machine["platform"] == "gpu")
        while runs:
            chosen, allocator = runs.pop(0)
            for row, text in _in_a_process(Run(part, chosen, sizes, roofline), allocator):
                num_failed += row.get("failed", False)
                yield row and {"part": part} | row, text + "  FAILED" * row.get("failed", False)
                if row.get("backend") == "+".join(chosen) and chosen[1:] and not runs:
                    runs = [([each], None) for each in chosen]  # a fault stopped all; retry each
        failed += [part] * bool(num_failed)
        seconds = time.monotonic() - started
        yield (
            {"part": part, "seconds": round(seconds, 1), "failed": bool(num_failed)},
            f"{part} {'failed' if num_failed else 'passed'} in {seconds:.0f} s",
        )
    yield {}, f"\nFailed: {', '.join(failed)}" if failed else "\nAll passed."


def _runs(part: str, backends: Sequence[str], *, on_gpu: bool) -> list[tuple[Sequence[str], Any]]:
    """The backends and the allocator of each process of a part. None is the environment's."""
    if part == "kernels":
        return [(backends, None)]
    if part == "allocators":  # a CPU has only one
        return [(backends[:1], name) for name in ("default", "vmm")[: 1 + on_gpu]]
    return [([backend], None) for backend in backends]


def _in_a_process(run: Run, allocator: str | None = None) -> Iterator[Result]:
    """Yield a run's results from a new process. A failure or a timeout becomes a last result."""
    allocator = allocator or os.environ.get(ALLOCATOR_VARIABLE, "default")
    options: dict[str, Any] = {"stdout": subprocess.PIPE, "text": True}
    with start_module(
        "jaxserve.cli.bench.check_parts",
        json.dumps(run),
        variables={ALLOCATOR_VARIABLE: allocator},
        **options,
    ) as process:
        assert process.stdout
        ends_at = time.monotonic() + RUN_SECONDS
        deadline = threading.Timer(RUN_SECONDS, process.kill)
        deadline.start()
        try:
            for line in process.stdout:
                row, text = json.loads(line)
                yield row and row | {"allocator": allocator}, text
            status, is_late = process.wait(), time.monotonic() >= ends_at
        finally:
            deadline.cancel()
            process.kill()
    if status:
        error = f"its process ended with status {status}; the cause is on standard error"
        if is_late:
            error = f"it did not end within {RUN_SECONDS} s; a second run reuses what it compiled"
        row = {"backend": "+".join(run.backends), "allocator": allocator}
        yield row | {"error": error, "failed": True}, f"{row['backend']}: {error}"
