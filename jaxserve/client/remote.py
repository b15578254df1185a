"""The core and its profiler, as the front end's process has them."""

from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

from jaxserve.channel import Channel
from jaxserve.config import EngineConfig
from jaxserve.errors import EngineError
from jaxserve.messages import Listener, ModelCard, Order, Report
from jaxserve.weights.checkpoint import Checkpoint


class RemoteCore:
    """A `CoreLink`."""

    def __init__(self, channel: Channel, card: ModelCard) -> None:
        self._channel, self.card = channel, card
        self.listener: Listener = lambda _: None
        self.stopped: Future[EngineError] = Future()

    def submit(self, orders: Sequence[Order]) -> None:
        self._channel.notify("submit", orders)

    def abort(self, request_ids: Sequence[int]) -> None:
        self._channel.notify("abort", request_ids)

    def replace(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self.card = self._channel.call("replace", config, checkpoint).result()

    def hear(self, report: Report | EngineError) -> None:
        if isinstance(report, EngineError) and not self.stopped.done():
            self.stopped.set_result(report)
        self.listener(report)


class RemoteProfiler:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def start(self) -> None:
        self._channel.call("start_profile").result()

    def stop(self) -> Path:
        return self._channel.call("stop_profile").result()
