"""Run a file of requests through the server's own request code."""

import asyncio
import contextlib
import os
import time
from array import array
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import grain

from jaxserve.config import EngineConfig
from jaxserve.core.runtime.profiling import Profiler
from jaxserve.errors import StartError
from jaxserve.frontend.protocols.reply import Json
from jaxserve.offline.batch_defaults import Defaults, seeded
from jaxserve.offline.batch_engine import Answered, BatchEngine, LocalEngine
from jaxserve.offline.batch_input import Line, open_input
from jaxserve.offline.batch_mark import Mark
from jaxserve.offline.batch_output import open_output
from jaxserve.offline.concurrency import for_each
from jaxserve.offline.progress import progress
from jaxserve.offline.ray_engines import RayEngines, connected

T = TypeVar("T")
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


@dataclass(frozen=True)
class Settings:
    """What a job's flags say, whatever its input is."""

    config: EngineConfig
    sources: Sequence[Path]
    target: Path
    shard: slice
    defaults: Defaults
    profiler: Profiler | None
    allows_other_model: bool
    ray_address: str | None = None
    num_replicas: int = 1

    def checked(self) -> "Settings":
        """The settings, with a chat template that is a pipe read: the mark needs its text too."""
        target, template = self.target, self.config.chat_template
        if target.exists() and any(
            path.exists() and path.samefile(target) for path in self.sources
        ):
            raise StartError(f"the output {target} is the input")
        if template and os.path.exists(template) and Path(template).is_fifo():
            text = Path(template).read_text("utf-8-sig")
            return replace(self, config=replace(self.config, chat_template=text))
        return self


class Job:
    """Answers rows on a loaded model, and counts them in the summary."""

    def __init__(self, engine: BatchEngine, settings: Settings, summary: Summary) -> None:
        self.engine, self._settings, self._summary = engine, settings, summary

    async def run(self, rows: Iterable[T], work: Callable[[T], Awaitable[None]]) -> None:
        summary, started = self._summary, time.monotonic()

        async def counted(row: T) -> None:
            await work(row)
            count_row()

        with progress(summary.num_rows, summary.num_resumed) as count_row:
            async with _profiled(self._settings.profiler):
                await for_each(rows, counted, self.engine.facts.num_slots)
        summary.seconds = time.monotonic() - started

    async def answer(self, url: str, fields: Json, row_id: str) -> Answered:
        fields = seeded(
            url, self._settings.defaults.fill(url, fields), self.engine.facts.seed, row_id
        )
        answered = await self.engine.answer(url, fields)
        if usage := answered.body.get("usage"):
            self._summary.input_tokens += usage.get("prompt_tokens") or usage["input_tokens"]
            self._summary.output_tokens += usage.get("completion_tokens", 0)
        return answered


def run_job(
    settings: Settings,
    summary: Summary,
    work: Callable[[Job], Awaitable[None]],
    *,
    cuts_to_window: bool,
) -> None:
    """Load the model, here or on Ray, and do a job's work with it."""

    async def run(engine: LocalEngine | RayEngines) -> None:
        if isinstance(engine, RayEngines):
            await engine.start()
        await work(Job(engine, settings, summary))

    if settings.ray_address:
        with connected(settings.ray_address):
            asyncio.run(run(RayEngines(settings.config, settings.num_replicas, cuts_to_window)))
    else:
        with contextlib.closing(LocalEngine(settings.config, cuts_to_window)) as engine:
            asyncio.run(run(engine))


def run_batch(settings: Settings) -> Summary:
    """Answer the shard's lines of requests, except those that the output already has."""
    config = settings.config
    with contextlib.ExitStack() as files:
        lines = files.enter_context(open_input(*settings.sources))
        lines.check_model([*config.model_names, *dict(config.lora_modules)])
        row_indices, mark = lines.row_indices(), Mark.of(config, settings.defaults.facts)
        output = files.enter_context(
            open_output(
                settings.target, row_indices, mark, allows_other_model=settings.allows_other_model
            )
        )
        shard_indices = range(len(lines))[settings.shard]
        remaining = array("q", (index for index in shard_indices if index not in output.failed))
        summary = Summary(len(shard_indices), len(shard_indices) - len(remaining))
        if remaining:
            dataset = grain.MapDataset.source(remaining).map(lines.__getitem__)
            unread_lines = dataset.to_iter_dataset(
                grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
            )

            async def answer_all(job: Job) -> None:
                async def work(line: Line) -> None:
                    output.append(await _row(job, line))

                await job.run(unread_lines, work)

            run_job(settings, summary, answer_all, cuts_to_window=False)
        summary.num_failed = sum(output.failed[index] for index in shard_indices)
        summary.first_error = output.first_error
    return summary


async def _row(job: Job, line: Line) -> Json:
    try:
        url, fields = line.request()
    except Exception as raised:
        status, body, message = Answered.failure(None, raised)
    else:
        status, body, message = await job.answer(url, fields, line.row_id)
    code = "invalid_request" if status < 500 else "server_error"
    error = {"code": code, "message": f"{line.place}: {message}", "line": line.number}
    response = {"status_code": status, "request_id": body.get("id", line.row_id), "body": body}
    row = {"id": line.row_id, "custom_id": line.custom_id, "response": response}
    return row | {"error": None if message is None else error}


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
