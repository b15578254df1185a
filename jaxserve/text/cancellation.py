"""Stop a thread's work for a request that has timed out, or whose client has left."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextvars import ContextVar

POLL_SECONDS = 0.05

# The caller that waits for a thread's result sets this event when it stops waiting.
cancel_event: ContextVar[threading.Event | None] = ContextVar("cancel_event", default=None)


def check_wanted() -> None:
    """Raise CancelledError if the request was cancelled. Slow work calls this now and then."""
    if (event := cancel_event.get()) and event.is_set():
        raise CancelledError


def wait_for(is_ready: Callable[[float], bool]) -> None:
    """Block until `is_ready(timeout)` is true, or raise if the request is cancelled meanwhile."""
    while not is_ready(POLL_SECONDS):
        check_wanted()
