"""Carry a step's updates from the engine's thread to an event loop, waking it once for all."""

import asyncio
import contextlib
import functools
from collections import deque
from typing import Any


class Mailbox:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._letters: deque[tuple[asyncio.Queue[Any], Any]] = deque()
        self._is_due = False

    def post(self, queue: asyncio.Queue[Any], letter: Any) -> None:
        self._letters.append((queue, letter))
        if not self._is_due:
            self._is_due = True
            with contextlib.suppress(RuntimeError):  # the loop has closed, and an abort is queued
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_due = False  # first, so that a letter that comes meanwhile is not left behind
        while self._letters:
            queue, letter = self._letters.popleft()
            queue.put_nowait(letter)


mailbox = functools.lru_cache(8)(Mailbox)
