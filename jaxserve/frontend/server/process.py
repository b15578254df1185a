"""The front end's process: HTTP, templates, text and JSON. `FrontProcess` starts and ends it."""

import asyncio
import gc
import logging
import os
import select
import signal
import sys
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any

from jaxserve.errors import EngineError, StartError
from jaxserve.frontend.client import connect
from jaxserve.frontend.server.app import Server
from jaxserve.link.channel import Channel
from jaxserve.link.messages import ModelCard, ServerOptions
from jaxserve.link.remote import RemoteCore
from jaxserve.processes import SIGNALS, SWITCH_SECONDS, log_to_stderr

logger = logging.getLogger("jaxserve.frontend")  # as a program, this module is __main__

MAX_MESSAGES = 16  # in a turn of the loop; streams that have fallen behind get them in one write


class FrontEnd:
    """Runs the server at the command of the core's process, which calls its methods by name."""

    def __init__(self, connection: Connection, bulk: Connection) -> None:
        self._loop = asyncio.get_running_loop()
        self._server: Server | None = None
        self._status: asyncio.Future[int] = self._loop.create_future()
        self._channel = Channel(connection, self)
        self._core = RemoteCore(self._channel, bulk)
        self._has_more = select.poll()  # the connection's own `poll` builds a selector each time
        self._has_more.register(connection, select.POLLIN)

    async def run(self) -> int:
        """Serve until `exit` is called, and return the exit status."""
        sys.setswitchinterval(SWITCH_SECONDS)
        for number in SIGNALS:  # the core's process decides how to shut down
            self._loop.add_signal_handler(number, self._channel.notify, "on_signal", number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        self._loop.add_reader(self._channel.connection, self._read)
        status = await self._status
        if self._server:
            await self._server.close()
        return status

    def call(self, operation: str, *args: Any) -> Future[Any]:
        """Run one of the coroutines below for the core's process."""
        return asyncio.run_coroutine_threadsafe(getattr(self, operation)(*args), self._loop)

    def _read(self) -> None:
        for _ in range(MAX_MESSAGES):
            try:
                is_open = self._channel.read()
            except Exception:  # some request would never be answered
                logger.exception("The front end failed")
                is_open = False
            if not is_open:
                self._loop.remove_reader(self._channel.connection)
                if not self._status.done():
                    logger.error("The front end has lost the engine's process")
                    self._core.on_stop(EngineError("the engine's process has ended"))
                    self.exit(1)
                return
            if not self._has_more.poll(0):
                return

    async def listen(self, options: ServerOptions) -> str:
        self._server = Server(options)
        try:
            return await self._server.listen(options.host, options.port)
        except (OSError, OverflowError) as error:
            raise StartError(
                f"cannot listen on {options.host}, --port {options.port}: {error}"
            ) from error

    async def attach(self, card: ModelCard) -> None:
        assert self._server
        self._server.attach(await asyncio.to_thread(connect, self._core, card))
        gc.freeze()  # or each full collection would walk the modules and the vocabulary

    async def drain(self, seconds: float) -> None:
        assert self._server
        await self._server.drain(seconds)

    def exit(self, status: int = 0) -> None:
        if not self._status.done():
            self._status.set_result(status)


async def _main() -> None:
    with log_to_stderr():
        status = await FrontEnd(*(Connection(int(each)) for each in sys.argv[1:])).run()
    os._exit(status)  # a thread that still prepares a request or fetches a model must not hold it


if __name__ == "__main__":
    asyncio.run(_main())
