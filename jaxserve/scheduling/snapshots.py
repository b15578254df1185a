"""The prefix cache of a hybrid model's recurrent state.

A state cannot be cut back, so a prefix is of use only up to a page boundary where a copy was kept.
Copies are kept at a prompt's last boundary, where it parts from an earlier prompt, and at its
reply's newest boundary. They are named by that page's key, and lie after the slots' own states.
"""

from typing import NamedTuple

from jaxserve.config import NO_STATE, PAGE_TOKENS, Limits
from jaxserve.scheduling.pages import PagePool
from jaxserve.scheduling.sequence import Sequence


class StateUse(NamedTuple):
    """Which recurrent states a row reads and writes."""

    read: int = NO_STATE
    write: int = NO_STATE
    snapshot: int = NO_STATE
    snapshot_after: int = 0  # tokens of the row


class Snapshots:
    def __init__(self, limits: Limits) -> None:
        self._first = limits.max_num_seqs
        self.pool = PagePool(limits.num_states - self._first)

    def num_usable(self, sequence: Sequence, num_pages: int) -> int:
        """How many of its cached pages end at a snapshot."""
        while num_pages and not self.pool.lookup([sequence.page_key(num_pages - 1)]):
            num_pages -= 1
        return num_pages

    def admit(self, sequence: Sequence, num_matched_pages: int) -> None:
        """It starts at `num_planned`, where `num_usable` found a snapshot, or at 0."""
        start = sequence.num_planned
        sequence.state = NO_STATE
        if start:
            entries = self.pool.lookup([sequence.page_key(start // PAGE_TOKENS - 1)])
            self.pool.share(entries)
            sequence.state = self._first + entries[0]
        pages = {num_matched_pages, (sequence.num_prefill_tokens - 1) // PAGE_TOKENS}
        sequence.snapshots_due = sorted(n * PAGE_TOKENS for n in pages if n * PAGE_TOKENS > start)

    def prefill(self, sequence: Sequence, start: int, end: int) -> tuple[int, StateUse]:
        """-> where the row must end, since it can take one snapshot, and its states."""
        use, sequence.state = StateUse(sequence.state, sequence.slot), sequence.slot
        due = sequence.snapshots_due
        if not due or due[0] > end:
            return end, use
        position = due.pop(0)
        use = self._with_snapshot(use, position - start)
        self._publish(sequence, use, position)  # at once, as the prompt's pages are
        return position if due and due[0] <= end else end, use

    def decode(self, use: StateUse, start: int, max_tokens: int) -> StateUse:
        """With a snapshot if a row that keeps `max_tokens` would come to a boundary."""
        to_boundary = PAGE_TOKENS - start % PAGE_TOKENS
        is_wanted = use.snapshot == NO_STATE and to_boundary <= max_tokens
        return self._with_snapshot(use, to_boundary) if is_wanted else use

    def landed(self, sequence: Sequence, use: StateUse, start: int, is_decode: bool) -> None:
        position = start + use.snapshot_after
        if is_decode and use.snapshot != NO_STATE and position < len(sequence.token_ids):
            self.pool.demote(sequence.reply_snapshot)
            sequence.reply_snapshot = self._publish(sequence, use, position)
        held = (index for index in (use.read, use.snapshot) if self._first <= index < NO_STATE)
        self.pool.release([index - self._first for index in held])

    def _with_snapshot(self, use: StateUse, after: int) -> StateUse:
        if not self.pool.num_free:
            return use
        return use._replace(snapshot=self._first + self.pool.allocate(), snapshot_after=after)

    def _publish(self, sequence: Sequence, use: StateUse, position: int) -> bytes:
        """-> its key, unless there was no room or another request's copy has that name."""
        key = sequence.page_key(position // PAGE_TOKENS - 1)
        is_new = use.snapshot != NO_STATE and self.pool.publish(use.snapshot - self._first, key)
        return key if is_new else b""
