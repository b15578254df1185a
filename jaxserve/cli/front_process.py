"""Start the front end as another process, and serve it the core."""

import contextlib
import dataclasses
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
from jaxserve.link.channel import Channel, read_bulk
from jaxserve.link.messages import ServerOptions
from jaxserve.processes import SIGNALS, SWITCH_SECONDS, start_module

if TYPE_CHECKING:
    from jaxserve.core.engine_core import Core
    from jaxserve.core.runtime.profiling import Profiler

EXIT_SECONDS = 8


class FrontProcess:
    """It starts up while this process imports JAX, and answers 503 until it is given a core."""

    def __init__(self, options: ServerOptions) -> None:
        self.ended: Future[None] = Future()
        self.on_signal: Callable[[int], None] = lambda _: None  # one that it was sent
        self._handlers: dict[str, Any] = {"signal": lambda number: self.on_signal(number)}
        (own, other), (bulk, other_bulk) = Pipe(), Pipe()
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
        self._channel = Channel(own, self._handlers)
        self._url = self._channel.call("listen", options)
        threading.Thread(target=self._read, name="front end", daemon=True).start()
        threading.Thread(target=read_bulk, args=(bulk, self._handlers), daemon=True).start()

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
        """Waits until it listens."""
        return _result(self._url)

    def attach(self, core: "Core", profiler: "Profiler | None" = None) -> None:
        """Returns when requests are served."""

        def submit(orders: Any) -> None:
            with contextlib.suppress(EngineError):  # it has stopped, and said so
                core.submit(orders)

        def card() -> Any:
            return dataclasses.replace(core.card, text=None)

        def replace(*args: Any) -> Any:
            gc.unfreeze()  # so that the old model can be collected
            try:
                core.replace(*args)
            finally:
                gc.freeze()
            return card()

        self._handlers |= {"submit": submit, "abort": core.abort, "replace": _threaded(replace)}
        self._handlers |= {
            name: _threaded(getattr(core, name)) for name in ("sleep", "wake_up", "load_adapter")
        }
        self._handlers["drop_adapter"] = core.drop_adapter
        if profiler:
            switches = {"start_profile": profiler.start, "stop_profile": profiler.stop}
            self._handlers |= {name: _threaded(switch) for name, switch in switches.items()}
        core.listener = lambda report: self._channel.notify("report", report)
        sys.setswitchinterval(SWITCH_SECONDS)
        gc.freeze()  # or a full collection would stop the steps for a quarter of a second
        _result(self._channel.call("attach", card()))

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


def _threaded(work: Callable[..., Any]) -> Callable[..., Future[Any]]:
    """On a thread that cannot keep the process alive, as an executor's would."""

    def run(future: Future[Any], args: tuple[Any, ...]) -> None:
        try:
            future.set_result(work(*args))
        except BaseException as error:  # a panic in Rust is not an Exception
            future.set_exception(error)

    def start(*args: Any) -> Future[Any]:
        future: Future[Any] = Future()
        threading.Thread(target=run, args=(future, args), daemon=True).start()
        return future

    return start
