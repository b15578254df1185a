"""A data set's job as a callable, for Ray Data's `map_batches`."""

import asyncio
import os
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from jaxserve.errors import RequestError
from jaxserve.offline.arguments import engine_config
from jaxserve.offline.batch_defaults import CHAT, COMPLETIONS, Defaults, seeded
from jaxserve.offline.batch_engine import LocalEngine
from jaxserve.offline.concurrency import for_each
from jaxserve.offline.dataset.journal import Answer
from jaxserve.offline.dataset.requests import Requests, answer_of
from jaxserve.offline.dataset.writing import output_names
from jaxserve.request import SamplingParams


class BatchGenerator:
    """Loads a model, and adds `response`, `finish_reason` and `error` to each Arrow table.

    The arguments are those of `jaxserve batch` for a data set. `sampling` has fields of
    `SamplingParams`, and `options` are the engine's flags, as for `LLM`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        prompt_column: str,
        raw: bool = False,
        sampling: Mapping[str, Any] | None = None,
        system: str | None = None,
        json_schema: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        **options: Any,
    ) -> None:
        if SamplingParams(**sampling or {}).n > 1:
            raise ValueError("sampling: a row has one response, so n must be 1")
        config = engine_config(model, options)
        self._defaults = Defaults(sampling or {}, system, json_schema, reasoning_effort)
        self._column = prompt_column
        self._requests = Requests(prompt_column, self._defaults, raw)
        self._engine, self._loop = LocalEngine(config, True), asyncio.new_event_loop()
        self._loop.run_until_complete(
            self._requests.fit(self._engine, COMPLETIONS if raw else CHAT)
        )

    def __call__(self, batch: pa.Table) -> pa.Table:
        if not isinstance(batch, pa.Table):
            raise TypeError('give map_batches batch_format="pyarrow"')
        if self._column not in batch.column_names:
            raise ValueError(f"prompt_column {self._column!r} is not one of {batch.column_names}")
        rows, answers = batch.to_pylist(), [Answer()] * len(batch)

        async def work(index: int) -> None:
            answers[index] = await self._answer(rows[index])

        self._loop.run_until_complete(
            for_each(range(len(rows)), work, self._engine.facts.num_slots)
        )
        batch = batch.rename_columns([*output_names(batch.column_names).values()])
        for at, name in enumerate(Answer._fields):
            batch = batch.append_column(name, pa.array([x[at] for x in answers], pa.string()))
        return batch

    async def _answer(self, row: dict[str, Any]) -> Answer:
        """A row has no index here, so with a seed its own follows from all of its values."""
        try:
            url, fields = self._requests.of(row[self._column])
        except RequestError as error:
            return Answer(error=str(error))
        fields = seeded(url, self._defaults.fill(url, fields), self._engine.facts.seed, repr(row))
        return answer_of(await self._engine.answer(url, fields))
