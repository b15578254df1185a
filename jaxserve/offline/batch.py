"""Run a file of requests through the server's own request code."""

import asyncio
import contextlib
import os
import time
from array import array
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import grain
from tqdm import tqdm

from jaxserve.config import EngineConfig
from jaxserve.core.engine_core import Core
from jaxserve.core.runtime.profiling import Profiler
from jaxserve.errors import StartError
from jaxserve.frontend.client import connect
from jaxserve.frontend.protocols.reply import Json, as_failure
from jaxserve.frontend.protocols.service import ROUTES, Service, dialect_of
from jaxserve.frontend.tasks.request_builder import noise_key
from jaxserve.offline.batch_input import BatchInput, Line, open_input
from jaxserve.offline.batch_mark import Mark
from jaxserve.offline.batch_output import BatchOutput, open_output
from jaxserve.offline.concurrency import for_each

PROFILE_SECONDS = 10  # a trace is held in memory until it ends


@dataclass
class Summary:
    """The totals that `jaxserve batch` prints when it ends."""

    num_rows: int
    num_resumed: int
    num_failed: int = 0
    first_error: str = ""
    input_tokens: int = 0
    output_tokens: int = 0
    seconds: float = 0


def run_batch(
    config: EngineConfig,
    sources: Sequence[Path],
    target: Path,
    shard: slice,
    profiler: Profiler | None,
    *,
    allows_other_model: bool = False,
) -> Summary:
    """Answer the lines in `shard` of the `sources`, except those that `target` already has."""
    if target.exists() and any(each.exists() and each.samefile(target) for each in sources):
        raise StartError(f"the output {target} is the input")
    config = _with_template_read(config)
    with contextlib.ExitStack() as files:
        lines = files.enter_context(open_input(*sources))
        lines.check_model([*config.model_names, *dict(config.lora_modules)])
        row_indices, mark = lines.row_indices(), Mark.of(config)
        output = files.enter_context(
            open_output(target, row_indices, mark, allows_other_model=allows_other_model)
        )
        shard_indices = range(len(lines))[shard]
        remaining = array("q", (index for index in shard_indices if index not in output.failed))
        summary = Summary(len(shard_indices), len(shard_indices) - len(remaining))
        if remaining:
            with contextlib.closing(Core(config)) as core:
                asyncio.run(
                    _Job(Service(connect(core, core.card)), output, summary).run(
                        lines, remaining, profiler
                    )
                )
        summary.num_failed = sum(output.failed[index] for index in shard_indices)
        summary.first_error = output.first_error
    return summary


def _with_template_read(config: EngineConfig) -> EngineConfig:
    """Read a chat template that is a pipe, since both the mark and the engine need its text."""
    template = config.chat_template
    if template and os.path.exists(template) and Path(template).is_fifo():
        return replace(config, chat_template=Path(template).read_text("utf-8-sig"))
    return config


class _Job:
    """Answers a batch's lines, and appends a row to the output as each one finishes."""

    def __init__(self, service: Service, output: BatchOutput, summary: Summary) -> None:
        self._service, self._output, self._summary = service, output, summary

    async def run(
        self, lines: BatchInput, remaining: "array[int]", profiler: Profiler | None
    ) -> None:
        summary, started = self._summary, time.monotonic()
        dataset = grain.MapDataset.source(remaining).map(lines.__getitem__)
        unread_lines = dataset.to_iter_dataset(
            grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
        )

        async def work(line: Line) -> None:
            self._output.append(await self._row(line))
            progress.update()

        with tqdm(total=summary.num_rows, initial=summary.num_resumed, unit="row") as progress:
            async with _profiled(profiler):
                await for_each(unread_lines, work, self._service.client.limits)
        summary.seconds = time.monotonic() - started

    async def _row(self, line: Line) -> Json:
        url, status, error = None, 200, None
        try:
            url, fields = line.request()
            body = await self._answer(url, fields, line)
        except Exception as raised:
            if (stopped := self._service.client.stopped).done():  # not this line's fault
                raise StartError(f"{stopped.result()}; the same command resumes") from raised
            failure = as_failure(raised)
            status, body = failure.status, dialect_of(url).error_body(failure)
            code = "invalid_request" if status < 500 else "server_error"
            error = {"code": code, "message": f"{line.place}: {failure}", "line": line.number}
        response = {"status_code": status, "request_id": body.get("id", line.row_id), "body": body}
        return {
            "id": line.row_id,
            "custom_id": line.custom_id,
            "response": response,
            "error": error,
        }

    async def _answer(self, url: str, fields: Json, line: Line) -> Json:
        service, seed = self._service, self._service.client.config.seed
        if url.endswith("completions") and seed is not None and fields.get("seed") is None:
            fields = fields | {"seed": noise_key(f"{seed}/{line.row_id}")[0]}  # as in any shard
        body = await (await ROUTES[url].prepare(service, fields)).whole()
        usage = body["usage"]
        self._summary.input_tokens += usage.get("prompt_tokens") or usage["input_tokens"]
        self._summary.output_tokens += usage.get("completion_tokens", 0)
        return body


@contextlib.asynccontextmanager
async def _profiled(profiler: Profiler | None) -> AsyncIterator[None]:
    """Trace the first `PROFILE_SECONDS` of the block, if there is a profiler."""
    if not profiler:
        yield
        return
    profiler.start()
    timer = asyncio.get_running_loop().call_later(PROFILE_SECONDS, profiler.stop)
    try:
        yield
    finally:
        timer.cancel()
        if profiler.is_on:
            profiler.stop()
