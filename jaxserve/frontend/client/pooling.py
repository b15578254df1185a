"""The client of a decision or retrieval model."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from jaxserve.errors import EngineError
from jaxserve.frontend.client.base import Client, current_caller
from jaxserve.link.messages import CoreEvent, CoreLink, CoreOutput, ModelCard
from jaxserve.request import DEFAULT_LANE, Lane, PoolingPrompt, PoolingRequest
from jaxserve.text.tokenizer.tokenizer import Tokenizer


class _Entry(NamedTuple):
    future: Future[list[np.ndarray]]
    arrived: float
    key_label: str
    num_tokens: int

    def fail(self, error: EngineError) -> None:
        if self.future.set_running_or_notify_cancel():
            self.future.set_exception(error)


class PoolingClient(Client[_Entry]):
    def __init__(self, core: CoreLink, card: ModelCard, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        super().__init__(core, card)

    def submit(
        self, prompts: Sequence[PoolingPrompt], lane: Lane = DEFAULT_LANE
    ) -> Future[list[np.ndarray]]:
        """Queue prompts, and return a future of each one's logits or embedding.

        Cancelling the future drops the prompts that still wait.
        """
        future: Future[list[np.ndarray]] = Future()
        num_tokens = sum(len(prompt.token_ids) for prompt in prompts)
        entry = _Entry(future, time.monotonic(), current_caller.get().label, num_tokens)
        request_ids = self._submit([entry], [PoolingRequest(prompts, lane)])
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
                self.metrics.count_for_key(entry.key_label, entry.num_tokens, 0)
                entry.future.set_result(value)
