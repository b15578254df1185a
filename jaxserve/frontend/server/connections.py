"""Close the connections that send nothing, and keep idle ones from using up the process's files."""

import asyncio
import logging
import math
import resource
import time
from collections.abc import Callable
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

logger = logging.getLogger(__name__)

FIRST_REQUEST_SECONDS = 10  # for a new connection's request line and headers
IDLE_SECONDS = 75  # between requests. A proxy must close first, and most do after 60.
SWEEP_SECONDS = 1
SPARE_FILES = 128  # for grammars' sandboxes, the page's files and a burst of accepts
REPORT_SECONDS = 60


class Connections:
    def __init__(self) -> None:
        self._open: set[web.RequestHandler] = set()
        # Those that owe us bytes, longest silent first, and when each is closed.
        self._deadlines: dict[web.RequestHandler, float] = {}
        self._limit = max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] - SPARE_FILES, 1)

    def accept(self, new_handler: Callable[[], web.RequestHandler]) -> web.RequestHandler:
        """At the limit, the connection that has been silent longest makes room."""
        if len(self._open) >= self._limit:
            self._forget_closed()
            connected = [each for each in self._deadlines if each.transport]
            for silent in connected[: len(self._open) + 1 - self._limit]:
                self._close(silent)
        self._open.add(connection := new_handler())
        self._deadlines[connection] = time.monotonic() + FIRST_REQUEST_SECONDS
        return connection

    @web.middleware
    async def tracked(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        connection = request.protocol

        def has_arrived() -> None:
            if self._deadlines.get(connection) == math.inf:
                del self._deadlines[connection]

        self._deadlines.pop(connection, None)
        self._deadlines[connection] = math.inf  # whoever reads a body limits its time
        request.content.on_eof(has_arrived)
        try:
            return await handler(request)
        finally:
            self._deadlines.pop(connection, None)
            self._deadlines[connection] = time.monotonic() + IDLE_SECONDS

    async def sweep(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            self._forget_closed()
            now = time.monotonic()
            for late in [each for each, deadline in self._deadlines.items() if deadline < now]:
                self._close(late)

    def _forget_closed(self) -> None:
        """One that was only just accepted has no transport yet, and its first deadline."""
        newest = time.monotonic() + FIRST_REQUEST_SECONDS - SWEEP_SECONDS
        for connection in [each for each in self._open if not each.transport]:
            if not 0 < self._deadlines.get(connection, 0) - newest <= SWEEP_SECONDS:
                self._close(connection)

    def _close(self, connection: web.RequestHandler) -> None:
        self._open.discard(connection)
        self._deadlines.pop(connection, None)
        if connection.transport:
            connection.transport.abort()


class Seldom(logging.Filter):
    """Lets each kind of report through once a minute, and never with the bytes that caused it."""

    def __init__(self) -> None:
        super().__init__()
        self._last: dict[Any, float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        record.exc_info = None
        if record.created < self._last.get(record.msg, 0) + REPORT_SECONDS:
            return False
        self._last[record.msg] = record.created
        return True


logger.addFilter(Seldom())


def report_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """With no file left, asyncio would log a traceback for each connection that waits."""
    if "socket" in context and isinstance(error := context.get("exception"), OSError):
        logger.warning("Cannot accept connections for now: %s", error.strerror)
    else:
        loop.default_exception_handler(context)
