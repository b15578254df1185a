"""One run of `jaxserve bench --mode check`, as a process that prints a JSON line for each result.

A CPU gets tiny models and interprets the kernels, which shows only that the check itself works.
"""

import json
import os
import platform
import sys
from collections.abc import Iterator
from importlib import metadata

import jax

from jaxserve.cli.bench import agreement, invariance, kernels, steps, throughput
from jaxserve.cli.bench.check import Result, Run
from jaxserve.cli.bench.device import Roofline, dense_shape, on_gpu
from jaxserve.cli.bench.serving import Load
from jaxserve.cli.bench.shapes import TINY
from jaxserve.config import VERSION, EngineConfig
from jaxserve.core.loading.capacity import GIB, free_bytes
from jaxserve.core.loading.devices import choose_devices
from jaxserve.core.runtime.compiling.warmup import enable_compile_cache
from jaxserve.errors import StartError

CLIENTS = {"speed": (1, 8, 64, 256), "allocators": (1, 64)}
# One stream reached 29% of an H100's roofline before any of the present fast paths.
MIN_ROOFLINE_SHARE = 0.15
MIN_PREFILL_SHARE = 0.05  # of a few hybrid layers, whose recurrence gains nothing from tensor cores


def results(run: Run) -> Iterator[Result]:
    if run.part == "machine":
        yield _machine(run)
        return
    roofline, sizes, backend = Roofline(*run.roofline), run.sizes, run.backends[0]
    length, num_in, num_out = (2048, 128, 256) if on_gpu() else (16, 2, 4)
    num_in, num_out = sizes["input_len"] or num_in, sizes["output_len"] or num_out
    if run.part == "kernels":
        length = sizes["kernel_tokens"] or length
        yield {}, kernels.HEADING
        yield from kernels.results(roofline, length, run.backends, is_check=True)
        return
    if run.part in CLIENTS:
        clients = sizes["concurrency"] or (CLIENTS[run.part] if on_gpu() else (1, 2))
        loads = [Load(count, num_in, num_out, sizes["requests_per_client"]) for count in clients]
        rows = throughput.results(roofline, backend, loads)
    elif run.part in ("fp8", "int4"):
        flags = {"quantization": run.part, "gpu_kernels": backend, "attention_backend": "pallas"}
        shape = dense_shape(TINY)
        yield {}, f"{'':8}{steps.HEADING}"
        rows = steps.results(roofline, shape, [1], num_in, min(num_out, 64), **flags)
    elif run.part == "invariant":
        rows = invariance.results(backend, roofline)
    else:
        rows = agreement.results(run.part, backend, roofline)
    for row, text in rows:
        is_timed_alone = "roofline_share" in row and row.get("clients", 1) == 1
        least = MIN_PREFILL_SHARE if run.part == "hybrid" else MIN_ROOFLINE_SHARE
        if on_gpu() and is_timed_alone and row["roofline_share"] < least:
            row["failed"] = True
            text += f"  under {least:.0%} of the roofline"
        yield ({"backend": backend} | row, f"{backend:8}{text}") if row else ({}, f"{'':8}{text}")


def _machine(run: Run) -> Result:
    """Describe the machine for a bug report, with no name or path."""
    device = jax.devices()[0]
    installed = {each.name.replace("_", "-"): each.version for each in metadata.distributions()}
    packages = ("jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin")
    versions = {"jaxserve": VERSION, "python": platform.python_version()}
    versions |= {name: installed[name] for name in packages if name in installed}
    memory, roofline = free_bytes(device) / GIB, Roofline.measure()
    row = {
        "platform": device.platform,
        "device": device.device_kind,
        "compute_capability": getattr(device, "compute_capability", None),
        "runtime": device.client.platform_version,
        "memory_gib": round(memory, 1),
        "versions": versions,
        "backends": run.backends,
        "failed": False,
    }
    version_text = ", ".join(f"{name} {version}" for name, version in versions.items())
    kind = " and ".join(run.backends) + ", interpreted" * (not on_gpu())
    return (
        row | roofline._asdict(),
        f"{roofline}, in {memory:.0f} GiB\n{version_text}; kernels: {kind}",
    )


def main() -> int:
    # Only results go to the parent. Whatever XLA or a library prints goes to standard error.
    parent = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    choose_devices(EngineConfig())  # so that JAX takes an engine's share of the card
    enable_compile_cache()
    run = Run(*json.loads(sys.argv[1]))
    try:
        for result in results(run):
            print(json.dumps(result), file=parent, flush=True)
    except (StartError, jax.errors.JaxRuntimeError) as error:
        cause = f"{' '.join(str(error).split()):.500}"
        row = {"backend": "+".join(run.backends), "error": cause, "failed": True}
        print(json.dumps([row, f"{row['backend']}: {cause}"]), file=parent, flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
