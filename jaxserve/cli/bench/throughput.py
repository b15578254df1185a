"""Serve a dummy model over HTTP, with the fused kernels on and off, and say where the time goes."""

import json
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.stages import Compiled

from jaxserve.cli.bench.device import Roofline, ideal_step_seconds, on_gpu
from jaxserve.cli.bench.dummy import write_dummy
from jaxserve.cli.bench.serving import Load, run_clients, served
from jaxserve.cli.bench.shapes import QWEN3_4B, TINY
from jaxserve.config import EngineConfig
from jaxserve.engine.generation import Engine

HEADING = "fused  clients     tok/s  ms/token  device idle  dispatch ms/step  of roofline"
CLIENTS = (1, 8, 64, 256)
MAX_LOGPROB_ERROR = 0.2  # on average. Rounding gives hundredths, and a wrong model about 1.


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


def results(roofline: Roofline, loads: Sequence[Load]) -> Iterator[tuple[dict[str, Any], str]]:
    """A CPU gets a tiny model and interprets the kernels, which only shows that all runs."""
    small: dict[str, Any] = {"max_num_seqs": 8, "max_num_batched_tokens": 8, "max_model_len": 512}
    options = {} if on_gpu() else {"attention_backend": "pallas", "kv_cache_tokens": 4096, **small}
    with tempfile.TemporaryDirectory() as folder:
        model = write_dummy(Path(folder), QWEN3_4B if on_gpu() else TINY)
        logprobs = []
        for is_fused in (True, False):
            started, word = time.monotonic(), "on" if is_fused else "off"
            config = EngineConfig(model, load_format="dummy", fused_kernels=is_fused, **options)
            with served(config) as (engine, url):
                seconds = time.monotonic() - started
                row: dict[str, Any] = {"fused": is_fused, "start_seconds": seconds}
                text = f"{word:7}ready in {seconds:.0f} s"
                logprobs.append(_prompt_logprobs(url))
                if not is_fused:
                    row["off_fused"] = off = float(np.abs(logprobs[1] - logprobs[0]).mean())
                    row["failed"] = not off <= MAX_LOGPROB_ERROR
                    text += f"; logprobs differ by {off:.0e}{'  FAILED' * bool(row['failed'])}"
                yield row, text
                for load in loads:
                    row = _measure(engine, url, roofline, load)
                    text = "{clients:7}{tokens_per_second:10,.0f}{ms_per_token:10.2f}"
                    text += "{idle_share:13.0%}{dispatch_ms:18.2f}{roofline_share:13.0%}"
                    yield {"fused": is_fused} | row, f"{word:7}{text.format(**row)}"


def _prompt_logprobs(url: str) -> np.ndarray:
    body = {"prompt": list(range(200)), "max_tokens": 0, "echo": True, "logprobs": 0}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{url}/v1/completions", json.dumps(body).encode()) as response:
        return np.array(json.load(response)["choices"][0]["logprobs"]["token_logprobs"][1:])


def _measure(engine: Engine, url: str, roofline: Roofline, load: Load) -> dict[str, Any]:
    engine.runner.compiler.launch = free = _Stopwatch(waits=False)
    (seen,) = run_clients([url], load)
    engine.runner.compiler.launch = waiting = _Stopwatch(waits=True)
    run_clients([url], load)
    clients, num_in, num_out, rounds = load
    seconds = rounds * clients * num_out / seen["output_tokens_per_second"]
    decode = ideal_step_seconds(roofline, engine, clients, clients * (num_in + num_out / 2))
    ideal = rounds * (ideal_step_seconds(roofline, engine, clients * num_in, 0) + num_out * decode)
    return {
        "clients": clients,
        "tokens_per_second": seen["output_tokens_per_second"],
        "ms_per_token": seen["ms_per_token"],
        "idle_share": max(1 - waiting.device_seconds / seconds, 0),
        "dispatch_ms": 1e3 * free.dispatch_seconds / free.num_steps,
        "roofline_share": ideal / seconds,
    }
