"""The core's threads for grammars, on which the engine's own thread never waits for long."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from jaxserve.text.grammar import sandbox

# llguidance recurses, and what has compiled in the sandbox must not run out of stack here.
STACK_BYTES = 16 * sandbox.STACK_BYTES
MAX_THREADS = 1024  # one starts only when all others are busy

_threads = ThreadPoolExecutor(MAX_THREADS, "grammar")
_sizing = threading.Lock()


def start(work: Callable[..., Any], *args: Any) -> Future[Any]:
    with _sizing:
        usual = threading.stack_size(STACK_BYTES)
        try:
            return _threads.submit(work, *args)
        finally:
            threading.stack_size(usual)
