"""Send messages and calls between the front end and a core, as pickles over a socket pair."""

import contextlib
import itertools
import logging
import pickle
import threading
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any

from jaxserve.errors import INTERNAL, EngineError, RequestError, StartError

logger = logging.getLogger(__name__)

_REPLY = "reply"


class Channel:
    """One end of the socket. Any thread may send, and one thread reads.

    A message names an attribute of a receiver, which is called on the reading thread and so must
    be quick. The first receiver that has the attribute gets the message.
    """

    def __init__(self, connection: Connection, receiver: object) -> None:
        self.connection, self.receivers = connection, [receiver]
        self._sending = threading.Lock()
        self._calls: dict[int, Future[Any]] = {}
        self._numbers = itertools.count()

    def notify(self, name: str, *args: Any) -> None:
        """Call `name(*args)` in the other process, and expect no answer."""
        self._send(name, None, args)

    def call(self, operation: str, *args: Any) -> Future[Any]:
        """Run `call(operation, *args)` in the other process, and mirror the Future it returns."""
        number = next(self._numbers)
        future = self._calls[number] = Future()
        future.set_running_or_notify_cancel()  # a call that was sent cannot be cancelled
        if not self._send("call", number, (operation, *args)):
            self._fail_calls()
        return future

    def read(self) -> bool:
        """Wait for one message and act on it. Return whether the other process is still there."""
        try:
            name, number, args = pickle.loads(self.connection.recv_bytes())
        except (EOFError, OSError):
            self._fail_calls()
            return False
        if name == _REPLY:
            future, (result, error) = self._calls.pop(number), args
            future.set_exception(error) if error else future.set_result(result)
            return True
        receiver = next(each for each in self.receivers if hasattr(each, name))
        result = getattr(receiver, name)(*args)
        if number is not None:
            result.add_done_callback(lambda done: self._answer(number, done))
        return True

    def _answer(self, number: int, done: Future[Any]) -> None:
        """Reply from a new thread: if both readers waited to send, neither would go on."""
        threading.Thread(target=self._reply, args=(number, done), daemon=True).start()

    def _reply(self, number: int, done: Future[Any]) -> None:
        error = done.exception()
        if error and not isinstance(error, StartError | RequestError | EngineError):
            logger.error("A call between the server's processes failed", exc_info=error)
            error = EngineError(INTERNAL)
        self._send(_REPLY, number, (None if error else done.result(), error))

    def _send(self, *message: Any) -> bool:
        """Send a message, and return whether it went. `read` is what detects a closed peer."""
        with contextlib.suppress(OSError), self._sending:
            self.connection.send_bytes(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
            return True
        return False

    def _fail_calls(self) -> None:
        with contextlib.suppress(KeyError):
            while True:
                self._calls.popitem()[1].set_exception(EngineError("the other process has ended"))
