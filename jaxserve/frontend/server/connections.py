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
HANDSHAKE_SECONDS = 5  # of TLS
SWEEP_SECONDS = 1
SPARE_FILES = 128  # for grammars' sandboxes, the page's files and a burst of accepts
LOG_INTERVAL_SECONDS = 60


class Connections:
    """Tracks the open connections, with a deadline for each that is silent."""

    def __init__(self, *, has_tls: bool) -> None:
        self._opening_seconds = SWEEP_SECONDS + HANDSHAKE_SECONDS * has_tls
        self._open: set[web.RequestHandler] = set()
        # When to close each connection that we wait to hear from, the longest silent first.
        self._deadlines: dict[web.RequestHandler, float] = {}
        self._limit = max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] - SPARE_FILES, 1)

    def accept(self, new_handler: Callable[[], web.RequestHandler]) -> web.RequestHandler:
        """Make a new connection's handler. At the limit, close the one that was silent longest."""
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
        """Lift a connection's deadline while its request is handled."""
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
        """Close the connections that are past their deadlines, until cancelled."""
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            self._forget_closed()
            now = time.monotonic()
            for late in [each for each, deadline in self._deadlines.items() if deadline < now]:
                self._close(late)

    def _forget_closed(self) -> None:
        """Forget the connections that have closed, and so have no transport.

        One that is still opening has none either, and is told apart by its fresh deadline.
        """
        newest = time.monotonic() + FIRST_REQUEST_SECONDS - self._opening_seconds
        for connection in [each for each in self._open if not each.transport]:
            if not 0 < self._deadlines.get(connection, 0) - newest <= self._opening_seconds:
                self._close(connection)

    def _close(self, connection: web.RequestHandler) -> None:
        self._open.discard(connection)
        self._deadlines.pop(connection, None)
        if connection.transport:
            connection.transport.abort()


class RateLimitFilter(logging.Filter):
    """Logs each kind of message once a minute, without its exception, which may quote a request."""

    def __init__(self) -> None:
        super().__init__()
        self._last: dict[Any, float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        record.exc_info = None
        if record.created < self._last.get(record.msg, 0) + LOG_INTERVAL_SECONDS:
            return False
        self._last[record.msg] = record.created
        return True


logger.addFilter(RateLimitFilter())


def log_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """The loop's exception handler, which logs a failed accept as one line.

    With no file descriptor left, asyncio would log a traceback for each connection that waits.
    """
    if "socket" in context and isinstance(error := context.get("exception"), OSError):
        logger.warning("Cannot accept connections for now: %s", error.strerror)
    else:
        loop.default_exception_handler(context)
