"""What both kinds of engine share: a thread, its inbox, and how it ends."""

import abc
import concurrent.futures
import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from jaxserve.errors import EngineError
from jaxserve.messages import Gauges, Listener, ModelCard, News, Order, Report
from jaxserve.runtime.warmup import num_compilations

logger = logging.getLogger(__name__)

T = TypeVar("T")
CLOSING_SECONDS = 10


class EngineThread(abc.ABC):
    """Starts when constructed. Any thread may hand it work, and close it."""

    STALL_SECONDS: float  # a step that takes longer has hung
    card: ModelCard
    shape: tuple[Any, ...]  # a model of the same shape can use the same limits and programs
    holders: list[Any]  # whatever has weights on the device

    def __init__(self, listener: Listener) -> None:
        self._listener, self._report = listener, Report()
        self._gauges: Gauges | None = None  # as last reported
        self.stopped: Future[EngineError] = Future()  # set when the thread ends, with the reason
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._submitting = threading.Lock()
        self._is_closing = False
        self._busy_since: float | None = None
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    @abc.abstractmethod
    def submit(self, orders: Sequence[Order]) -> None: ...

    def abort(self, request_ids: Sequence[int]) -> None:
        self._inbox.put(lambda: self._abort(request_ids))

    def close(self) -> None:
        """Stop the thread."""
        self._is_closing = True
        self._inbox.put(lambda: None)
        self._thread.join(0 if self.stopped.done() else CLOSING_SECONDS)
        self._stop(EngineError("the server is shutting down"))

    def release(self) -> None:
        """Close it, and free its arrays even if a traceback still refers to it."""
        self.close()
        for holder in self.holders:
            vars(holder).clear()

    def between_steps(self, work: Callable[[], T], *, is_vital: bool = False) -> Future[T]:
        """Run `work` with no step in flight. If vital work fails, so does the engine."""
        future: Future[T] = Future()

        def run() -> None:
            is_fatal = True
            try:
                if self.stopped.done():
                    raise self.stopped.result()
                self._commit_running()
                self._busy_since, is_fatal = None, is_vital
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)
                if is_fatal and not self.stopped.done():
                    raise

        self._post(run)
        return future

    def restart(self) -> None:
        """After its weights were offloaded: forget what the pools held."""
        return

    @abc.abstractmethod
    def _commit_running(self) -> None:
        """Wait for the running step, if there is one, and commit it."""

    @abc.abstractmethod
    def _turn(self) -> None:
        """Read the inbox, waiting if there is nothing else to do, and take one step."""

    @abc.abstractmethod
    def _abort(self, request_ids: Sequence[int]) -> None: ...

    @abc.abstractmethod
    def _load(self) -> tuple[int, int, float]:
        """-> the requests that run and that wait, and the share of the KV cache in use."""

    def _tell(self, request_id: int, news: News, value: Any = None) -> None:
        self._report.news.append((request_id, news, value))

    def _send_report(self) -> None:
        """Unless there is nothing new."""
        report, gauges = self._report, Gauges(*self._load(), num_compilations())
        if report.tokens or report.news or report.step_tokens or gauges != self._gauges:
            self._report, self._gauges = Report(), gauges
            report.gauges, report.time = gauges, time.monotonic()
            self._listener(report)

    def _post(self, work: Callable[[], None]) -> None:
        """`work` is sure to run, even if the thread is about to end."""
        with self._submitting:
            if self.stopped.done():
                raise self.stopped.result()
            self._inbox.put(work)

    def _read_inbox(self, *, wait: bool) -> None:
        if wait:
            self._busy_since = None
            self._inbox.get()()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()
        self._busy_since = time.monotonic()

    def _run(self) -> None:
        reason = EngineError("the server is shutting down")
        try:
            while not self._is_closing:
                self._turn()
                self._send_report()
        except Exception as error:
            logger.exception("The engine failed")
            reason = EngineError(f"the engine failed: {error}")
        self._stop(reason)

    def _watch(self) -> None:
        """If a step has hung, give the engine up and answer its requests."""
        while not concurrent.futures.wait([self.stopped], timeout=1).done:
            if (since := self._busy_since) and time.monotonic() - since > self.STALL_SECONDS:
                logger.error("A step has not returned in %g s", self.STALL_SECONDS)
                self._stop(EngineError("the engine failed: the device does not answer"))

    def _stop(self, reason: EngineError) -> None:
        with self._submitting:
            if self.stopped.done():
                return
            self._is_closing = True
            self.stopped.set_result(reason)
        self._read_inbox(wait=False)
