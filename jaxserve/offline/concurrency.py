"""Keep the engine full without holding every request at once."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


async def for_each(
    items: Iterable[T], work: Callable[[T], Awaitable[None]], num_slots: int
) -> None:
    """Run `work` on every item, on twice as many tasks as the engine has slots.

    As many requests wait as run, so a slot never stands empty. The first failure cancels the rest.
    """
    shared = iter(items)

    async def worker() -> None:
        for item in shared:
            await work(item)

    workers = [asyncio.create_task(worker()) for _ in range(2 * num_slots)]
    try:
        await asyncio.gather(*workers)
    finally:
        for task in workers:
            task.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
