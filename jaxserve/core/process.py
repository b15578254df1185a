"""A process that the front end starts: a model's core, or the planner of several models' memory.

It reports `on_started` or `on_failed`, and ends when it is told to or when the front end has gone.
"""

import gc
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection
from typing import NoReturn

from jaxserve.errors import StartError
from jaxserve.link.channel import Channel
from jaxserve.link.messages import CoreOptions, ModelSet
from jaxserve.link.remote import peer_connections, serve_core
from jaxserve.processes import SIGNALS, SWITCH_SECONDS, log_to_stderr


class _Process:
    def __init__(self, connection: Connection, bulk: Connection) -> None:
        self._channel, self._bulk = Channel(connection, self), bulk
        self._is_told_to_exit = threading.Event()
        for watch in (self._read, self._pass_signals_on):
            threading.Thread(target=watch, daemon=True).start()

    def run(self, job: CoreOptions | ModelSet) -> None:
        try:
            self._serve(job) if isinstance(job, CoreOptions) else self._plan(job)
        except StartError as error:
            self._channel.notify("on_failed", str(error))

    def exit(self) -> None:
        self._is_told_to_exit.set()

    def _plan(self, models: ModelSet) -> None:
        from jaxserve.core.loading.planner import plan_models

        self._channel.notify("on_started", plan_models(models))

    def _serve(self, options: CoreOptions) -> None:
        gc.disable()  # starting makes millions of objects, and little garbage
        # JAX takes seconds to import, and the threads above must be watching by then.
        from jaxserve.core.engine_core import Core
        from jaxserve.core.runtime.compiling.warmup import enable_compile_cache
        from jaxserve.core.runtime.profiling import Profiler

        enable_compile_cache()
        profiler = Profiler(options.profile_dir) if options.profile_dir else None
        core = Core(options.config, profiler, takes_updates=options.takes_updates)
        serve_core(core, self._channel, self._bulk)
        sys.setswitchinterval(SWITCH_SECONDS)
        core.freeze_heap()
        gc.enable()
        self._channel.notify("on_started", core.card)
        self._is_told_to_exit.wait()
        if profiler and profiler.is_on:
            profiler.stop()
        core.close()

    def _read(self) -> NoReturn:
        try:
            while self._channel.read():
                pass
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(1)

    def _pass_signals_on(self) -> NoReturn:
        """The front end decides what a signal means, since a drain needs the cores."""
        while True:
            self._channel.notify("on_signal", signal.sigwait(SIGNALS))


def _main() -> NoReturn:
    connection, bulk = peer_connections()
    job, status = connection.recv(), 0
    try:
        with log_to_stderr():
            _Process(connection, bulk).run(job)
    except BaseException:  # a panic in Rust is not an Exception
        sys.excepthook(*sys.exc_info())
        status = 1
    os._exit(status)  # the thread of a swap or of a hung step would abort a normal exit


if __name__ == "__main__":
    _main()
