"""Start the front end as another process, and serve it the core."""

import contextlib
import gc
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing import Pipe
from typing import TYPE_CHECKING, Any, Self

from jaxserve.errors import EngineError, StartError
from jaxserve.link.channel import Channel
from jaxserve.link.messages import ServerOptions
from jaxserve.link.remote import serve_core
from jaxserve.processes import SIGNALS, SWITCH_SECONDS, start_module

if TYPE_CHECKING:
    from jaxserve.core.engine_core import Core

EXIT_SECONDS = 8


class FrontProcess:
    """The core's handle on the front end's process.

    That process starts while this one imports JAX, and answers 503 until it is given a core.
    """

    def __init__(self, options: ServerOptions) -> None:
        self.ended: Future[None] = Future()
        # Called with each signal that the front end gets.
        self.on_signal: Callable[[int], None] = lambda _: None
        (near, other), (self._bulk, other_bulk) = Pipe(), Pipe()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # until it has its own handlers
        try:
            self.process = start_module(
                "jaxserve.frontend.server.process",
                *map(str, descriptors := [other.fileno(), other_bulk.fileno()]),
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            other.close()
            other_bulk.close()
        self._channel = Channel(near, self)
        self._url = self._channel.call("listen", options)
        threading.Thread(target=self._read, name="front end", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        gc.unfreeze()
        self._channel.notify("exit")
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(EXIT_SECONDS)
        self.kill()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    @property
    def url(self) -> str:
        """The server's address, once it listens."""
        return _result(self._url)

    def attach(self, core: "Core") -> None:
        """Give the front end the core, and return once it serves requests."""
        serve_core(core, self._channel, self._bulk)
        sys.setswitchinterval(SWITCH_SECONDS)
        core.freeze_heap()
        _result(self._channel.call("attach", core.card))

    def drain(self, seconds: float) -> Future[None]:
        return self._channel.call("drain", seconds)

    def _read(self) -> None:
        try:
            while self._channel.read():
                pass
        finally:
            self.ended.set_result(None)


def _result(call: Future[Any]) -> Any:
    try:
        return call.result()
    except EngineError as error:
        raise StartError(f"the front end failed to start: {error}") from error
