"""Write a reply as JSON in pieces, so that a large one is never in memory whole, or holds the GIL.

A long list in a reply is lazy: its items are made while it is written.
"""

import asyncio
import itertools
import json
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any, NoReturn

ITEMS_PER_PIECE = 32  # of a lazy list, encoded in one call
BLOCK_CHARACTERS = 2**17


class Lazy:
    """A list whose items are made as it is written, `per_piece` at a time. It can be read once."""

    def __init__(self, items: Iterable[Any], per_piece: int) -> None:
        self._items, self.per_piece = iter(items), per_piece

    def __iter__(self) -> Iterator[Any]:
        return self._items


def json_list(
    items: Iterable[Any], count: int, per_piece: int = ITEMS_PER_PIECE
) -> list[Any] | Lazy:
    """The `count` items as a plain list if they fit one piece, and otherwise as a lazy one."""
    return list(items) if count <= per_piece else Lazy(items, per_piece)


class HasLazyList(TypeError):
    """A value holds a lazy list, and so cannot be encoded in one call."""


def _refuse(value: Any) -> NoReturn:
    raise HasLazyList if isinstance(value, Lazy) else TypeError(f"{type(value)} is not JSON")


class Writer(json.JSONEncoder):
    """A JSON encoder that can write lazy lists.

    It writes ASCII only, since some clients split lines at U+2028 and its like.
    """

    def __init__(self, separators: tuple[str, str] | None = None) -> None:
        super().__init__(separators=separators, check_circular=False, default=_refuse)

    async def blocks(self, value: Any) -> AsyncIterator[bytes]:
        """Yield the JSON in blocks, which are made on another thread if it has a lazy list."""
        if (text := self._at_once(value)) is not None:
            yield text.encode()
            return
        blocks = self.blocks_here(value)
        while block := await asyncio.to_thread(next, blocks, b""):
            yield block

    def blocks_here(self, value: Any) -> Iterator[bytes]:
        """Yield the JSON in blocks, which are made on the calling thread."""
        pending, length = [], 0
        for piece in self._pieces(value):
            pending.append(piece)
            if (length := length + len(piece)) >= BLOCK_CHARACTERS:
                yield "".join(pending).encode()
                pending, length = [], 0
        if length:
            yield "".join(pending).encode()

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
            yield from self._items(iter(value), value.per_piece if isinstance(value, Lazy) else 1)
            yield "]"

    def _items(self, items: Iterator[Any], per_piece: int) -> Iterator[str]:
        separator = ""
        while group := list(itertools.islice(items, per_piece)):
            yield separator
            separator = self.item_separator
            if (text := self._at_once(group)) is not None:
                yield text[1:-1]
            elif len(group) == 1:
                yield from self._pieces(group[0])
            else:
                yield from self._items(iter(group), 1)

    def _at_once(self, value: Any) -> str | None:
        """The whole JSON, or None if the value holds a lazy list."""
        try:
            return self.encode(value)
        except HasLazyList:
            return None
