"""The journal from which a job on a data set resumes: an SQLite file of the answers so far.

Rows finish out of order, and Parquet cannot be appended to, so the output is written from the
journal at the end. The journal then keeps only which job it was, and its counts.
"""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jaxserve.errors import StartError

VERSION = 1
_TABLES = """
CREATE TABLE job (input TEXT, mark TEXT, is_done INTEGER, num_failed INTEGER, first_error TEXT);
CREATE TABLE answers (row INTEGER PRIMARY KEY, response TEXT, finish_reason TEXT, error TEXT);
"""


class Answer(NamedTuple):
    """The columns that a job adds to a row."""

    response: str | None = None
    finish_reason: str | None = None
    error: str | None = None


def check_unwritten(output: Path) -> None:
    if output.exists():
        raise StartError(f"{output} exists and is not this job's; move or remove it, and run again")


class Journal:
    """`input_id` stands for the job's rows, and `mark` for all else that decides their answers."""

    def __init__(self, path: Path, database: sqlite3.Connection) -> None:
        self._path, self._sql, self._script = path, database.execute, database.executescript
        self.is_done = False
        self._script("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT;")
        (version,) = self._sql("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise StartError(f"{path} is of version {version}, from a later release of jaxserve")
        self._script("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
        if not version:
            self._script(f"BEGIN; {_TABLES} PRAGMA user_version = {VERSION}; COMMIT;")

    def begin(self, output: Path, input_id: str, mark: str, *, allows_other_model: bool) -> None:
        """Resume the job that the journal holds, or start anew if it holds nothing of use."""
        job = self._sql("SELECT input, mark, is_done FROM job").fetchone()
        has_answers = job and (output.exists() if job[2] else len(self) > 0)
        if not has_answers:
            check_unwritten(output)
            self._script("BEGIN; DELETE FROM job; DELETE FROM answers; COMMIT;")
            self._sql("INSERT INTO job VALUES (?, ?, 0, 0, '')", (input_id, mark))
            return
        self.is_done = bool(job[2])
        holder = output if self.is_done else self._path
        remedy = f"give another output, or remove {holder} to start again"
        if job[0] != input_id:
            raise StartError(f"{holder} answers another input, column or shard; {remedy}")
        if job[1] != mark and not allows_other_model:
            keep = "" if self.is_done else ", or pass --allow-other-model to keep its answers"
            cause = "holds answers from other weights, or other flags that change replies"
            raise StartError(f"{holder} {cause}; {remedy}{keep}")
        if not self.is_done:
            check_unwritten(output)
            self._sql("UPDATE job SET mark = ?", (mark,))

    def __len__(self) -> int:
        return self._sql("SELECT count(*) FROM answers").fetchone()[0]

    def __contains__(self, row: int) -> bool:
        return bool(self._sql("SELECT 1 FROM answers WHERE row = ?", (row,)).fetchone())

    def add(self, row: int, answer: Answer) -> None:
        texts = (text and text.encode(errors="replace").decode() for text in answer)
        self._sql("INSERT INTO answers VALUES (?, ?, ?, ?)", (row, *texts))

    def answers(self) -> Iterator[Answer]:
        """All answers, in the order of their rows."""
        rows = self._sql("SELECT response, finish_reason, error FROM answers ORDER BY row")
        yield from map(Answer._make, rows)

    def finish(self) -> None:
        """Drop the answers, which the output now has."""
        self._script("""
            BEGIN;
            UPDATE job SET is_done = 1, num_failed = (SELECT count(error) FROM answers),
                first_error = (SELECT 'row ' || (row + 1) || ': ' || error FROM answers
                    WHERE error IS NOT NULL ORDER BY row LIMIT 1);
            DELETE FROM answers;
            COMMIT;
            VACUUM;
        """)

    def failures(self) -> tuple[int, str]:
        """The number of a finished job's rows that are errors, and the first of those."""
        num_failed, first_error = self._sql("SELECT num_failed, first_error FROM job").fetchone()
        return num_failed, first_error or ""


@contextlib.contextmanager
def open_journal(output: Path) -> Iterator[Journal]:
    """Open and lock an output's journal. Readers of a folder of Parquet skip a name with a dot."""
    path = output.with_name(f".{output.name}.journal")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StartError(f"cannot write {output}: {error.strerror}") from error
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as database:
            yield Journal(path, database)
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise StartError(f"another job is writing {output}") from None
        is_damaged = error.sqlite_errorcode in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
        remedy = "remove it to start again" if is_damaged else "the same command resumes"
        raise StartError(f"cannot use {path}: {error}; {remedy}") from error
