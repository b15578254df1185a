"""The front end's side of a core in another process."""

import asyncio
import contextlib
import gc
import logging
import select
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from jaxserve.errors import EngineError, StartError
from jaxserve.frontend.client import AnyClient, connect
from jaxserve.link.channel import Channel
from jaxserve.link.messages import CoreLink, CoreOptions, ModelCard, ModelSet
from jaxserve.link.remote import RemoteCore, start_peer

logger = logging.getLogger(__name__)

MAX_MESSAGES = 16  # in a turn of the loop; streams that have fallen behind get them in one write
EXIT_SECONDS = 15  # after which a hung device must not keep its process alive


async def serving_client(core: CoreLink, card: ModelCard) -> AnyClient:
    client = await asyncio.to_thread(connect, core, card)
    # Each full collection would walk the modules and the vocabulary, and hold up the streams.
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    return client


class CoreConnection:
    """Reads a core's messages on the event loop. The core calls the methods that start `on_`."""

    def __init__(self, connection: Connection, bulk: Connection) -> None:
        self._loop = asyncio.get_running_loop()
        self._started: asyncio.Future[Any] = self._loop.create_future()
        self._failure: str | None = None
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self._channel = Channel(connection, self)
        self.core = RemoteCore(self._channel, bulk)
        self._has_more = select.poll()  # the connection's own `poll` builds a selector each time
        self._has_more.register(connection, select.POLLIN)
        self._loop.add_reader(connection, self._read)

    def on_started(self, result: Any) -> None:
        self._started.set_result(result)

    def on_failed(self, cause: str) -> None:
        self._failure = cause

    async def started(self) -> Any:
        """Wait for what the process reports once it has started, or raise why it did not."""
        await asyncio.wait([self._started, self.ended], return_when=asyncio.FIRST_COMPLETED)
        if not self._started.done():
            raise StartError(self._failure or await self._cause_of_death())
        return self._started.result()

    async def connect(self) -> AnyClient:
        return await serving_client(self.core, await self.started())

    async def _cause_of_death(self) -> str:
        return "the engine's process ended while it loaded"

    def _read(self) -> None:
        for _ in range(MAX_MESSAGES):
            try:
                is_open = self._channel.read()
            except Exception:  # some request would never be answered
                logger.exception("The front end failed")
                is_open = False
            if not is_open:
                self._loop.remove_reader(self._channel.connection)
                self.core.on_stop(EngineError("the engine's process has ended"))
                self.ended.set_result(None)
                return
            if not self._has_more.poll(0):
                return


class CoreProcess(CoreConnection):
    """Starts `core/process.py` as a child, and ends it."""

    def __init__(
        self, job: CoreOptions | ModelSet, on_signal: Callable[["CoreProcess", int], None]
    ) -> None:
        """`on_signal` hears of each SIGINT and SIGTERM that the child gets."""
        self._process, connection, bulk = start_peer("jaxserve.core.process")
        super().__init__(connection, bulk)
        self.pid, self._on_signal = self._process.pid, on_signal
        connection.send(job)

    def on_signal(self, number: int) -> None:
        self._on_signal(self, number)

    def kill(self) -> None:
        self._process.kill()

    async def close(self) -> None:
        """End the process, and return once its memory is free. Unfinished requests get a 503."""
        if self._started.done():
            self._channel.notify("exit")
            await asyncio.wait([self.ended], timeout=EXIT_SECONDS)
        self.kill()
        await asyncio.to_thread(self._process.wait)
        await asyncio.wait([self.ended])

    async def _cause_of_death(self) -> str:
        self.kill()
        status = await asyncio.to_thread(self._process.wait)
        how = f"with status {status}"
        with contextlib.suppress(ValueError):
            how = f"by {signal.Signals(-status).name}"
        hint = ", as it is when memory runs out" if status == -signal.SIGKILL else ""
        return f"the engine's process was ended {how} while it loaded{hint}"
