"""Which cached pages are copied beyond the device, and which are brought back for a sequence.

Each page is copied once it is full, so that evicting it costs nothing later. A sequence whose
prefix is stored sits out while its pages come back into the prefix cache, and then hits them as any
other does. One sequence at a time is restored.
"""

import enum
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxserve.core.scheduling.pages import PagePool
from jaxserve.core.scheduling.sequence import Sequence
from jaxserve.core.scheduling.snapshots import Snapshots
from jaxserve.core.scheduling.windows import Windows

PAGE_NANOSECONDS = 1000


class Kind(enum.IntEnum):
    """What a pool holds. No model has both of the last two."""

    WHOLE = 0
    WINDOW = 1
    SNAPSHOT = 2


class Save(NamedTuple):
    kind: Kind
    key: bytes
    # When it was last used. A later page seems older, and so goes first: it is useless alone.
    used_ns: int


class Load(NamedTuple):
    kind: Kind
    key: bytes
    page: int


class Restore(NamedTuple):
    """The pages that are on their way back, and all that are held until they have come."""

    sequence: Sequence
    loads: list[Load]
    held: dict[Kind, list[int]]
    behind: list[Sequence]  # held until it ends, since they have stored KV too


class Offloading:
    def __init__(
        self,
        pool: PagePool,
        second_cache: Snapshots | Windows | None,
        is_stored: Callable[[Kind, bytes], bool],
    ) -> None:
        self._second_cache, self._is_stored = second_cache, is_stored
        self.pools, self.second_kind = {Kind.WHOLE: pool}, Kind.WINDOW
        if second_cache:
            self.second_kind = Kind.WINDOW if isinstance(second_cache, Windows) else Kind.SNAPSHOT
            self.pools[self.second_kind] = second_cache.pool
        self.restore: Restore | None = None
        self._saves: list[Save] = []

    def save(self, sequence: Sequence, columns: range, kind: Kind = Kind.WHOLE) -> None:
        """Have some of a sequence's cached pages stored, or marked as used if they already are."""
        if _is_storable(sequence):
            self._saves += [
                Save(kind, sequence.page_key(at), sequence.admitted_ns - at * PAGE_NANOSECONDS)
                for at in columns
            ]

    def save_hits(self, sequence: Sequence, num_pages: int) -> None:
        self.save(sequence, range(num_pages))
        if self._second_cache:
            self.save(sequence, self._second_cache.columns_before(num_pages), self.second_kind)

    def take_saves(self) -> Iterator[tuple[Save, int]]:
        """The saves so far that are still cached, each with its page.

        Every plan must have been launched, since a page is cached before it is written.
        """
        saves, self._saves = self._saves, []
        return ((each, page) for each in saves for page in self.pools[each.kind].lookup([each.key]))

    def num_available(self, sequence: Sequence, most: int) -> tuple[int, int]:
        """How many of its first pages it could start after if restored, and how many match."""
        if not _is_storable(sequence):
            return 0, 0

        def is_available(kind: Kind, key: bytes) -> bool:
            return self.pools[kind].has(key) or self._is_stored(kind, key)

        keys = map(sequence.page_key, range(most))
        count = len([*itertools.takewhile(lambda key: is_available(Kind.WHOLE, key), keys)])
        if not (second := self._second_cache):
            return count, count
        return second.num_usable(
            sequence, count, lambda k: is_available(self.second_kind, k)
        ), count

    def start(self, sequence: Sequence, num_pages: int) -> bool:
        """Take the pages for a prefix of this length, and return whether there were enough."""
        columns = {Kind.WHOLE: range(num_pages)}
        if self._second_cache:
            columns[self.second_kind] = self._second_cache.columns_before(num_pages)
        keys = {kind: [*map(sequence.page_key, each)] for kind, each in columns.items()}
        cached = {
            kind: {key: page for key in keys[kind] for page in pool.lookup([key])}
            for kind, pool in self.pools.items()
        }
        for kind, pool in self.pools.items():
            num_new = len(keys[kind]) - len(cached[kind])
            if num_new + pool.count_free(cached[kind].values()) > pool.num_free:
                return False
        self.restore = restore = Restore(sequence, [], {}, [])
        for kind, pool in self.pools.items():
            pool.share(cached[kind].values())
            new = {key: pool.allocate() for key in keys[kind] if key not in cached[kind]}
            restore.loads.extend(Load(kind, key, page) for key, page in new.items())
            restore.held[kind] = [*map((cached[kind] | new).__getitem__, keys[kind])]
        return True

    def end(self, loaded: list[Load]) -> Sequence:
        """Cache the pages that have come back whole, and return the sequence that waited."""
        restore, self.restore = self.restore, None
        assert restore
        for kind, key, page in loaded:
            self.pools[kind].publish(page, key)
        for kind, pages in restore.held.items():
            self.pools[kind].release(pages)
        return restore.sequence


def _is_storable(sequence: Sequence) -> bool:
    """A page's routed experts stay on the host beside it, and are not stored."""
    return not (sequence.is_stale or sequence.request.params.return_routed_experts)
