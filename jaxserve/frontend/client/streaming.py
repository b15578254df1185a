"""The client of a model that generates. It turns each step's tokens into streams of updates.

`GenerationClient` reads the core's outputs and posts updates to each stream's `Inbox`, from which
an event loop takes them. `collect` merges a stream into whole replies.
"""

import asyncio
import contextlib
import functools
import logging
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxserve.config import MAX_LOGPROBS
from jaxserve.errors import INTERNAL, EngineError, log_without_text
from jaxserve.frontend.client.base import Client, current_caller
from jaxserve.frontend.metrics import RequestClock
from jaxserve.link.messages import (
    CoreEvent,
    CoreLink,
    CoreOutput,
    Failure,
    Logprobs,
    ModelCard,
    Tokens,
)
from jaxserve.request import NO_LOGPROBS, Request, StopCause, TokenLogprobs, Update
from jaxserve.text.output_processor import OutputProcessor
from jaxserve.text.settings import TextSettings

logger = logging.getLogger(__name__)

# Gets a request's updates, and must be quick. Nothing follows an error or a finish.
UpdateListener = Callable[[Update | Failure], None]
MERGED_UPDATES = 128  # `collect` merges this many at a time, to save memory
MAX_BATCH = 64  # so that a reader that has fallen behind does not hold the loop for long
_CAUSES = tuple(StopCause)


@dataclass(slots=True)
class _Entry:
    request: Request
    listener: UpdateListener
    processor: OutputProcessor
    clock: RequestClock
    is_first: bool = True
    has_failed: bool = False  # in this client, so the core may still send tokens
    num_cached_tokens: int = 0
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    num_prompt_logprobs: int = 0
    routed_experts: np.ndarray | None = None

    def fail(self, error: EngineError) -> None:
        self.listener(error)


class GenerationClient(Client[_Entry]):
    """Submits requests to the core, and turns the tokens that come back into `Update`s."""

    def __init__(self, core: CoreLink, card: ModelCard, text: TextSettings) -> None:
        self.text, self.tokenizer = text, text.tokenizer
        self._num_aborting = 0
        super().__init__(core, card)

    async def batches(
        self, requests: Sequence[Request], on_end: Callable[[], None] | None = None
    ) -> AsyncGenerator[list[Update], None]:
        """Run the requests, and yield all the updates that have come since the reader last asked.

        Closing or cancelling the generator aborts what is unfinished. `on_end` is called when the
        engine is done with the requests, which a slow reader does not delay.
        """
        num_unfinished = len(requests)
        inbox = Inbox(asyncio.get_running_loop(), num_unfinished, on_end)
        request_ids = self.submit(requests, inbox.post)
        try:
            while num_unfinished:
                batch = await inbox.take()
                num_unfinished -= sum(update.finish is not None for update in batch)
                yield batch
        finally:
            if num_unfinished:
                self.abort(request_ids)

    def submit(self, requests: Sequence[Request], listener: UpdateListener) -> list[int]:
        """Queue the requests together, and return their ids."""
        entries = [
            _Entry(
                request,
                listener,
                OutputProcessor(self.tokenizer, request),
                RequestClock(self.metrics, request, current_caller.get().label),
            )
            for request in requests
        ]
        request_ids = self._submit(entries, requests)
        if self._num_aborting:
            self.abort(request_ids)
        return request_ids

    @contextlib.contextmanager
    def aborting(self) -> Iterator[None]:
        """End all requests, and those submitted inside the block, with what they have so far."""
        self._num_aborting += 1
        try:
            self.abort([*self._entries])
            yield
        finally:
            self._num_aborting -= 1

    def abort(self, request_ids: Iterable[int]) -> None:
        """Abort the requests that have not finished."""
        if unfinished := [each for each in request_ids if each in self._entries]:
            self.core.abort(unfinished)

    def receive(self, output: CoreOutput) -> None:
        self.metrics.count_output(output)
        for request_id, event, value in output.events:
            if entry := self._entries.get(request_id):
                self._read_event(request_id, entry, event, value, output.time)
        if output.tokens:
            self._read_tokens(output.tokens, output.time)

    def _read_event(
        self, request_id: int, entry: _Entry, event: CoreEvent, value: Any, now: float
    ) -> None:
        if event is CoreEvent.ADMITTED:
            entry.num_cached_tokens = value[0]
            entry.clock.admitted(*value)
        elif event is CoreEvent.PROMPT_SCORED:
            request, first = entry.request, 1 + entry.num_prompt_logprobs
            token_ids = request.prompt_ids[first : first + len(value.rank)]
            entry.prompt_logprobs.append(
                _token_logprobs(token_ids, _lines(value), request.params.prompt_logprobs)
            )
            entry.num_prompt_logprobs += len(token_ids)
        elif event is CoreEvent.PROMPT_READ:
            self._update(request_id, entry, [], StopCause.NONE, NO_LOGPROBS, now)
        elif event is CoreEvent.ROUTED:
            entry.routed_experts = value
        elif event is CoreEvent.ABORTED and self._num_aborting and not entry.has_failed:
            self._update(request_id, entry, [], StopCause.ABORT, NO_LOGPROBS, now)
        else:
            del self._entries[request_id]
            if not entry.has_failed:
                entry.clock.ended("abort" if event is CoreEvent.ABORTED else "error")
                if event is CoreEvent.FAILED:
                    entry.listener(value)

    def _read_tokens(self, tokens: Tokens, now: float) -> None:
        lines, entries = _lines(tokens.logprobs) if tokens.logprobs else None, self._entries
        self.metrics.generation_tokens.inc(sum(tokens.counts))
        for request_id, ids, count, cause in zip(*tokens[:4], strict=True):
            if count and (entry := entries.get(request_id)):  # none is left if the core has stopped
                token_ids, num_top = ids[:count], entry.request.params.logprobs
                logprobs = NO_LOGPROBS
                if num_top is not None and lines is not None:
                    logprobs, lines = _token_logprobs(token_ids, lines, num_top), lines[count:]
                self._update(
                    request_id,
                    entry,
                    token_ids,
                    _CAUSES[cause],
                    logprobs,
                    now,
                    tokens.weight_version,
                )

    def _update(
        self,
        request_id: int,
        entry: _Entry,
        token_ids: list[int],
        cause: StopCause,
        logprobs: TokenLogprobs,
        now: float,
        weight_version: int = 0,
    ) -> None:
        if entry.has_failed:
            return
        try:
            update = entry.processor.read(token_ids, cause, weight_version)
        except Exception as error:
            log_without_text(logger, "Reading a reply failed", error)
            entry.has_failed = True
            entry.clock.ended("error")
            entry.listener(EngineError(INTERNAL))
            self.core.abort([request_id])
            return
        if cause is not StopCause.ABORT:
            entry.clock.produced(len(token_ids), now)
        if update.finish:
            self._entries.pop(request_id, None)
            entry.clock.ended(update.finish.finish_reason)
            update = replace(update, routed_experts=entry.routed_experts)
        if entry.is_first:
            cached, prompt = entry.num_cached_tokens, TokenLogprobs.joined(entry.prompt_logprobs)
            entry.is_first, entry.prompt_logprobs = False, []
            update = replace(
                update, is_first=True, num_cached_tokens=cached, prompt_logprobs=prompt
            )
        entry.listener(
            replace(update, logprobs=logprobs) if logprobs is not NO_LOGPROBS else update
        )


def _lines(logprobs: Logprobs) -> np.ndarray:
    """Lay logprobs out as `TokenLogprobs` does, with every alternative and no token id yet."""
    top = TokenLogprobs.FIRST_TOP
    lines = np.empty((len(logprobs.rank), top + 2 * MAX_LOGPROBS), np.int32)
    floats = lines.view(np.float32)
    floats[:, 1], lines[:, 2], lines[:, 3] = logprobs.logprob, logprobs.rank, logprobs.is_forced
    lines[:, top::2], floats[:, top + 1 :: 2] = logprobs.top_ids, logprobs.top_logprobs
    return lines


def _token_logprobs(
    token_ids: Sequence[int], lines: np.ndarray, num_top: int | None
) -> TokenLogprobs:
    """The logprobs of these tokens, whose lines come first in `lines`."""
    kept = lines[: len(token_ids), : TokenLogprobs.FIRST_TOP + 2 * (num_top or 0)].copy()
    kept[:, 0] = token_ids
    return TokenLogprobs(kept)


async def collect(batches: AsyncIterable[list[Update]]) -> list[Update]:
    """Merge a stream into one update for each request, in the order of their indices."""
    recent: dict[Request, list[Update]] = defaultdict(list)
    earlier: dict[Request, list[Update]] = defaultdict(list)  # merged, and so much smaller
    whole = []
    async for batch in batches:
        for update in batch:
            recent[request := update.request].append(update)
            if update.finish:
                whole.append(merge(earlier.pop(request, []) + recent.pop(request)))
            elif len(recent[request]) == MERGED_UPDATES:
                earlier[request].append(merge(recent.pop(request)))
    return sorted(whole, key=lambda update: update.request.index)


def merge(updates: Sequence[Update]) -> Update:
    """Merge one request's consecutive updates into one."""
    return replace(
        updates[0],
        token_ids=[token_id for update in updates for token_id in update.token_ids],
        text="".join(update.text for update in updates),
        reasoning="".join(update.reasoning for update in updates),
        num_reasoning_tokens=sum(update.num_reasoning_tokens for update in updates),
        logprobs=TokenLogprobs.joined(update.logprobs for update in updates),
        finish=updates[-1].finish,
        weight_versions=[version for update in updates for version in update.weight_versions],
        routed_experts=updates[-1].routed_experts,
    )


class Inbox:
    """The queue of one stream's updates. Any thread may post, and one task of the loop takes."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, num_requests: int, on_end: Callable[[], None] | None
    ) -> None:
        """`on_end` is called on the loop when the requests have finished, read or not."""
        self._loop, self._waker = loop, _waker_of(loop)
        self._num_unfinished, self._on_end = num_requests, on_end
        self._updates: deque[Update] = deque()
        self._error: Failure | None = None
        self._waiter = self._woken = loop.create_future()  # the newest, and the last one woken

    def post(self, update_or_error: Update | Failure) -> None:
        if isinstance(update_or_error, Update):
            self._updates.append(update_or_error)
            self._num_unfinished -= update_or_error.finish is not None
        else:
            self._error = update_or_error
            self._num_unfinished -= 1
        if not self._num_unfinished and self._on_end:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._on_end)
        if (waiter := self._waiter) is not self._woken:
            self._woken = waiter
            self._waker.wake(waiter)

    async def take(self) -> list[Update]:
        """Wait for updates and return them. An error is raised after the updates before it."""
        if self._updates:  # a reader that has fallen behind would otherwise never let others run
            await asyncio.sleep(0)
        while not self._updates:
            self._waiter = waiter = self._loop.create_future()
            # Checked only now, so that a post that comes meanwhile cannot be missed.
            if self._error and not self._updates:
                raise self._error
            if not self._updates:
                await waiter
        return [self._updates.popleft() for _ in range(min(len(self._updates), MAX_BATCH))]


class _LoopWaker:
    """Wakes waiting streams from any thread, with one call into their loop for a whole step."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._waiters: deque[asyncio.Future[None]] = deque()
        self._is_scheduled = False

    def wake(self, waiter: asyncio.Future[None]) -> None:
        self._waiters.append(waiter)
        if not self._is_scheduled:
            self._is_scheduled = True
            with contextlib.suppress(RuntimeError):  # the loop has closed, and an abort is queued
                self._loop.call_soon_threadsafe(self._wake_all)

    def _wake_all(self) -> None:
        self._is_scheduled = False  # first, so that a waiter added meanwhile is not left behind
        while self._waiters:
            if not (waiter := self._waiters.popleft()).done():
                waiter.set_result(None)


_waker_of = functools.lru_cache(8)(_LoopWaker)
