"""Set-up that all of jaxserve's processes share: launching, logging and environment variables."""

import contextlib
import ctypes
import logging
import os
import platform
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM)  # that stop a server
# The GIL's switch interval. A step or a write releases the GIL many times, and each time a busy
# thread may keep it for this long.
SWITCH_SECONDS = 0.0002

_environment_lock = threading.Lock()


def start_module(
    module: str, *args: str, variables: Mapping[str, str] | None = None, **options: Any
) -> subprocess.Popen[Any]:
    """Run `python -m module` with this copy of the package, and not the working folder's code."""
    root, paths = str(Path(__file__).parents[1]), sys.path[1:]
    if root not in paths:  # as site-packages, it must stay behind the standard library
        paths.insert(0, root)
    environment = {**os.environ, **(variables or {}), "PYTHONPATH": os.pathsep.join(paths)}
    return subprocess.Popen([sys.executable, "-P", "-m", module, *args], env=environment, **options)


@contextlib.contextmanager
def log_to_stderr() -> Iterator[None]:
    """Send jaxserve's log to standard error inside the block.

    It does not propagate, since Orbax adds a root handler that would repeat each line.
    """
    logger, handler = logging.getLogger("jaxserve"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = True


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. Call it before any thread starts.

    XLA:CPU allocates a program's temporaries at each launch, and mapping them anew takes a third of
    a training step's time. It changes the whole process, so only a command calls it.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in ((arena_max, 1), (mmap_max, 0), (trim_threshold, -1)):
            ctypes.CDLL(None).mallopt(option, value)


@contextlib.contextmanager
def exported(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables inside the block only. One thread at a time may enter."""
    with _environment_lock:
        before = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        try:
            yield
        finally:
            for name in variables:
                del os.environ[name]
            os.environ.update(before)
