"""Settings that a library takes only from the environment, which the caller's program shares."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping

_lock = threading.Lock()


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
