"""The two places where records are kept. Each is bounded, and drops the least recently used.

One thread writes to a tier, and any may read. A record is a list of byte arrays, under a name.
"""

import contextlib
import logging
import os
import re
import stat
import struct
import time
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxserve.errors import StartError

logger = logging.getLogger(__name__)

FORMAT = 1
# A tier that is full frees this part of its size at once, so that it seldom sorts its records.
SLACK = 1 / 16
RETRY_SECONDS = 60  # after a write has failed

_HEADER = struct.Struct("<8sI")  # the format, and a CRC of the name and the record
_MAGIC = b"jxskv%03d" % FORMAT
_FILE = re.compile(r"(?P<name>(?:[0-9a-f]{2})+)\.(?:kv|[0-9]+\.part)")

Record = Sequence[np.ndarray]  # of u8


class HostTier:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._num_bytes = max_bytes, 0
        self._records: dict[bytes, Record] = {}
        self._used_ns: dict[bytes, int] = {}

    def __contains__(self, name: bytes) -> bool:
        return name in self._records

    def wants(self, name: bytes) -> bool:
        return name not in self._records

    def read(self, name: bytes, into: Record) -> bool:
        if (record := self._records.get(name)) is None:
            return False
        for target, row in zip(into, record, strict=True):
            np.copyto(target, row)
        return True

    def touch(self, name: bytes, used_ns: int) -> None:
        if name in self._records:
            self._used_ns[name] = max(used_ns, self._used_ns[name])

    def write(self, name: bytes, record: Record, used_ns: int) -> None:
        self._records[name], self._used_ns[name] = [row.copy() for row in record], used_ns
        self._num_bytes += _size(record)
        if self._num_bytes > self._max_bytes:
            for old in sorted(self._used_ns, key=self._used_ns.__getitem__):
                if self._num_bytes <= (1 - SLACK) * self._max_bytes:
                    break
                self._num_bytes -= _size(self._records.pop(old))
                del self._used_ns[old]


class DiskTier:
    """A file for each record, whose time of modification is when it was last used.

    Several engines may share the folder. Each looks at the whole of it whenever it has written a
    small part of the bound, and leaves room for the others to do the same.
    """

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder, self._max_bytes = _private_folder(folder), max_bytes
        self._names: set[bytes] = set()
        self._allowance = 0  # the bytes that it may write before it looks again
        self._retry_at = 0.0
        self._tidy(0)

    def __contains__(self, name: bytes) -> bool:
        return name in self._names

    def wants(self, name: bytes) -> bool:
        return name not in self._names and time.monotonic() >= self._retry_at

    def read(self, name: bytes, into: Record) -> bool:
        """Read a record. A file that is torn, or is another's, is deleted and is a miss."""
        if name not in self._names:
            return False
        with contextlib.suppress(OSError), self._path(name).open("rb") as file:
            header, sizes = file.read(_HEADER.size), [file.readinto(row.data) for row in into]
            if sum(sizes) == _size(into) and not file.read(1) and header == _header(name, into):
                return True
        self._names.discard(name)
        with contextlib.suppress(OSError):
            self._path(name).unlink()
        return False

    def touch(self, name: bytes, used_ns: int) -> None:
        try:
            if name in self._names:
                os.utime(self._path(name), ns=(used_ns, used_ns))
        except OSError:  # another engine has evicted it
            self._names.discard(name)

    def write(self, name: bytes, record: Record, used_ns: int) -> None:
        size, part = _HEADER.size + _size(record), self._folder / f"{name.hex()}.{os.getpid()}.part"
        if size > self._max_bytes:
            return
        try:
            if size > self._allowance:
                self._tidy(size)
            self._allowance -= size
            with open(part, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.writelines([_header(name, record), *(row.data for row in record)])
            os.utime(part, ns=(used_ns, used_ns))
            part.replace(self._path(name))
            self._names.add(name)
        except OSError as error:
            cause = f"{error.strerror}; trying again in {RETRY_SECONDS} s"
            logger.warning("Cannot write to the KV cache in %s: %s", self._folder, cause)
            self._retry_at, self._allowance = time.monotonic() + RETRY_SECONDS, 0
            with contextlib.suppress(OSError):
                part.unlink()

    def _tidy(self, needed: int) -> None:
        """Learn what the folder holds, and delete the oldest files until there is room."""
        self._folder.mkdir(0o700, exist_ok=True)  # someone may have emptied the cache
        files = []
        with os.scandir(self._folder) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    if _FILE.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                        files.append(
                            ((status := entry.stat()).st_mtime_ns, status.st_size, entry.name)
                        )
        files.sort(reverse=True)
        self._allowance = max(int(SLACK / 4 * self._max_bytes), needed)
        excess = sum(size for _, size, _ in files) - self._max_bytes
        excess += max(int(SLACK * self._max_bytes), needed)
        while excess > 0 and files:
            _, size, file_name = files.pop()
            (self._folder / file_name).unlink(missing_ok=True)
            excess -= size
        whole = (file_name for *_, file_name in files if file_name.endswith(".kv"))
        self._names = {bytes.fromhex(file_name.removesuffix(".kv")) for file_name in whole}

    def _path(self, name: bytes) -> Path:
        return self._folder / f"{name.hex()}.kv"


def _private_folder(parent: Path) -> Path:
    """This format's folder inside `parent`, which only its user can read."""
    folder = parent / f"kv-{FORMAT}"
    try:
        parent.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        status = folder.lstat()
        if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode):
            raise StartError(f"--kv-cache-dir: {folder} is a link, or belongs to another user")
        folder.chmod(0o700)
    except OSError as error:
        raise StartError(f"--kv-cache-dir {parent}: {error.strerror}") from error
    return folder


def _header(name: bytes, record: Record) -> bytes:
    checksum = zlib.crc32(name)
    for row in record:
        checksum = zlib.crc32(row.data, checksum)
    return _HEADER.pack(_MAGIC, checksum)


def _size(record: Record) -> int:
    return sum(row.nbytes for row in record)
