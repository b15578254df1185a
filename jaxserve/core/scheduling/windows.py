"""The pages of layers with a sliding window. A sequence holds only those that it can still see.

These *window pages* have a pool of their own, and the same keys as the *whole pages* of the layers
that see everything. A prefix is of use up to a boundary only if the window before that boundary is
cached as well.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxserve.config import PAGE_TOKENS, Limits, pages_for
from jaxserve.core.scheduling.pages import PagePool
from jaxserve.core.scheduling.sequence import Sequence
from jaxserve.core.scheduling.slots import Slots

RESERVED_CHUNK = 128  # tokens of a prefill's step; a longer one takes pages that happen to be free
REWRITTEN_PAGES = 2  # of a prompt's end, which its template may render differently next turn


class Windows:
    def __init__(self, limits: Limits, slots: Slots) -> None:
        self.pool = PagePool(limits.num_window_pages)
        self.pages: dict[int, list[int]] = {}  # by slot, from its column `first` on
        self.first = np.zeros(limits.max_num_seqs, np.intp)
        self.new_entries: dict[tuple[int, int], int] = {}  # that the device lacks, by slot, column
        self._slots, self._width = slots, limits.sliding_window
        self._span = min(limits.window_span, pages_for(self._width + RESERVED_CHUNK) + 2)
        self._marks: dict[int, tuple[int, int]] = {}  # where a later prompt may want to start

    def num_usable(self, sequence: Sequence, num_pages: int, has: Callable[[bytes], bool]) -> int:
        """The most of its `num_pages` whole pages that end at a window whose keys `has` knows."""
        column = num_pages
        while column > self._oldest(num_pages * PAGE_TOKENS):
            column -= 1
            if not has(sequence.page_key(column)):
                num_pages = column
        return num_pages

    def columns_before(self, num_pages: int) -> range:
        """The window pages that a sequence needs, to start after this many whole pages."""
        return range(self._oldest(num_pages * PAGE_TOKENS), num_pages)

    def is_worth_keeping(self, slot: int, column: int) -> bool:
        """Whether a page lies in a window at which a later prompt may want to start."""
        reach = pages_for(self._width) + 1 + REWRITTEN_PAGES
        return any(0 < mark - column <= reach for mark in self._marks[slot])

    def has_room(self, sequence: Sequence, start: int, prefilling: list[Sequence]) -> bool:
        """Whether there are pages for its prefill from `start`.

        The prefills under way must still fit, and a page for each other sequence.
        """
        hits, num_new = self._hits(sequence, start), pages_for(len(sequence.token_ids) - start)
        needed = min(num_new, self._span - len(hits)) + self.pool.count_free(hits)
        for other in prefilling:
            last = min(len(other.pages), self.first[other.slot] + self._span)
            needed += max(last - self._end(other.slot), 0)
        return needed + len(self.pages) <= self.pool.num_free

    def admit(self, sequence: Sequence, start: int, num_matched_pages: int) -> None:
        """Give a new sequence the cached window before `start`, which `num_usable` found, or 0."""
        slot, hits = sequence.slot, self._hits(sequence, start)
        self.pool.share(hits)
        self.pages[slot], self.first[slot] = [], self._oldest(start)
        self._marks[slot] = num_matched_pages, len(sequence.pages)
        self._add(slot, hits)

    def cover(self, slot: int, num_tokens: int) -> int:
        """Add free pages for a slot's first `num_tokens`, and return how many tokens have one."""
        count = min(pages_for(num_tokens) - self._end(slot), self.pool.num_free)
        self._add(slot, [self.pool.allocate() for _ in range(count)])
        return min(num_tokens, self._end(slot) * PAGE_TOKENS)

    def slide(self) -> None:
        """Release the pages that have left each sequence's window, before a step is planned.

        Steps run in order, so the next may reuse what the last one reads. Most of what a long
        sequence leaves behind is evicted first, or it would flush the cache.
        """
        running = self._slots.running
        oldest = self._oldest(self._slots.num_planned[running])
        for row in (oldest > self.first[running]).nonzero()[0].tolist():
            slot = int(running[row])
            columns, pages = range(self.first[slot], oldest[row]), self.pages[slot]
            self.pool.release(dropped := pages[: len(columns)])
            self.pages[slot], self.first[slot] = pages[len(columns) :], columns.stop
            for column, page in zip(columns, dropped, strict=True):
                if not self.is_worth_keeping(slot, column):
                    self.pool.demote(page)

    def publish(self, sequence: Sequence, column: int) -> None:
        if (index := column - self.first[sequence.slot]) >= 0:
            self.pool.publish(self.pages[sequence.slot][index], sequence.page_key(column))

    def cut(self, slot: int, num_columns: int) -> None:
        """Release a slot's pages after its first `num_columns` columns."""
        pages, num_kept = self.pages[slot], max(num_columns - self.first[slot], 0)
        self.pool.release(pages[num_kept:])
        del pages[num_kept:]
        if not num_columns:
            del self.pages[slot]

    def new_table_entries(self) -> np.ndarray:
        """Take the entries that the device's page table lacks, i32[3, n]: slot, column, page."""
        entries, self.new_entries = self.new_entries, {}
        return np.array([(*at, page) for at, page in entries.items()], np.int32).reshape(-1, 3).T

    def _oldest(self, position: Any) -> Any:
        """The first column that a token at that position sees."""
        return np.maximum(position + 1 - self._width, 0) // PAGE_TOKENS

    def _end(self, slot: int) -> int:
        return int(self.first[slot]) + len(self.pages[slot])

    def _hits(self, sequence: Sequence, start: int) -> list[int]:
        return self.pool.lookup(map(sequence.page_key, self.columns_before(start // PAGE_TOKENS)))

    def _add(self, slot: int, pages: list[int]) -> None:
        self.new_entries |= {(slot, at): page for at, page in enumerate(pages, self._end(slot))}
        self.pages[slot] += pages
