"""Serve a dummy model over HTTP, and say where the time goes."""

import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.stages import Compiled

from jaxserve.cli.bench.check import ALLOCATOR_VARIABLE
from jaxserve.cli.bench.device import Roofline, dense_shape, ideal_step_seconds, on_gpu
from jaxserve.cli.bench.dummy import write_dummy
from jaxserve.cli.bench.serving import Load, run_clients, served
from jaxserve.cli.bench.shapes import TINY
from jaxserve.config import EngineConfig
from jaxserve.core.engine.generation import GenerationEngine

HEADING = "clients     tok/s  ms/token  device idle  dispatch ms/step  of roofline"


class _Stopwatch:
    """Launches an engine's programs, and adds up their time.

    A trace would turn CUDA graphs off. So the device's time comes from a second run of the same
    load, in which the host waits for each program.
    """

    def __init__(self, *, waits: bool) -> None:
        self._waits = waits
        self.dispatch_seconds = self.device_seconds = 0.0
        self.num_steps = 0

    def __call__(self, name: str, executable: Compiled, arrays: tuple[Any, ...]) -> Any:
        started = time.perf_counter()
        results = executable(*arrays)
        launched = time.perf_counter()
        if self._waits:
            jax.block_until_ready(jax.tree.leaves(results)[-1])
            self.device_seconds += time.perf_counter() - launched
        self.dispatch_seconds += launched - started
        self.num_steps += name == "forward"
        return results


def results(
    roofline: Roofline, backend: str, loads: Sequence[Load]
) -> Iterator[tuple[dict[str, Any], str]]:
    small = {"max_num_seqs": 2, "max_num_batched_tokens": 2, "max_model_len": 128}
    options: dict[str, Any] = {"max_model_len": 8192} if on_gpu() else small
    options |= {"attention_backend": "pallas", "gpu_kernels": backend}
    shape, started = dense_shape(TINY), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        config = EngineConfig(write_dummy(Path(folder), shape), load_format="dummy", **options)
        with served(config) as (engine, url):
            seconds = time.monotonic() - started
            depth, width = shape["num_hidden_layers"], shape["hidden_size"]
            allocator = os.environ.get(ALLOCATOR_VARIABLE, "default")
            yield (
                {"start_seconds": seconds, "layers": depth, "hidden_size": width},
                f"{depth} layers of {width}, {allocator} allocator: ready in {seconds:.0f} s",
            )
            yield {}, HEADING
            for load in loads:
                row = _measure(engine, url, roofline, load)
                text = "{clients:7}{tokens_per_second:10,.0f}{ms_per_token:10.2f}"
                text += "{idle_share:13.0%}{dispatch_ms:18.2f}{roofline_share:13.0%}"
                yield row, text.format(**row)


def _measure(engine: GenerationEngine, url: str, roofline: Roofline, load: Load) -> dict[str, Any]:
    engine.runner.compiler.launch = free = _Stopwatch(waits=False)
    (result,) = run_clients([url], load)
    engine.runner.compiler.launch = waiting = _Stopwatch(waits=True)
    run_clients([url], load)
    clients, num_in, num_out, rounds = load
    seconds = rounds * clients * num_out / result["output_tokens_per_second"]
    decode = ideal_step_seconds(roofline, engine, clients, clients * (num_in + num_out / 2))
    ideal = rounds * (ideal_step_seconds(roofline, engine, clients * num_in, 0) + num_out * decode)
    return {
        "clients": clients,
        "tokens_per_second": result["output_tokens_per_second"],
        "ms_per_token": result["ms_per_token"],
        "idle_share": max(1 - waiting.device_seconds / seconds, 0),
        "dispatch_ms": 1e3 * free.dispatch_seconds / free.num_steps,
        "roofline_share": ideal / seconds,
    }
