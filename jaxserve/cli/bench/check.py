"""Serve a dummy model over HTTP, with the fused kernels on and off, and say where the time goes."""

import asyncio
import json
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.stages import Compiled

from jaxserve.api.server import Server
from jaxserve.cli.bench.device import Roofline, ideal_step_seconds, on_gpu
from jaxserve.cli.bench.dummy import write_dummy
from jaxserve.cli.bench.shapes import QWEN3_4B, TINY
from jaxserve.config import EngineConfig
from jaxserve.engine import Engine, open_engine
from jaxserve.errors import StartError

HEADING = "fused  clients     tok/s  ms/token  device idle  dispatch ms/step  of roofline"
CLIENTS = (1, 8, 64, 256)


class Load(NamedTuple):
    clients: int
    num_in: int
    num_out: int
    rounds: int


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
        for is_fused in (True, False):
            started, word = time.monotonic(), "on" if is_fused else "off"
            config = EngineConfig(model, load_format="dummy", fused_kernels=is_fused, **options)
            engine = open_engine(config)
            assert isinstance(engine, Engine)
            seconds = time.monotonic() - started
            yield {"fused": is_fused, "start_seconds": seconds}, f"{word:7}ready in {seconds:.0f} s"
            try:
                for load in loads:
                    row = asyncio.run(_measure(engine, roofline, load))
                    text = "{clients:7}{tokens_per_second:10,.0f}{ms_per_token:10.2f}"
                    text += "{idle_share:13.0%}{dispatch_ms:18.2f}{roofline_share:13.0%}"
                    yield {"fused": is_fused} | row, f"{word:7}{text.format(**row)}"
            finally:
                engine.release()


async def _measure(engine: Engine, roofline: Roofline, load: Load) -> dict[str, float]:
    server, free, waiting = Server(None), _Stopwatch(waits=False), _Stopwatch(waits=True)
    url = await server.listen("127.0.0.1", 0)
    server.attach(engine)
    try:
        engine.runner.compiler.launch = free
        seen = await _run_clients(url, load)
        engine.runner.compiler.launch = waiting
        await _run_clients(url, load)
    finally:
        await server.close()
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


async def _run_clients(url: str, load: Load) -> dict[str, Any]:
    """In a process of their own, where they do not share the server's GIL."""
    flags = "--concurrency", "--input-len", "--output-len", "--requests-per-client"
    words = [str(word) for pair in zip(flags, load, strict=True) for word in pair]
    command = "-m", "jaxserve", "bench", "--json", "--repeats", "1", "--url", url, *words
    process = await asyncio.create_subprocess_exec(
        sys.executable, *command, stdout=asyncio.subprocess.PIPE
    )
    output, _ = await process.communicate()
    if process.returncode:
        raise StartError("the benchmark's clients failed")
    return json.loads(output)
