"""Stop a thread's work for a request that has timed out, or whose client has left."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextvars import ContextVar

POLL_SECONDS = 0.05

# Whoever waits for a thread's result sets this event on giving up.
given_up: ContextVar[threading.Event | None] = ContextVar("given_up", default=None)


def check_wanted() -> None:
    """Work that may take long calls this now and then."""
    if (event := given_up.get()) and event.is_set():
        raise CancelledError


def wait_for(is_ready: Callable[[float], bool]) -> None:
    """`is_ready` waits for up to the seconds that it is given."""
    while not is_ready(POLL_SECONDS):
        check_wanted()
