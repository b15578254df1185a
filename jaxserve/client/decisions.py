"""The client of a decision model."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from jaxserve.client.base import Client
from jaxserve.errors import EngineError
from jaxserve.messages import CoreLink, News, Report
from jaxserve.request import DecisionPrompt
from jaxserve.text.decision_prompt import read_decision_tokenizer
from jaxserve.text.tokenizer import Tokenizer


class _Entry(NamedTuple):
    future: Future[list[np.ndarray]]
    arrived: float


class DecisionClient(Client[_Entry]):
    def __init__(self, core: CoreLink) -> None:
        card = core.card
        assert card.decision
        self.decision = card.decision
        self.tokenizer: Tokenizer = card.text or read_decision_tokenizer(card.folder, card.decision)
        super().__init__(core)

    def submit(self, prompts: Sequence[DecisionPrompt]) -> Future[list[np.ndarray]]:
        """-> each prompt's logits, f32[codes]. Cancelling the future drops those that wait."""
        future: Future[list[np.ndarray]] = Future()
        request_ids = self._submit([_Entry(future, time.monotonic())], [prompts])
        future.add_done_callback(
            lambda _: self.core.abort(request_ids) if future.cancelled() else None
        )
        return future

    def _read(self, report: Report) -> None:
        self.metrics.prompt_tokens.inc(sum(report.step_tokens))
        for request_id, news, logits in report.news:
            if entry := self._entries.pop(request_id, None):
                is_wanted = entry.future.set_running_or_notify_cancel() and news is News.DECIDED
                self.metrics.endings["stop" if is_wanted else "abort"].inc()
                if is_wanted:
                    self.metrics.latency.observe(report.time - entry.arrived)
                    entry.future.set_result(logits)

    def _fail(self, entry: _Entry, error: EngineError) -> None:
        if entry.future.set_running_or_notify_cancel():
            entry.future.set_exception(error)
