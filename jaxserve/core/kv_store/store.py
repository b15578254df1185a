"""Move records between the device and the tiers, on threads, so that no step waits for a copy."""

import concurrent.futures
import itertools
import logging
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxserve.config import EngineConfig
from jaxserve.core.kv_store.tiers import DiskTier, HostTier, Record
from jaxserve.core.runtime.kv_copies import MAX_COPIED_BYTES, KvCopies
from jaxserve.core.scheduling.offloading import Kind, Load, Restore, Save
from jaxserve.core.scheduling.scheduler import Scheduler
from jaxserve.errors import StartError

logger = logging.getLogger(__name__)

MAX_READ_SECONDS = 10  # for one block, after which the rest of a prefix is computed

GIB = 2**30
READ_AHEAD_BYTES = MAX_COPIED_BYTES // 8  # which is also the most that comes back between two steps
NUM_READERS = 4
CLOSING_SECONDS = 5
ALIGNMENT = 64  # at which XLA takes a host's array without copying it

Tier = HostTier | DiskTier


class _Block(NamedTuple):
    """Pages of one kind that come back in one launch."""

    loads: list[Load]
    reading: Future[tuple[list[np.ndarray], list[Load]]]  # their records, and those that are whole


class KvStore:
    """Carries out the scheduler's saves and restores. Only the engine's thread may call it."""

    def __init__(self, config: EngineConfig, scheduler: Scheduler, copies: KvCopies) -> None:
        self.copies, self._scheduler = copies, scheduler
        self.identity = b""  # the first part of every name, which a folder needs
        self._host_bytes = int(GIB * (config.kv_offloading_size or 0))
        self._tiers: list[Tier] = [HostTier(self._host_bytes)] if self._host_bytes else []
        if folder := config.kv_cache_dir:
            try:
                size = int(GIB * config.kv_cache_dir_size)
                self._tiers.append(DiskTier(Path(folder).expanduser(), size))
            except OSError as error:
                raise StartError(f"--kv-cache-dir {folder}: {error.strerror}") from error
        self._offloading = scheduler.offload_to(self._is_stored)
        self._writer = ThreadPoolExecutor(1, "kv-writer")
        self._readers = ThreadPoolExecutor(NUM_READERS, "kv-reader")
        self._writes: deque[tuple[Future[None], int, list[bytes]]] = deque()  # with bytes and names
        self._unwritten: set[bytes] = set()
        self._restore: Restore | None = None
        self._clock: threading.Timer | None = None
        self._unread: deque[list[Load]] = deque()
        self._blocks: deque[_Block] = deque()
        self._loaded: list[Load] = []

    def forget(self) -> None:
        """Drop what older weights wrote. Updated weights have no name, so the folder is left."""
        self._tiers = [HostTier(self._host_bytes)] if self._host_bytes else []
        self._unwritten = set()

    def close(self) -> None:
        """Give the records that are on their way out a moment to arrive."""
        concurrent.futures.wait([write for write, *_ in self._writes.copy()], CLOSING_SECONDS)
        for threads in (self._writer, self._readers):
            threads.shutdown(wait=False, cancel_futures=True)
        self._tiers = []

    def save(self) -> None:
        """Start copying out the pages that the launched steps fill, unless it is too far behind."""
        while self._writes and self._writes[0][0].done():
            self._unwritten.difference_update(self._writes.popleft()[2])
        new: dict[Kind, list[tuple[Save, int]]] = defaultdict(list)
        used, room = (
            [],
            MAX_COPIED_BYTES - READ_AHEAD_BYTES - sum(size for _, size, _ in self._writes),
        )
        for save, page in self._offloading.take_saves():
            name, size = self._name(save.kind, save.key), self.copies.record_bytes(save.kind)
            used.append((name, save.used_ns))
            is_wanted = name not in self._unwritten and any(t.wants(name) for t in self._tiers)
            if is_wanted and (size <= room or not self._unwritten):
                self._unwritten.add(name)
                new[save.kind].append((save, page))
                room -= size
        if used:  # first, or writing could evict the start of the very prefix that it extends
            self._writer.submit(_touch, self._tiers, used)
        for kind, saves in new.items():
            for run in self.copies.blocks(kind, len(saves)):
                self._save_block(kind, saves[run])

    def restore(self, wake: Callable[[], None]) -> int | None:
        """Upload what has been read of the restore under way, and read more.

        `wake` is called, on any thread, when there is more to upload. Once the restore has ended,
        this returns how many whole pages came back.
        """
        if (restore := self._offloading.restore) is not self._restore:
            self._begin(restore)
            self._restart_clock(wake)
        if not restore:
            return None
        while self._blocks and self._blocks[0].reading.done():
            loads, reading = self._blocks.popleft()
            records, whole = reading.result()
            if whole and records:
                self.copies.write(loads[0].kind, [load.page for load in loads], records)
            self._loaded += whole
            self._restart_clock(wake)
        while (
            self._unread and sum(self._size(each.loads) for each in self._blocks) < READ_AHEAD_BYTES
        ):
            reading = self._readers.submit(self._read, self._tiers, loads := self._unread.popleft())
            reading.add_done_callback(lambda _: wake())
            self._blocks.append(_Block(loads, reading))
        if self._blocks and not self._is_late.is_set():
            return None
        if self._blocks:
            logger.warning("Stored KV has not come in %d s; computing it again", MAX_READ_SECONDS)
        for block in self._blocks:
            block.reading.cancel()
        self._scheduler.end_restore(self._loaded, is_stuck=bool(self._blocks))
        return sum(load.kind is Kind.WHOLE for load in self._loaded)

    def _restart_clock(self, wake: Callable[[], None]) -> None:
        """Set `_is_late` and wake the engine, unless this is called again in time."""
        self._is_late = is_late = threading.Event()

        def ring() -> None:
            is_late.set()
            wake()

        if self._clock:
            self._clock.cancel()
        if self._restore:
            self._clock = threading.Timer(MAX_READ_SECONDS, ring)
            self._clock.daemon = True
            self._clock.start()

    def _begin(self, restore: Restore | None) -> None:
        self._restore, self._unread, self._blocks, self._loaded = restore, deque(), deque(), []
        for kind, of_kind in itertools.groupby(restore.loads if restore else (), lambda x: x.kind):
            loads = [*of_kind]
            self._unread += [loads[run] for run in self.copies.blocks(kind, len(loads))]

    def _save_block(self, kind: Kind, saves: list[tuple[Save, int]]) -> None:
        records = (
            self.copies.read(kind, [page for _, page in saves]) if self.copies.rows[kind] else []
        )
        for array in records:
            array.copy_to_host_async()
        named = [(self._name(kind, save.key), save.used_ns) for save, _ in saves]
        writing = self._writer.submit(_write, self._tiers, named, records)
        writing.add_done_callback(_log_failure)
        self._writes.append((writing, sum(x.nbytes for x in records), [name for name, _ in named]))

    def _read(self, tiers: list[Tier], loads: list[Load]) -> tuple[list[np.ndarray], list[Load]]:
        records = [_aligned(len(loads), *row) for row in self.copies.rows[loads[0].kind]]
        whole = []
        for at, load in enumerate(loads):
            record = _record(records, at)
            if any(tier.read(self._name(load.kind, load.key), record) for tier in tiers):
                whole.append(load)
            else:
                for row in record:
                    row[:] = 0  # a NaN in an unused page would spread through attention's mask
        return records, whole

    def _size(self, loads: list[Load]) -> int:
        return len(loads) * self.copies.record_bytes(loads[0].kind)

    def _is_stored(self, kind: Kind, key: bytes) -> bool:
        name = self._name(kind, key)
        return any(name in tier for tier in self._tiers)

    def _name(self, kind: Kind, key: bytes) -> bytes:
        return self.identity + bytes([kind]) + key


def _touch(tiers: list[Tier], used: list[tuple[bytes, int]]) -> None:
    for tier in tiers:
        for name, used_ns in used:
            tier.touch(name, used_ns)


def _write(tiers: list[Tier], named: list[tuple[bytes, int]], records: list[Array]) -> None:
    arrays = [np.ascontiguousarray(array) for array in records]
    for tier in tiers:
        for at, (name, used_ns) in enumerate(named):
            if tier.wants(name):
                tier.write(name, _record(arrays, at), used_ns)


def _log_failure(writing: Future[None]) -> None:
    if not writing.cancelled() and (error := writing.exception()):
        logger.warning("Some KV could not be stored: %r", error)


def _record(arrays: list[np.ndarray], at: int) -> Record:
    return [array[at].view(np.uint8) for array in arrays]


def _aligned(count: int, dtype: Any, length: int) -> np.ndarray:
    size = count * length * dtype.itemsize
    buffer = np.empty(size + ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(count, length)
