"""The threads that prepare requests. Small ones never wait behind large ones or grammars."""

import asyncio
import contextvars
import os
import threading
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import TypeVar

from jaxserve.errors import RequestError
from jaxserve.text.cancellation import cancel_event

T = TypeVar("T")
LARGE = ThreadPoolExecutor(max(2, (os.cpu_count() or 1) // 2), "large-request")
GRAMMARS = ThreadPoolExecutor(512, "grammar-request")  # these mostly wait for the sandbox
# The executor of the current request. None is the event loop's own executor.
request_executor: contextvars.ContextVar[Executor | None] = contextvars.ContextVar(
    "request_executor", default=None
)


async def prepared(
    prepare: Callable[[], T], seconds: float | None, executor: Executor | None = None
) -> T:
    """Run `prepare` on a thread, and refuse the request if that takes over `seconds`.

    The time counts from when a thread starts on it. If the caller stops waiting, the thread is told
    through `cancel_event`.
    """
    loop, context, event = asyncio.get_running_loop(), contextvars.Context(), threading.Event()

    def start_clock() -> None:
        if seconds and not work.done():
            limit.reschedule(loop.time() + seconds)

    def run() -> T:
        cancel_event.set(event)
        loop.call_soon_threadsafe(start_clock)
        return prepare()

    try:
        async with asyncio.timeout(None) as limit:
            return await (
                work := loop.run_in_executor(executor or request_executor.get(), context.run, run)
            )
    except TimeoutError:
        reason = f"the request took over the limit of {seconds} s to prepare"
        raise RequestError(None, reason) from None
    finally:
        event.set()
