"""Write a reply as JSON in pieces, so that a large one is never in memory whole, or holds the GIL.

A long list in a reply is `Lazy`: its items are made while it is written.
"""

import asyncio
import itertools
import json
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any, NoReturn

RUN = 32  # items that are written at a time
BLOCK_CHARACTERS = 2**17


class Lazy:
    """A list that can be read once."""

    def __init__(self, items: Iterable[Any], run: int) -> None:
        self._items, self.run = iter(items), run

    def __iter__(self) -> Iterator[Any]:
        return self._items


def listed(items: Iterable[Any], count: int, run: int = RUN) -> list[Any] | Lazy:
    """`count` is the number of items."""
    return list(items) if count <= run else Lazy(items, run)


class HasLazyList(TypeError):
    """A value cannot be written in one call."""


def _refuse(value: Any) -> NoReturn:
    raise HasLazyList if isinstance(value, Lazy) else TypeError(f"{type(value)} is not JSON")


class Writer(json.JSONEncoder):
    """ASCII only, since some clients split lines at U+2028 and its like."""

    def __init__(self, separators: tuple[str, str] | None = None) -> None:
        super().__init__(separators=separators, check_circular=False, default=_refuse)

    async def blocks(self, value: Any) -> AsyncIterator[bytes]:
        """With a lazy list in it, each is made on another thread."""
        if (text := self._at_once(value)) is not None:
            yield text.encode()
            return
        blocks = self.blocks_here(value)
        while block := await asyncio.to_thread(next, blocks, b""):
            yield block

    def blocks_here(self, value: Any) -> Iterator[bytes]:
        held, length = [], 0
        for piece in self._pieces(value):
            held.append(piece)
            if (length := length + len(piece)) >= BLOCK_CHARACTERS:
                yield "".join(held).encode()
                held, length = [], 0
        if length:
            yield "".join(held).encode()

    def _pieces(self, value: Any) -> Iterator[str]:
        if (text := self._at_once(value)) is not None:
            yield text
        elif isinstance(value, dict):
            for index, (name, item) in enumerate(value.items()):
                yield (
                    (self.item_separator if index else "{") + self.encode(name) + self.key_separator
                )
                yield from self._pieces(item)
            yield "}"
        else:
            yield "["
            yield from self._items(iter(value), value.run if isinstance(value, Lazy) else 1)
            yield "]"

    def _items(self, items: Iterator[Any], run: int) -> Iterator[str]:
        separator = ""
        while own := list(itertools.islice(items, run)):
            yield separator
            separator = self.item_separator
            if (text := self._at_once(own)) is not None:
                yield text[1:-1]
            elif len(own) == 1:
                yield from self._pieces(own[0])
            else:
                yield from self._items(iter(own), 1)

    def _at_once(self, value: Any) -> str | None:
        try:
            return self.encode(value)
        except HasLazyList:
            return None
