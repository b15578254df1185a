"""The client of a decision or retrieval model."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from jaxserve.errors import EngineError
from jaxserve.frontend.client.base import Client
from jaxserve.link.messages import CoreEvent, CoreLink, CoreOutput, ModelCard
from jaxserve.request import PoolingPrompt
from jaxserve.text.tokenizer.tokenizer import Tokenizer


class _Entry(NamedTuple):
    future: Future[list[np.ndarray]]
    arrived: float

    def fail(self, error: EngineError) -> None:
        if self.future.set_running_or_notify_cancel():
            self.future.set_exception(error)


class PoolingClient(Client[_Entry]):
    def __init__(self, core: CoreLink, card: ModelCard, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        super().__init__(core, card)

    def submit(self, prompts: Sequence[PoolingPrompt]) -> Future[list[np.ndarray]]:
        """Queue prompts, and return a future of each one's logits or embedding.

        Cancelling the future drops the prompts that still wait.
        """
        future: Future[list[np.ndarray]] = Future()
        request_ids = self._submit([_Entry(future, time.monotonic())], [prompts])
        future.add_done_callback(
            lambda _: self.core.abort(request_ids) if future.cancelled() else None
        )
        return future

    def receive(self, output: CoreOutput) -> None:
        self.metrics.count_output(output)
        self.metrics.prompt_tokens.inc(sum(output.step_tokens))
        for request_id, event, value in output.events:
            if not (entry := self._entries.pop(request_id, None)):
                continue
            if not entry.future.set_running_or_notify_cancel() or event is CoreEvent.ABORTED:
                self.metrics.endings["abort"].inc()
            elif event is CoreEvent.FAILED:
                self.metrics.endings["error"].inc()
                entry.future.set_exception(value)
            else:
                self.metrics.endings["stop"].inc()
                self.metrics.latency.observe(output.time - entry.arrived)
                entry.future.set_result(value)
