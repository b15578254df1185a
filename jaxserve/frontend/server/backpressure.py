"""Limit the choices and the bytes that the requests in flight hold between them."""

import contextlib
from collections import Counter
from collections.abc import Hashable, Iterator

from jaxserve.errors import RequestError

MAX_HELD_BYTES = 2**30  # of bodies and decoded images


class Backpressure:
    """The totals of all requests in flight, by account. Each counts its share on a `Ticket`."""

    def __init__(self, max_queued: int) -> None:
        self.max_queued, self.num_requests = max_queued, 0
        self.choices: Counter[Hashable] = Counter()  # by key and model
        self.bytes: Counter[Hashable] = Counter()  # by key

    @property
    def num_choices(self) -> int:
        return self.choices.total()

    @property
    def num_bytes(self) -> int:
        return self.bytes.total()

    @contextlib.contextmanager
    def ticket(self, owner: bytes) -> Iterator["Ticket"]:
        ticket = Ticket(self, owner)
        self.num_requests += 1
        try:
            yield ticket
        finally:
            self.num_requests -= 1
            self.choices -= ticket.choices
            self.bytes -= ticket.bytes


class Ticket:
    """One request's share of the totals. Going over a limit raises a 429.

    Only an account with more than an even part of the limit is refused, so that one which floods
    the server does not shut the others out. Nor is an account's only request, as trying again would
    not help it.
    """

    def __init__(self, shared: Backpressure, owner: bytes) -> None:
        self._shared, self._owner = shared, owner
        self.choices: Counter[Hashable] = Counter()
        self.bytes: Counter[Hashable] = Counter()

    def hold_choices(self, count: int, model: Hashable, num_running: int) -> None:
        """`num_running` is how many choices the model runs at once, beside those in the queue."""
        shared, account = self._shared, (self._owner, model)
        if not _hold(shared.choices, self.choices, account, count, num_running + shared.max_queued):
            raise RequestError(None, f"the queue is at its limit of {shared.max_queued:,}", 429)

    def hold_bytes(self, count: int) -> None:
        if not _hold(self._shared.bytes, self.bytes, self._owner, count, MAX_HELD_BYTES):
            limit = f"{MAX_HELD_BYTES >> 20} MiB"
            raise RequestError(None, f"the requests in flight hold their limit of {limit}", 429)


def _hold(
    totals: Counter[Hashable], held: Counter[Hashable], account: Hashable, count: int, limit: int
) -> bool:
    """Add `count` to a request's and its account's totals, and return whether that was allowed."""
    if not count:
        return True
    is_over = totals.total() + count > limit and totals[account] > held[account]
    if is_over and totals[account] + count > limit // len(totals):
        return False
    totals[account] += count
    held[account] += count
    return True
