"""Answer the prompts in one column of a data set."""

import functools
import itertools
import json
import logging
from collections.abc import Callable, Iterator
from typing import Any

import grain

from jaxserve.checkpoint.checkpoint import configured_checkpoint
from jaxserve.errors import RequestError, StartError
from jaxserve.offline.batch import Job, Settings, Summary, run_job
from jaxserve.offline.batch_mark import Mark
from jaxserve.offline.dataset.journal import Answer, Journal, check_unwritten, open_journal
from jaxserve.offline.dataset.reading import BLOCK_ROWS, DataSet, open_data_set
from jaxserve.offline.dataset.requests import Requests, answer_of
from jaxserve.offline.dataset.writing import output_format, output_names, write_output

logger = logging.getLogger(__name__)

Row = tuple[int, Any]  # its index in the data set, and its prompt


def run_data_set(settings: Settings, column: str | None, *, is_raw: bool) -> Summary:
    """Answer the shard's rows that the journal lacks, and write the output."""
    shard, target = settings.shard, settings.target
    with open_data_set(settings.sources) as data:
        data.check_column(column)
        assert column is not None
        output_format(target)
        prompts = _Prompts(settings, data, column, is_raw)
        first_url = prompts.first_url()
        if (checkpoint := configured_checkpoint(settings.config)).retrieval or checkpoint.decision:
            raise StartError(f"{settings.config.model} writes no text, so it takes no data set")
        for name, renamed in output_names(data.columns).items():
            if name != renamed:
                logger.info("The input's column %r is %r in the output", name, renamed)
        input_id = json.dumps([digest := data.digest(), column, shard.start, shard.step])
        mark = Mark.of(settings.config, settings.defaults.facts | {"raw": is_raw}).text
        num_rows = len(range(data.num_rows)[shard])
        with open_journal(target) as journal:
            journal.begin(target, input_id, mark, allows_other_model=settings.allows_other_model)
            summary = Summary(num_rows, num_rows if journal.is_done else len(journal))
            if summary.num_resumed < num_rows:
                work = functools.partial(prompts.answer_all, journal, first_url)
                run_job(settings, summary, work, cuts_to_window=True)
            if not journal.is_done:
                if digest != data.digest():
                    raise StartError("the input has changed while the job ran")
                check_unwritten(target)
                write_output(target, data, shard, journal.answers())
                journal.finish()
            summary.num_failed, summary.first_error = journal.failures()
    return summary


class _Prompts:
    """Sends a column's values to a job, and writes their answers in the journal."""

    def __init__(self, settings: Settings, data: DataSet, column: str, is_raw: bool) -> None:
        self._settings, self._data, self._column = settings, data, column
        self._requests = Requests(column, settings.defaults, is_raw)

    def first_url(self) -> str:
        """The route of the first usable prompt. A column that has none stops the job."""
        first_error = None
        for prompt in self._data.prompts(slice(0, None, 1), self._column):
            try:
                return self._requests.of(prompt)[0]
            except RequestError as error:
                first_error = first_error or error
        raise StartError(f"no row has a usable prompt; in the first, {first_error}")

    async def answer_all(self, journal: Journal, first_url: str, job: Job) -> None:
        await self._requests.fit(job.engine, first_url)
        shard = self._settings.shard

        def rows() -> Iterator[Row]:
            indices = itertools.count(shard.start, shard.step)
            return zip(indices, self._data.prompts(shard, self._column), strict=False)

        async def work(row: Row) -> None:
            journal.add(row[0], await self._answer(job, *row))

        # Files are read and parsed on another thread, so that the engine's results never wait.
        read = grain.experimental.ThreadPrefetchIterDataset(
            _Stream(rows), prefetch_buffer_size=BLOCK_ROWS
        )
        unanswered = iter(read.filter(lambda row: row[0] not in journal))
        try:
            await job.run(unanswered, work)
        finally:
            unanswered.close()

    async def _answer(self, job: Job, index: int, prompt: Any) -> Answer:
        try:
            request = self._requests.of(prompt)
        except RequestError as error:
            return Answer(error=str(error))
        return answer_of(await job.answer(*request, f"row {index}"))


class _Stream(grain.IterDataset):
    """Rows that can only be read in order. The journal, and not grain, knows where to resume."""

    def __init__(self, rows: Callable[[], Iterator[Row]]) -> None:
        super().__init__()
        self._rows = rows

    def __iter__(self) -> "_StreamIterator":
        return _StreamIterator(self._rows())


class _StreamIterator(grain.DatasetIterator):
    def __init__(self, rows: Iterator[Row]) -> None:
        super().__init__()
        self._rows = rows

    def __next__(self) -> Row:
        return next(self._rows)

    def get_state(self) -> dict[str, Any]:
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        raise TypeError("a stream of rows cannot seek")
