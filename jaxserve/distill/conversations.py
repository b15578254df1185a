"""The target's conversations as token ids on disk, and the batches that are drawn from them.

Each padded length has a file of records of one size, so there is no index to keep in memory. A
record is int32: the prompt's length, the whole length, and then the ids.
"""

import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import grain
import numpy as np

LENGTHS = 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096
ANCHOR_SHARE = 3 / 4  # of a padded length, which is about what a reply fills


class Batch(NamedTuple):
    """B conversations, padded to L tokens, with A anchors each."""

    token_ids: Any  # i32[B, L]
    lengths: Any  # i32[B]
    anchors: Any  # i32[B, A], positions in the reply; L for padding


class _Records:
    """One file's whole records. A kill may have left a part of one at its end."""

    def __init__(self, path: Path, length: int) -> None:
        self.path, self.length, self.record_bytes = path, length, 4 * (2 + length)
        self._count = path.stat().st_size // self.record_bytes if path.exists() else 0

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.fromfile(self.path, "<i4", 2 + self.length, offset=index * self.record_bytes)

    def append(self, record: np.ndarray) -> None:
        with self.path.open("ab") as file:
            file.truncate(self._count * self.record_bytes)
            file.write(record.tobytes())
        self._count += 1


class Conversations:
    """A set of conversations, such as those to train on or those that are held out."""

    def __init__(self, folder: Path, name: str) -> None:
        self._files = [_Records(folder / f"{name}-{length}.bin", length) for length in LENGTHS]

    def __len__(self) -> int:
        return sum(map(len, self._files))

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each one's prompt and reply."""
        for record in (file[index] for file in self._files for index in range(len(file))):
            yield record[2 : 2 + record[0]], record[2 + record[0] : 2 + record[1]]

    def add(self, prompt_ids: Sequence[int], reply_ids: Sequence[int]) -> bool:
        """Add one, cut to the longest length. Returns whether it had a token to learn."""
        token_ids = [*prompt_ids, *reply_ids][: LENGTHS[-1]]
        if len(token_ids) < len(prompt_ids) + 2:
            return False
        file = next(file for file in self._files if file.length >= len(token_ids))
        record = np.zeros(2 + file.length, "<i4")
        record[: 2 + len(token_ids)] = [len(prompt_ids), len(token_ids), *token_ids]
        file.append(record)
        return True

    def sync(self) -> None:
        for path in (file.path for file in self._files if len(file)):
            with path.open("rb") as file:
                os.fsync(file.fileno())

    @property
    def usual_length(self) -> int:
        """The padded length within which nine tenths of the tokens lie."""
        totals = np.cumsum([len(file) * file.length for file in self._files])
        return LENGTHS[np.searchsorted(totals, 0.9 * totals[-1])]

    def reply_counts(self, vocab_size: int) -> np.ndarray:
        """How often each token is in a reply, i64[V]."""
        counts = np.zeros(vocab_size, np.int64)
        for _, reply in self:
            np.add.at(counts, reply, 1)
        return counts

    def shuffled(self, batch_tokens: int, num_devices: int, seed: int) -> Any:
        """An endless data set of batches, by step. Anchors are drawn anew at each visit."""
        datasets, weights = [], []
        for file in filter(len, self._files):
            count = _batch_size(file, batch_tokens, num_devices)
            records = grain.MapDataset.source(file).seed(seed + file.length).shuffle().repeat()
            with_anchors = functools.partial(_with_anchors, batch_tokens)
            datasets.append(records.random_map(with_anchors).batch(count))
            weights.append(len(file) / count)
        return grain.MapDataset.mix(datasets, weights)

    def in_order(self, batch_tokens: int, num_devices: int) -> Iterator[Batch]:
        """Every conversation once, with the start of its reply as the anchors."""
        for file in filter(len, self._files):
            count = _batch_size(file, batch_tokens, num_devices)
            for first in range(0, len(file), count):
                indices = range(first, first + count)
                records = (file[i] if i < len(file) else np.zeros_like(file[0]) for i in indices)
                rows = [_with_anchors(batch_tokens, record, None) for record in records]
                yield Batch._make(map(np.stack, zip(*rows, strict=True)))


def _batch_size(file: _Records, batch_tokens: int, num_devices: int) -> int:
    return max(round(batch_tokens / file.length), 1) * num_devices


def _with_anchors(batch_tokens: int, record: np.ndarray, rng: np.random.Generator | None) -> Batch:
    (num_prompt_tokens, length), token_ids = record[:2], record[2:]
    anchors = np.full(
        int(ANCHOR_SHARE * min(len(token_ids), batch_tokens)), len(token_ids), np.int32
    )
    places = np.arange(num_prompt_tokens, length - 1)
    chosen = (rng.permutation(places) if rng else places)[: len(anchors)]
    anchors[: len(chosen)] = chosen
    return Batch(token_ids, length, anchors)
