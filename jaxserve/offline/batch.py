"""Run a file of requests through the server's own request code."""

import asyncio
import contextlib
import os
import time
from array import array
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import grain

from jaxserve.config import EngineConfig
from jaxserve.core.engine_core import Core
from jaxserve.core.runtime.profiling import Profiler
from jaxserve.errors import EngineError, RequestError, StartError
from jaxserve.frontend.client import connect
from jaxserve.frontend.protocols.reply import Json, as_failure
from jaxserve.frontend.protocols.service import ROUTES, Service, dialect_of
from jaxserve.frontend.tasks.request_builder import noise_key
from jaxserve.offline.batch_defaults import Defaults
from jaxserve.offline.batch_input import Line, open_input
from jaxserve.offline.batch_mark import Mark
from jaxserve.offline.batch_output import open_output
from jaxserve.offline.concurrency import for_each
from jaxserve.offline.progress import progress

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

    def __init__(self, service: Service, settings: Settings, summary: Summary) -> None:
        self.service, self._settings, self._summary = service, settings, summary

    async def run(self, rows: Iterable[T], work: Callable[[T], Awaitable[None]]) -> None:
        summary, started = self._summary, time.monotonic()

        async def counted(row: T) -> None:
            await work(row)
            count_row()

        with progress(summary.num_rows, summary.num_resumed) as count_row:
            async with _profiled(self._settings.profiler):
                await for_each(rows, counted, self.service.client.limits)
        summary.seconds = time.monotonic() - started

    async def answer(self, url: str, fields: Json, row_id: str) -> Json:
        """The body of the reply. With --seed, a row's own follows from `row_id`, in any shard."""
        fields, seed = self._settings.defaults.fill(url, fields), self.service.client.config.seed
        if url.endswith("completions") and seed is not None and fields.get("seed") is None:
            fields = fields | {"seed": noise_key(f"{seed}/{row_id}")[0]}
        body = await (await ROUTES[url].prepare(self.service, fields)).whole()
        usage = body["usage"]
        self._summary.input_tokens += usage.get("prompt_tokens") or usage["input_tokens"]
        self._summary.output_tokens += usage.get("completion_tokens", 0)
        return body

    def row_failure(self, error: Exception) -> RequestError | EngineError:
        """The error that a row gets. If the engine has stopped, the job ends instead."""
        if (stopped := self.service.client.stopped).done():
            raise StartError(f"{stopped.result()}; the same command resumes") from error
        return as_failure(error)


@contextlib.contextmanager
def start_job(settings: Settings, summary: Summary, *, cuts_to_window: bool) -> Iterator[Job]:
    with contextlib.closing(Core(settings.config)) as core:
        service = Service(connect(core, core.card), cuts_to_window=cuts_to_window)
        yield Job(service, settings, summary)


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

            async def work(line: Line) -> None:
                output.append(await _row(job, line))

            with start_job(settings, summary, cuts_to_window=False) as job:
                asyncio.run(job.run(unread_lines, work))
        summary.num_failed = sum(output.failed[index] for index in shard_indices)
        summary.first_error = output.first_error
    return summary


async def _row(job: Job, line: Line) -> Json:
    url, status, error = None, 200, None
    try:
        url, fields = line.request()
        body = await job.answer(url, fields, line.row_id)
    except Exception as raised:
        failure = job.row_failure(raised)
        status, body = failure.status, dialect_of(url).error_body(failure)
        code = "invalid_request" if status < 500 else "server_error"
        error = {"code": code, "message": f"{line.place}: {failure}", "line": line.number}
    response = {"status_code": status, "request_id": body.get("id", line.row_id), "body": body}
    return {"id": line.row_id, "custom_id": line.custom_id, "response": response, "error": error}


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
