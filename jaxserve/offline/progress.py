"""A job's progress: a bar on a terminal, and elsewhere a line every so often."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm

LINE_SECONDS = 30
_LINE = "{n:,} of {total:,} rows ({percentage:.0f}%), {rate_fmt}, {remaining} left"


class _Lines(tqdm):
    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:
            print(self, file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress(num_rows: int, num_done: int) -> Iterator[Callable[[], Any]]:
    """Yield the function that counts a finished row."""
    counts: dict[str, Any] = {"total": num_rows, "initial": num_done, "unit": "row"}
    lines: dict[str, Any] = {"bar_format": _LINE, "mininterval": LINE_SECONDS, "miniters": 1}
    with tqdm(**counts) if sys.stderr.isatty() else _Lines(**counts, **lines, leave=False) as bar:
        yield bar.update
