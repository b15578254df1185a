"""What both kinds of engine share: a thread, its inbox, and how it ends."""

import abc
import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future

from jaxserve.errors import EngineError
from jaxserve.metrics import Metrics
from jaxserve.runtime.warmup import num_compilations

logger = logging.getLogger(__name__)


class EngineThread(abc.ABC):
    """Starts when constructed. Any thread may hand it work, and close it."""

    def __init__(self, metrics: Metrics) -> None:
        self.metrics = metrics
        self.stopped: Future[EngineError] = Future()  # set when the thread ends, with the reason
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._submitting = threading.Lock()
        self._is_closing = False
        self._num_compilations = 0
        self._count_compilations()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop the thread. Unfinished requests get an error."""
        self._is_closing = True
        self._inbox.put(lambda: None)
        self._thread.join()

    @abc.abstractmethod
    def _turn(self) -> None:
        """Read the inbox, waiting if there is nothing else to do, and take one step."""

    @abc.abstractmethod
    def _fail_all(self, reason: EngineError) -> None: ...

    def _post(self, work: Callable[[], None]) -> None:
        """`work` is sure to run, even if the thread is about to end."""
        with self._submitting:
            if self.stopped.done():
                raise self.stopped.result()
            self._inbox.put(work)

    def _read_inbox(self, *, wait: bool) -> None:
        if wait:
            self._inbox.get()()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _run(self) -> None:
        reason = EngineError("the server is shutting down")
        try:
            while not self._is_closing:
                self._turn()
                self._count_compilations()
        except Exception as error:
            logger.exception("The engine failed")
            reason = EngineError(f"the engine failed: {error}")
        with self._submitting:
            self.stopped.set_result(reason)
        self._read_inbox(wait=False)
        self._fail_all(reason)

    def _count_compilations(self) -> None:
        counted, self._num_compilations = self._num_compilations, num_compilations()
        self.metrics.compilations.inc(self._num_compilations - counted)
