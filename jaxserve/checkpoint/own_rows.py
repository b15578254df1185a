"""Let one of several hosts read only its part of each tensor's first axis.

A tensor keeps its whole shape. Files are mapped and not read, and what has to be repacked or
stacked is left unfilled outside that part.
"""

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar
from fractions import Fraction

Part = tuple[Fraction, Fraction]  # where it starts and ends, from 0 to 1
WHOLE = Fraction(0), Fraction(1)
_part: ContextVar[Part | None] = ContextVar("part", default=None)


@contextlib.contextmanager
def reading(part: Part | None) -> Iterator[None]:
    token = _part.set(part)
    try:
        yield
    finally:
        _part.reset(token)


def is_partial() -> bool:
    return _part.get() is not None


def among(num_rows: int) -> range:
    """The rows that are wanted."""
    start, end = _part.get() or WHOLE
    return range(math.floor(start * num_rows), math.ceil(end * num_rows))
