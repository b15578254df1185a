"""A batch's output file, which is also the record of what has been done.

A row's id is that of its line, a dash, and the `Mark` of what answered it.
"""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from jaxserve.errors import StartError
from jaxserve.frontend.protocols.json_writer import Writer
from jaxserve.offline.batch_input import ROW_PREFIX
from jaxserve.offline.batch_mark import Mark

_ROW_START = f'{{"id": "{ROW_PREFIX}'.encode()


class BatchOutput:
    """An output file that is locked, read back to resume a job, and then appended to.

    `row_indices` has the input index of each row id that belongs here. `failed` says, by that
    index, whether each row that has been written is an error.
    """

    def __init__(
        self,
        path: Path,
        file: IO[bytes],
        row_indices: Mapping[str, int],
        mark: Mark,
        allows_other_model: bool,
    ) -> None:
        self._mark, self._allows_other_model = mark, allows_other_model
        self.failed: dict[int, bool] = {}
        self.first_error = ""
        self._failure: StartError | None = None
        self._path, self._file, self._row_indices = path, file, row_indices
        if path.is_file():
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StartError(f"another job is writing {path}") from None
            self._resume()

    def append(self, row: Mapping[str, Any]) -> None:
        if row["id"] not in self._row_indices:
            raise StartError("the input has changed while the job ran; the same command resumes")
        blocks = Writer().blocks_here({**row, "id": f"{row['id']}-{self._mark.text}"})
        last = next(blocks)
        for block in blocks:
            self._write(last)
            last = block
        self._write(last + b"\n")
        self._record(row)

    def sync(self) -> None:
        with self._writing():
            os.fsync(self._file.fileno())

    def _record(self, row: Mapping[str, Any]) -> None:
        self.failed[self._row_indices[row["id"].partition("-")[0]]] = row["error"] is not None
        if row["error"] and not self.first_error:
            self.first_error = row["error"]["message"]

    def _write(self, content: bytes) -> None:
        with self._writing():
            while content:
                content = content[self._file.write(content) :]

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Guard a write. After one fails all do, or a later row would be joined to the torn one."""
        if self._failure:
            raise self._failure
        try:
            yield
        except OSError as error:
            self._failure = StartError(
                f"cannot write {self._path}: {error.strerror}; the same command resumes"
            )
            raise self._failure from error

    def _resume(self) -> None:
        """Record the rows that the file already has, and cut off a torn last one.

        Nothing is changed until the whole file is known to be this job's.
        """
        end, line = 0, b"\n"
        with self._path.open("rb") as rows:
            for number, line in enumerate(rows, 1):
                if line.strip() and not self._read_row(line):
                    if not _is_torn(line):
                        raise StartError(
                            f"line {number} of {self._path} is not the result of a line of this "
                            "input; give another output, or remove that line if you changed its own"
                        )
                    self._file.truncate(end)
                    return
                end += len(line)
        if not line.endswith(b"\n"):
            self._write(b"\n")

    def _read_row(self, line: bytes) -> bool:
        """Record one row of the file, and return whether it answers a line of this input."""
        try:
            self._record(row := json.loads(line))
            is_accepted = self._allows_other_model or self._mark.is_on(row)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return False
        if not is_accepted:
            raise StartError(
                f"{self._path} holds answers from another --model, other weights or adapters, or "
                "other flags that change replies; give another output, or pass "
                "--allow-other-model to keep them and answer the rest with this one"
            )
        return True


def _is_torn(line: bytes) -> bool:
    """Whether a line is a half-written row: its start after a kill, or zeros after a power cut."""
    start = line.rstrip(b"\0")
    if line.endswith(b"\n") or not _ROW_START.startswith(start[: len(_ROW_START)]):
        return False
    with contextlib.suppress(ValueError):
        json.loads(line)
        return False  # whole, and so another job's
    return True


@contextlib.contextmanager
def open_output(
    path: Path, row_indices: Mapping[str, int], mark: Mark, *, allows_other_model: bool
) -> Iterator[BatchOutput]:
    with contextlib.ExitStack() as files:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = files.enter_context(path.open("ab", buffering=0))
            output = BatchOutput(path, file, row_indices, mark, allows_other_model)
        except OSError as error:
            raise StartError(f"cannot write {path}: {error.strerror}") from error
        yield output
        if path.is_file():
            output.sync()
