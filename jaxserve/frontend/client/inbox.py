"""Carry a step's updates to their streams on an event loop, waking the loop once for all."""

import asyncio
import contextlib
import functools
from collections import deque
from collections.abc import Callable

from jaxserve.link.messages import Failure
from jaxserve.request import Update

MAX_BATCH = 64  # so that a reader that has fallen behind does not hold the loop for long


class Inbox:
    """Any thread may post. One task of the loop takes."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, num_requests: int, on_end: Callable[[], None] | None
    ) -> None:
        """`on_end` is called on the loop when the requests have finished, read or not."""
        self._loop, self._bell = loop, _bell(loop)
        self._num_unfinished, self._on_end = num_requests, on_end
        self._updates: deque[Update] = deque()
        self._error: Failure | None = None
        self._waiter = self._rung = loop.create_future()  # the newest, and the last that was rung

    def post(self, letter: Update | Failure) -> None:
        if isinstance(letter, Update):
            self._updates.append(letter)
            self._num_unfinished -= letter.finish is not None
        else:
            self._error = letter
            self._num_unfinished -= 1
        if not self._num_unfinished and self._on_end:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._on_end)
        if (waiter := self._waiter) is not self._rung:
            self._rung = waiter
            self._bell.ring(waiter)

    async def take(self) -> list[Update]:
        """An error is raised once the updates before it have been taken."""
        if self._updates:  # a reader that has fallen behind would otherwise never let others run
            await asyncio.sleep(0)
        while not self._updates:
            self._waiter = waiter = self._loop.create_future()
            # Asked only now, so that a letter that comes meanwhile cannot be missed.
            if self._error and not self._updates:
                raise self._error
            if not self._updates:
                await waiter
        return [self._updates.popleft() for _ in range(min(len(self._updates), MAX_BATCH))]


class _Bell:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._waiters: deque[asyncio.Future[None]] = deque()
        self._is_due = False

    def ring(self, waiter: asyncio.Future[None]) -> None:
        self._waiters.append(waiter)
        if not self._is_due:
            self._is_due = True
            with contextlib.suppress(RuntimeError):  # the loop has closed, and an abort is queued
                self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        self._is_due = False  # first, so that one that rings meanwhile is not left behind
        while self._waiters:
            if not (waiter := self._waiters.popleft()).done():
                waiter.set_result(None)


_bell = functools.lru_cache(8)(_Bell)
