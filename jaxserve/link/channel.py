"""Calls between two processes of one server, as pickles over a socket pair."""

import contextlib
import itertools
import logging
import pickle
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any

from jaxserve.errors import INTERNAL, EngineError, RequestError, StartError

logger = logging.getLogger(__name__)

_REPLY = "reply"


class Channel:
    """Any thread may send. One reads, and handlers run on it, so they must be quick.

    The handler of a `call` returns a Future.
    """

    def __init__(self, connection: Connection, handlers: Mapping[str, Callable[..., Any]]) -> None:
        self.connection, self._handlers = connection, handlers
        self._sending = threading.Lock()
        self._calls: dict[int, Future[Any]] = {}
        self._numbers = itertools.count()

    def notify(self, name: str, *args: Any) -> None:
        self._send(name, None, args)

    def call(self, name: str, *args: Any) -> Future[Any]:
        number = next(self._numbers)
        future = self._calls[number] = Future()
        if not self._send(name, number, args):
            self._fail_calls()
        return future

    def read(self) -> bool:
        """Wait for one message and act on it -> whether the other process is still there."""
        try:
            name, number, args = pickle.loads(self.connection.recv_bytes())
        except (EOFError, OSError):
            self._fail_calls()
            return False
        if name == _REPLY:
            future, (result, error) = self._calls.pop(number), args
            future.set_exception(error) if error else future.set_result(result)
        elif number is None:
            self._handlers[name](*args)
        else:
            self._handlers[name](*args).add_done_callback(lambda done: self._answer(number, done))
        return True

    def _answer(self, number: int, done: Future[Any]) -> None:
        """Never on the reader's thread: if both readers waited to send, neither would go on."""
        threading.Thread(target=self._reply, args=(number, done), daemon=True).start()

    def _reply(self, number: int, done: Future[Any]) -> None:
        error = done.exception()
        if error and not isinstance(error, StartError | RequestError | EngineError):
            logger.error("A call between the server's processes failed", exc_info=error)
            error = EngineError(INTERNAL)
        self._send(_REPLY, number, (None if error else done.result(), error))

    def _send(self, *message: Any) -> bool:
        """If the other process has ended, `read` will say so."""
        with contextlib.suppress(OSError), self._sending:
            self.connection.send_bytes(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
            return True
        return False

    def _fail_calls(self) -> None:
        with contextlib.suppress(KeyError):
            while True:
                self._calls.popitem()[1].set_exception(EngineError("the other process has ended"))


def send_bulk(connection: Connection, name: str, *args: Any) -> None:
    """For a large message, on a connection and a thread of its own.

    It is pickled straight into the socket, so no call holds the GIL for long, or copies an array.
    """
    with contextlib.suppress(OSError), open(connection.fileno(), "wb", closefd=False) as file:
        pickle.dump((name, args), file, pickle.HIGHEST_PROTOCOL)


def read_bulk(connection: Connection, handlers: Mapping[str, Callable[..., Any]]) -> None:
    """Until the other process has ended."""
    ends = contextlib.suppress(EOFError, OSError, pickle.UnpicklingError)
    with ends, connection, open(connection.fileno(), "rb", closefd=False) as file:
        while True:
            name, args = pickle.load(file)
            handlers[name](*args)
            del args
