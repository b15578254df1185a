"""Carry a `CoreLink` across processes: `serve_core` in the core's, `RemoteCore` in the front end's.

Large requests take a second socket, the bulk connection, so that they hold up no other message.
"""

import contextlib
import functools
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from jaxserve.errors import EngineError
from jaxserve.link.channel import Channel
from jaxserve.link.messages import CoreLink, CoreRequest, Listener, ignore_output
from jaxserve.processes import SIGNALS, start_module
from jaxserve.request import Request

LARGE_NUMBERS = 2**14  # requests with this many ids, or with an image, take the bulk connection


def start_peer(module: str, **options: Any) -> tuple[subprocess.Popen[Any], Connection, Connection]:
    """Start the link's other process, and return it with this end of both connections.

    It begins with the stopping signals blocked, so that Ctrl-C cannot interrupt its imports.
    """
    (near, far), (near_bulk, far_bulk) = Pipe(), Pipe()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        with far, far_bulk:
            files = [far.fileno(), far_bulk.fileno()]
            options |= {"pass_fds": files, "stdin": subprocess.DEVNULL}
            return start_module(module, *map(str, files), **options), near, near_bulk
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def peer_connections() -> tuple[Connection, Connection]:
    """The two connections of a process that `start_peer` started."""
    return Connection(int(sys.argv[1])), Connection(int(sys.argv[2]))


class RemoteCore:
    """A `CoreLink` to the core in the other process."""

    def __init__(self, channel: Channel, bulk: Connection) -> None:
        self._channel = channel
        self._bulk, self._bulk_thread = bulk, ThreadPoolExecutor(1, "bulk")
        self._in_bulk: set[int] = set()  # the requests that have not yet reached the core
        self.on_output: Listener = ignore_output
        self.stopped: Future[EngineError] = Future()
        channel.receivers.append(self)

    def submit(self, requests: Sequence[CoreRequest]) -> None:
        if _is_large(requests):
            self._in_bulk.update(request_id for request_id, _ in requests)
            self._bulk_thread.submit(_send_bulk, self._bulk, "submit", requests)
        else:
            self._channel.notify("submit", requests)

    def abort(self, request_ids: Sequence[int]) -> None:
        """Send the abort the way that its requests went, so that it cannot overtake them."""
        if self._in_bulk.isdisjoint(request_ids):
            self._channel.notify("abort", request_ids)
        else:
            self._bulk_thread.submit(_send_bulk, self._bulk, "abort", request_ids)

    def listen(self, listener: Listener) -> None:
        self.on_output = listener

    def call(self, operation: str, *args: Any) -> Future[Any]:
        return self._channel.call(operation, *args)

    def on_bulk_received(self, request_ids: Sequence[int]) -> None:
        self._in_bulk.difference_update(request_ids)

    def on_stop(self, reason: EngineError) -> None:
        if not self.stopped.done():
            self.stopped.set_result(reason)


def serve_core(core: CoreLink, channel: Channel, bulk: Connection) -> None:
    """Make `core` answer the other process's `RemoteCore`."""
    channel.receivers.append(core)
    core.listen(functools.partial(channel.notify, "on_output"))
    core.stopped.add_done_callback(lambda done: channel.notify("on_stop", done.result()))
    threading.Thread(target=read_bulk, args=(core, channel, bulk), daemon=True).start()


def read_bulk(core: CoreLink, channel: Channel, bulk: Connection) -> None:
    """Hand the core what comes on the bulk connection, until the other process has ended."""
    ends = contextlib.suppress(EOFError, OSError, pickle.UnpicklingError)
    with ends, bulk, open(bulk.fileno(), "rb", closefd=False) as file:
        while True:
            name, batch = pickle.load(file)
            getattr(core, name)(batch)
            if name == "submit":
                channel.notify("on_bulk_received", [request_id for request_id, _ in batch])
            del batch  # or it would stay in memory until the next one


def _send_bulk(bulk: Connection, name: str, batch: Sequence[Any]) -> None:
    """Pickle straight into the socket, so that no array is copied and no call holds the GIL."""
    with contextlib.suppress(OSError), open(bulk.fileno(), "wb", closefd=False) as file:
        pickle.dump((name, batch), file, pickle.HIGHEST_PROTOCOL)


def _is_large(requests: Sequence[CoreRequest]) -> bool:
    """Whether sending them, or hashing their prompts in the core, would delay other messages."""
    count = 0
    for _, request in requests:
        if isinstance(request, Request):
            params = request.params
            count += len(request.prompt_ids) + len(params.logit_bias) + len(params.stop_token_ids)
            count += LARGE_NUMBERS * len(request.images)
        else:
            count += sum(
                len(each.token_ids) + LARGE_NUMBERS * len(each.images) for each in request.prompts
            )
    return count >= LARGE_NUMBERS
