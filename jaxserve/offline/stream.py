"""Carry a streamed reply from the `LLM`'s own loop to a plain or an async reader."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from concurrent.futures import Future
from typing import Any, Self

from jaxserve.offline.outputs import RequestOutput

# The pieces form a linked list of futures. Each gets a piece and the next link, or None at the
# end, or an error.
Link = Future[Any]


class Stream:
    """The outputs of `LLM.stream`, to be read with `for` or `async for`.

    Leaving the loop, or dropping the stream, cancels the request. Pieces are buffered, so a slow
    reader holds up neither the engine nor a weight update.
    """

    def __init__(
        self,
        pieces: AsyncGenerator[RequestOutput, None],
        loop: asyncio.AbstractEventLoop,
        owner: object,
    ) -> None:
        """`owner` is kept alive for as long as the stream is."""
        self._link: Link | None = _new_link()
        self._owner = owner
        self._feeding = asyncio.run_coroutine_threadsafe(_feed(pieces, self._link), loop)

    def __iter__(self) -> Iterator[RequestOutput]:
        with self:
            while piece := next(self, None):
                yield piece

    def __next__(self) -> RequestOutput:
        if not (self._link and (piece_and_link := self._link.result())):
            raise StopIteration
        piece, self._link = piece_and_link
        return piece

    async def __aiter__(self) -> AsyncIterator[RequestOutput]:
        with self:
            while piece := await anext(self, None):
                yield piece

    async def __anext__(self) -> RequestOutput:
        if self._link:
            await asyncio.wrap_future(self._link)
        if piece := next(self, None):
            return piece
        raise StopAsyncIteration

    def close(self) -> None:
        self._link = None
        with contextlib.suppress(RuntimeError):  # the LLM has closed
            self._feeding.cancel()

    async def aclose(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()


def _new_link() -> Link:
    link: Link = Future()
    link.set_running_or_notify_cancel()  # so that a reader that is cancelled cannot cancel it
    return link


async def _feed(pieces: AsyncGenerator[RequestOutput, None], link: Link) -> None:
    try:
        async with contextlib.aclosing(pieces):
            async for piece in pieces:
                link.set_result((piece, link := _new_link()))
    except Exception as error:
        link.set_exception(error)
    finally:
        if not link.done():
            link.set_result(None)
