"""The prefix cache of a hybrid model's recurrent state.

A state cannot be cut back, so a prefix is of use only up to a page boundary where a copy was kept.
Copies are kept at a prompt's last boundary, where it parts from an earlier prompt, and at its
reply's newest boundary. They are cached under that page's key, after the slots' own states.
"""

from collections.abc import Callable

import numpy as np

from jaxserve.config import NO_STATE, PAGE_TOKENS, Limits
from jaxserve.core.scheduling.pages import PagePool
from jaxserve.core.scheduling.plan import Plan, StateUse
from jaxserve.core.scheduling.sequence import Sequence
from jaxserve.core.scheduling.slots import Slots

_SNAPSHOT = StateUse._fields.index("snapshot")


class Snapshots:
    def __init__(self, limits: Limits, slots: Slots) -> None:
        self._slots = slots
        self._first = limits.max_num_seqs
        self.pool = PagePool(limits.num_states - self._first)

    def num_usable(self, sequence: Sequence, num_pages: int, has: Callable[[bytes], bool]) -> int:
        """The most of its `num_pages` pages that end at a snapshot whose key `has` knows."""
        while num_pages and not has(sequence.page_key(num_pages - 1)):
            num_pages -= 1
        return num_pages

    def columns_before(self, num_pages: int) -> range:
        """The page whose key has the snapshot for a start after this many pages."""
        return range(max(num_pages - 1, 0), num_pages)

    def admit(self, sequence: Sequence, start: int, num_matched_pages: int) -> None:
        """Start a sequence from its snapshot, and choose where its prefill will take new ones.

        `start` is where `num_usable` found a snapshot, or 0.
        """
        sequence.state = NO_STATE
        if start:
            entries = self.pool.lookup([sequence.page_key(start // PAGE_TOKENS - 1)])
            self.pool.share(entries)
            sequence.state = self._first + entries[0]
        pages = {num_matched_pages, (sequence.num_prefill_tokens - 1) // PAGE_TOKENS}
        sequence.snapshots_due = sorted(n * PAGE_TOKENS for n in pages if n * PAGE_TOKENS > start)

    def prefill(self, sequence: Sequence, start: int, end: int) -> tuple[int, StateUse]:
        """Where a prefill's row must end, since it can take only one snapshot, and its states."""
        use, sequence.state = StateUse(sequence.state, sequence.slot), sequence.slot
        due = sequence.snapshots_due
        if not due or due[0] > end:
            return end, use
        position = due.pop(0)
        use = use._replace(snapshot=self._allocate(), snapshot_after=position - start)
        self._publish(sequence, use.snapshot, position)  # at once, as the prompt's pages are
        return position if due and due[0] <= end else end, use

    def decode(self, plan: Plan) -> None:
        """Give a snapshot to each decode that may come to a boundary. It may be called again."""
        slots, decodes = self._slots, plan.decodes
        if plan.decode_states is None:
            plan.decode_states = np.full((len(decodes), len(StateUse._fields)), NO_STATE, np.int32)
            plan.decode_states[:, :_SNAPSHOT] = decodes[:, None]
        snapshots, end = plan.decode_states[:, _SNAPSHOT], slots.num_planned[decodes]
        may_cross = (end + slots.slack[decodes]) // PAGE_TOKENS > (end - 1) // PAGE_TOKENS
        for row in np.flatnonzero(may_cross & (snapshots == NO_STATE)):
            snapshots[row] = self._allocate()

    def committed(self, plan: Plan, counts: np.ndarray) -> None:
        """Cache the snapshots that a step's decodes took, and release those that it held.

        counts: the tokens that each decode kept.
        """
        for prefill in plan.prefills:
            self._release(prefill.states.read, prefill.states.snapshot)
        assert plan.decode_states is not None
        snapshots = plan.decode_states[:, _SNAPSHOT]
        for row in np.flatnonzero(snapshots != NO_STATE):
            slot, snapshot = plan.decodes[row], int(snapshots[row])
            sequence, end = self._slots.sequences[slot], self._slots.num_tokens[slot] - 1
            boundary = ((end - counts[row]) // PAGE_TOKENS + 1) * PAGE_TOKENS
            if boundary <= end:
                for older in self.pool.lookup([sequence.reply_snapshot]):
                    self.pool.demote(older)
                sequence.reply_snapshot = self._publish(sequence, snapshot, boundary)
            self._release(snapshot)

    def _allocate(self) -> int:
        return self._first + self.pool.allocate() if self.pool.num_free else NO_STATE

    def _release(self, *states: int) -> None:
        self.pool.release([at - self._first for at in states if self._first <= at < NO_STATE])

    def _publish(self, sequence: Sequence, snapshot: int, position: int) -> bytes:
        """Cache a snapshot and return its key, or b"" if there was no room or that key is taken."""
        key = sequence.page_key(position // PAGE_TOKENS - 1)
        is_new = snapshot != NO_STATE and self.pool.publish(snapshot - self._first, key)
        return key if is_new else b""
