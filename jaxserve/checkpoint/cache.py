"""Folders of small files that are slow to make, and so are kept from one start to the next."""

import atexit
import contextlib
import functools
import hashlib
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path


def file_state(path: Path) -> tuple[str, int, int, int]:
    """A cache key for a file, which changes when the file is written again."""
    status = path.stat()
    return str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def cached_folder(parent: Path, key: object, make: Callable[[], Mapping[str, bytes]]) -> Path:
    """The folder for `key`, filled with the files from `make` if it is not there yet.

    It appears whole or not at all, since another process may be writing the same one.
    """
    folder = _writable(parent) / hashlib.sha256(repr(key).encode()).hexdigest()[:16]
    if folder.is_dir():
        return folder
    files = make()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (partial := Path(scratch) / "folder").mkdir()
        for name, content in files.items():
            (partial / name).parent.mkdir(exist_ok=True)
            (partial / name).write_bytes(content)
        with contextlib.suppress(OSError):
            partial.rename(folder)
    return folder


@functools.cache
def _writable(wanted: Path) -> Path:
    """`wanted`, or if that is read-only a temporary folder that lasts as long as the process."""
    with contextlib.suppress(OSError):
        wanted.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=wanted):
            return wanted
    atexit.register(shutil.rmtree, scratch := tempfile.mkdtemp(), ignore_errors=True)
    return Path(scratch)
