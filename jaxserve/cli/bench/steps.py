"""Time whole decode steps of the real engine, on dummy weights."""

import asyncio
import contextlib
import json
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxserve.cli.bench.device import Roofline, ideal_step_seconds
from jaxserve.config import EngineConfig
from jaxserve.core.engine.generation import GenerationEngine
from jaxserve.core.engine_core import Core
from jaxserve.errors import StartError
from jaxserve.frontend.client import GenerationClient
from jaxserve.frontend.tasks.request_builder import RequestBuilder
from jaxserve.request import SamplingParams

HEADING = "weights  rows   ms/step     tok/s  of roofline  engine thread ms/step"


def results(
    roofline: Roofline,
    model: str | dict[str, Any],
    row_counts: Sequence[int],
    num_in: int,
    num_out: int,
    **flags: Any,
) -> Iterator[tuple[dict[str, Any], str]]:
    """Time a decode step at each count of rows.

    `model` is a name, or the contents of a config.json. `flags` are the engine's.
    """
    most, quantization = max(row_counts), flags.get("quantization")
    # Every prompt must be in before the first reply ends, and each step takes in a part of one.
    step_tokens = max(4 * most, num_in)
    num_tokens = num_out + 2 * most + 2
    with tempfile.TemporaryDirectory() as folder:
        if not isinstance(model, str):
            shape, model = model | {"max_position_embeddings": 2**17}, folder
            Path(folder, "config.json").write_text(json.dumps(shape))
        config = EngineConfig(
            model,
            load_format="dummy",
            max_model_len=num_in + num_tokens,
            max_num_seqs=most,
            max_num_batched_tokens=step_tokens,
            kv_cache_tokens=most * (num_in + num_tokens + 32),
            **flags,
        )
        core = Core(config)
    with contextlib.closing(core):
        if not isinstance(engine := core.engine, GenerationEngine):
            raise StartError("--mode step needs a model that generates")
        for num_rows in row_counts:
            seconds, host = asyncio.run(_decode(core, num_rows, num_in, num_out, num_tokens))
            context = num_rows * (num_in + num_out / 2)
            share = ideal_step_seconds(roofline, engine, num_rows, context) / seconds
            row = {"rows": num_rows, "ms_per_step": 1e3 * seconds, "roofline_share": share}
            text = f"{quantization or 'floats':9}{num_rows:4}{1e3 * seconds:10.2f}"
            text += f"{num_rows / seconds:10,.0f}{share:13.0%}"
            yield (
                row | {"quantization": quantization, "engine_thread_ms": 1e3 * host},
                f"{text}{1e3 * host:23.2f}",
            )


async def _decode(
    core: Core, num_rows: int, num_in: int, num_out: int, max_tokens: int
) -> tuple[float, float]:
    """A step's seconds once every row decodes: on the clock, and of the engine thread's CPU."""
    client, engine = GenerationClient(core, core.card, core.card.text), core.engine
    prompts = np.random.default_rng().integers(
        core.card.checkpoint.arch.vocab_size, size=(num_rows, num_in)
    )
    params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=max_tokens)
    requests, times, busy = RequestBuilder(client).prepare(prompts.tolist(), params), [], []
    async with contextlib.aclosing(client.batches(requests)) as batches:
        async for batch in batches:
            for _ in (update for update in batch if update.request is requests[-1]):
                times.append(time.perf_counter())
                if len(times) in (1, num_out + 1):
                    busy.append(engine.between_steps(time.thread_time))
            if len(times) > num_out:
                break
    return statistics.median(np.diff(times)), (busy[1].result() - busy[0].result()) / num_out
