"""Limit the choices and the bytes that the requests in flight hold between them."""

import contextlib
from collections.abc import Iterator

from jaxserve.errors import RequestError

MAX_HELD_BYTES = 2**30  # of bodies and decoded images


class Backpressure:
    """The totals of all requests in flight. Each request counts its share on a `Ticket`."""

    def __init__(self, max_queued: int) -> None:
        self.max_queued = max_queued
        self.num_requests = self.num_choices = self.num_bytes = 0

    @contextlib.contextmanager
    def ticket(self, num_running: int) -> Iterator["Ticket"]:
        ticket = Ticket(self, num_running)
        self.num_requests += 1
        try:
            yield ticket
        finally:
            self.num_requests -= 1
            self.num_choices -= ticket.num_choices
            self.num_bytes -= ticket.num_bytes


class Ticket:
    """One request's share of the totals. Going over a limit raises a 429.

    A request that is alone is never refused, since trying again would not help it.
    """

    def __init__(self, shared: Backpressure, num_running: int) -> None:
        self.num_choices = self.num_bytes = 0
        self._shared, self._num_running = shared, num_running

    def hold_choices(self, count: int) -> None:
        shared = self._shared
        is_over = shared.num_choices + count > self._num_running + shared.max_queued
        if count and is_over and shared.num_choices > self.num_choices:
            raise RequestError(None, f"the queue is at its limit of {shared.max_queued:,}", 429)
        self.num_choices += count
        shared.num_choices += count

    def hold_bytes(self, count: int) -> None:
        shared = self._shared
        if (
            count
            and shared.num_bytes + count > MAX_HELD_BYTES
            and shared.num_bytes > self.num_bytes
        ):
            limit = f"{MAX_HELD_BYTES >> 20} MiB"
            raise RequestError(None, f"the requests in flight hold their limit of {limit}", 429)
        self.num_bytes += count
        shared.num_bytes += count
