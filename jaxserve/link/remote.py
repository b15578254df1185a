"""The core and its profiler, as the front end's process has them."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from jaxserve.checkpoint.checkpoint import Checkpoint
from jaxserve.config import EngineConfig
from jaxserve.errors import EngineError
from jaxserve.link.channel import Channel, send_bulk
from jaxserve.link.messages import CoreOutput, CoreRequest, Listener, ModelCard
from jaxserve.request import Request

LARGE_NUMBERS = 2**14


class RemoteCore:
    """A `CoreLink`."""

    def __init__(self, channel: Channel, bulk: Connection, card: ModelCard) -> None:
        self._channel, self.card = channel, card
        self._bulk, self._bulk_thread = bulk, ThreadPoolExecutor(1, "bulk")
        self._in_bulk: set[int] = set()  # the requests that the core has not yet told of
        self.listener: Listener = lambda _: None
        self.stopped: Future[EngineError] = Future()

    def submit(self, requests: Sequence[CoreRequest]) -> None:
        if _is_large(requests):
            self._in_bulk.update(request_id for request_id, _ in requests)
            self._send_bulk("submit", requests)
        else:
            self._channel.notify("submit", requests)

    def abort(self, request_ids: Sequence[int]) -> None:
        """It must not overtake its requests, so it takes the same way."""
        is_bulk = not self._in_bulk.isdisjoint(request_ids)
        (self._send_bulk if is_bulk else self._channel.notify)("abort", request_ids)

    def replace(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self.card = self._channel.call("replace", config, checkpoint).result()

    def sleep(self, level: int) -> None:
        self._channel.call("sleep", level).result()

    def wake_up(self) -> None:
        self._channel.call("wake_up").result()

    def load_adapter(self, name: str, source: Any) -> int:
        return self._channel.call("load_adapter", name, source).result()

    def drop_adapter(self, adapter_id: int) -> None:
        self._channel.notify("drop_adapter", adapter_id)

    def hear(self, output: CoreOutput | EngineError) -> None:
        if isinstance(output, EngineError) and not self.stopped.done():
            self.stopped.set_result(output)
        if isinstance(output, CoreOutput) and self._in_bulk:
            self._in_bulk.difference_update(request_id for request_id, _, _ in output.event)
        self.listener(output)

    def _send_bulk(self, name: str, *args: Any) -> None:
        self._bulk_thread.submit(send_bulk, self._bulk, name, *args)


def _is_large(requests: Sequence[CoreRequest]) -> bool:
    """Then sending it, or hashing its prompts in the core, would hold up other messages."""
    count = 0
    for _, request in requests:
        if isinstance(request, Request):
            params = request.params
            count += len(request.prompt_ids) + len(params.logit_bias) + len(params.stop_token_ids)
            count += LARGE_NUMBERS * len(request.images)
        else:
            count += sum(len(each.token_ids) + LARGE_NUMBERS * len(each.images) for each in request)
    return count >= LARGE_NUMBERS


class RemoteProfiler:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def start(self) -> None:
        self._channel.call("start_profile").result()

    def stop(self) -> Path:
        return self._channel.call("stop_profile").result()
