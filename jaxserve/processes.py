"""What every process of ours needs: how it is started, its log and its environment variables."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM)
# A step or a write lets go of the GIL many times, and a busy thread then keeps it for this long.
SWITCH_SECONDS = 0.0002

_lock = threading.Lock()


def start_module(
    module: str, *args: str, variables: Mapping[str, str] | None = None, **options: Any
) -> subprocess.Popen[Any]:
    """A Python process that finds this very package, and nothing in the working folder."""
    root, paths = str(Path(__file__).parents[1]), sys.path[1:]
    if root not in paths:  # as site-packages, it must stay behind the standard library
        paths.insert(0, root)
    environment = {**os.environ, **(variables or {}), "PYTHONPATH": os.pathsep.join(paths)}
    return subprocess.Popen([sys.executable, "-P", "-m", module, *args], env=environment, **options)


@contextlib.contextmanager
def log_to_stderr() -> Iterator[None]:
    """Only our own logger, and only here: Orbax adds a root handler that would repeat each line."""
    logger, handler = logging.getLogger("jaxserve"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


@contextlib.contextmanager
def exported(variables: Mapping[str, str]) -> Iterator[None]:
    """They are set inside the block alone, for one thread at a time."""
    with _lock:
        before = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        try:
            yield
        finally:
            for name in variables:
                del os.environ[name]
            os.environ.update(before)
