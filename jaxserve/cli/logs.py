"""The commands' log."""

import contextlib
import logging
from collections.abc import Iterator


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
