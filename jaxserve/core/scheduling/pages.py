"""The pool of KV pages, which is also the prefix cache."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike


def page_key(parent_key: bytes, token_ids: ArrayLike) -> bytes:
    """The cache key of a full page: a hash of its tokens and all before them.

    The hash is cryptographic, because a collision would give a wrong answer.
    """
    content = parent_key + np.asarray(token_ids, np.int32).tobytes()
    return hashlib.blake2b(content, digest_size=16).digest()


class PagePool:
    """Allocates pages, counts their holders, and finds cached ones by key.

    A page that no request holds counts as free, and keeps its contents until it is needed.
    """

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self.mirrored: set[int] = set()  # full pages that hold a draft model's KV as well
        self._holders = [0] * num_pages
        self._blank = list(reversed(range(num_pages)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached, least recently used first
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    def count_free(self, pages: Iterable[int]) -> int:
        return sum(not self._holders[page] for page in pages)

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_by_key[self._key_by_page.pop(page)]
        self._holders[page] = 1
        self.mirrored.discard(page)
        return page

    def has(self, key: bytes) -> bool:
        return key in self._page_by_key

    def lookup(self, keys: Iterable[bytes]) -> list[int]:
        """The cached pages for the longest leading run of `keys`."""
        pages = []
        for key in keys:
            if key not in self._page_by_key:
                break
            pages.append(self._page_by_key[key])
        return pages

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] += 1

    def publish(self, page: int, key: bytes) -> bool:
        """Cache a full page under `key`, unless another has it. Returns whether it is cached."""
        if self._page_by_key.setdefault(key, page) == page:
            self._key_by_page[page] = key
        return page in self._key_by_page

    def clear(self) -> None:
        """Empty the cache. Pages that are in use stay with their holders."""
        self._blank += self._idle
        for record in (self._idle, self._page_by_key, self._key_by_page):
            record.clear()

    def demote(self, page: int) -> None:
        """Make the page the next to be evicted, if no request holds it."""
        if page in self._idle:
            self._idle.move_to_end(page, last=False)

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # a prefix's end is evicted first: it is useless on its own
            assert self._holders[page] > 0
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._key_by_page:
                self._idle[page] = None
            else:
                self._blank.append(page)
