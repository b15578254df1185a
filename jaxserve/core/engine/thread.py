"""The thread that both kinds of engine run on, with its inbox and its watchdog."""

import abc
import concurrent.futures
import dataclasses
import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from jaxserve.core.loading.offloader import Offloader
from jaxserve.core.runtime.compiling.warmup import num_compilations
from jaxserve.errors import EngineError, ShuttingDown
from jaxserve.link.messages import (
    CoreEvent,
    CoreOutput,
    CoreRequest,
    Gauges,
    Listener,
    ModelCard,
    ignore_output,
)
from jaxserve.ops.jax_settings import default_jax_settings
from jaxserve.request import PoolingRequest, Request

logger = logging.getLogger(__name__)

T = TypeVar("T")
CLOSING_SECONDS = 10
PROBE_ID = -1  # no client's request has it


class EngineThread(abc.ABC):
    """An engine's loop on a thread of its own, which starts when this is constructed.

    Any thread may hand it work, and close it.
    """

    STALL_SECONDS: float  # a step that takes longer has hung

    def __init__(self, card: ModelCard, offloader: Offloader) -> None:
        self.card, self.offloader = card, offloader
        self.listener: Listener = ignore_output
        self.is_sleeping = False
        self._output = CoreOutput()
        self._gauges: Gauges | None = None  # as last sent
        self.stopped: Future[EngineError] = Future()  # set when the thread ends, with the reason
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._submitting = threading.Lock()
        self._is_closing = False
        self._busy_since: float | None = None
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()
        threading.Thread(target=self._run_watchdog, name="watchdog", daemon=True).start()

    @abc.abstractmethod
    def submit(self, requests: Sequence[CoreRequest]) -> None: ...

    @abc.abstractmethod
    def _probe(self, token_id: int) -> Request | PoolingRequest:
        """The smallest request that runs the whole model."""

    def answer_probe(self) -> None:
        """Run one request as a check of the model, and raise its error if it fails."""
        answered: Future[Any] = Future()

        def listen(output: CoreOutput) -> None:
            failures = [value for _, event, value in output.events if event is CoreEvent.FAILED]
            has_ended = output.tokens or any(
                event is CoreEvent.READ_OUT for _, event, _ in output.events
            )
            if failures or has_ended:
                self.listener = ignore_output
                answered.set_result(failures)

        def forget_probe() -> None:
            self.clear_cache()
            self._output = CoreOutput()

        self.listener = listen
        self.submit([(PROBE_ID, self._probe(self.card.checkpoint.arch.vocab_size // 2))])
        concurrent.futures.wait([answered, self.stopped], return_when="FIRST_COMPLETED")
        for failure in answered.result() if answered.done() else ():
            raise failure
        self.between_steps(forget_probe).result()
        self.card = dataclasses.replace(self.card, num_compilations=num_compilations())

    def abort(self, request_ids: Sequence[int]) -> None:
        self._post(lambda: self._abort(request_ids))

    def close(self) -> None:
        """Stop the thread."""
        self._is_closing = True
        self._post(lambda: None)
        self._thread.join(0 if self.stopped.done() else CLOSING_SECONDS)
        self.stop(ShuttingDown())

    def release(self) -> None:
        """Close it, and free its arrays even if a traceback still refers to it."""
        self.close()
        for holder in self.offloader.holders:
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
            except BaseException as error:
                is_usual = isinstance(error, Exception)
                future.set_exception(error if is_usual else EngineError(repr(error)))
                if (is_fatal or not is_usual) and not self.stopped.done():
                    raise

        with self._submitting:  # so that `stop` cannot miss it, and the future is always set
            if self.stopped.done():
                raise self.stopped.result()
            self._post(run)
        return future

    def clear_cache(self) -> None:
        """Give up all KV, for when the pools lose their contents."""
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
    def _occupancy(self) -> tuple[int, int, float]:
        """The numbers of running and of waiting requests, and the share of the KV cache in use."""

    def _emit(self, request_id: int, event: CoreEvent, value: Any = None) -> None:
        self._output.events.append((request_id, event, value))

    def _send_output(self) -> None:
        """Hand the listener the core output that has built up, unless there is nothing new."""
        output, gauges = self._output, Gauges(*self._occupancy(), num_compilations())
        if output.tokens or output.events or output.step_tokens or gauges != self._gauges:
            self._output, self._gauges = CoreOutput(), gauges
            output.gauges, output.time = gauges, time.monotonic()
            self.listener(output)

    def _post(self, work: Callable[[], None]) -> None:
        """Queue work for the engine's thread. It may never run if the thread has ended."""
        self._inbox.put(work)

    def _read_inbox(self, *, wait: bool) -> None:
        if wait:
            self._busy_since = None
            self._inbox.get()()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()
        self._busy_since = time.monotonic()

    @default_jax_settings()
    def _run(self) -> None:
        reason: EngineError = ShuttingDown()
        try:
            while not self._is_closing:
                self._turn()
                self._send_output()
        except BaseException as error:  # a panic in Rust is not an Exception
            logger.exception("The engine failed")
            reason = EngineError(f"the engine failed: {error}")
        self.stop(reason)

    def _run_watchdog(self) -> None:
        """Stop the engine if a step has hung, so that its requests are answered."""
        while not concurrent.futures.wait([self.stopped], timeout=1).done:
            if (since := self._busy_since) and time.monotonic() - since > self.STALL_SECONDS:
                logger.error("A step has not returned in %g s", self.STALL_SECONDS)
                self.stop(EngineError("the engine failed: the device does not answer"))

    def stop(self, reason: EngineError) -> None:
        """Give unfinished requests this error, even if a step hangs."""
        with self._submitting:
            if self.stopped.done():
                return
            self._is_closing = True
            self.stopped.set_result(reason)
        self._read_inbox(wait=False)
