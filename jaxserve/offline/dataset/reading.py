"""Read a data set's rows in order, from Parquet, CSV or JSON lines, a block at a time.

Text formats go through Python's own parsers. pyarrow's would change values by guessing their types,
and would read all that follows an unclosed quote as one value.
"""

import abc
import contextlib
import csv
import gzip
import hashlib
import io
import itertools
import json
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from jaxserve.errors import RequestError, StartError
from jaxserve.frontend.protocols.json_reader import check_shape
from jaxserve.offline.batch_input import GZIP, PARQUET, READ_ERRORS, ZIP, copied

BLOCK_ROWS = 256
Record = dict[str, Any]
Block = Any  # a pyarrow RecordBatch, or a list of records
_DELIMITERS = ",", "\t", ";"
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class BadLine(Record):
    """A line of JSON that is no record. It has no columns, and its row gets the error."""

    def __init__(self, error: str) -> None:
        self.error = error


class _File(abc.ABC):
    """One file, which has been read through once to check it."""

    columns: list[str]
    num_rows: int
    schema: pa.Schema | None = None  # if the format has one

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.path, self.file = path, file

    @abc.abstractmethod
    def blocks(self, columns: list[str] | None = None) -> Iterator[Block]:
        """Its rows, with at least these columns. Only one pass may be under way at a time."""


class _ParquetFile(_File):
    def __init__(self, path: Path, file: IO[bytes]) -> None:
        super().__init__(path, file)
        self._reader = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        self.schema = schema = self._reader.schema_arrow.remove_metadata()
        self.columns, self.num_rows = schema.names, self._reader.metadata.num_rows

    def blocks(self, columns: list[str] | None = None) -> Iterator[Block]:
        return self._reader.iter_batches(BLOCK_ROWS, columns=columns, use_threads=False)


class _TextFile(_File):
    def __init__(self, path: Path, file: IO[bytes]) -> None:
        super().__init__(path, file)
        with self._lines() as lines:
            first = next((line for line in lines if line.strip()), "").lstrip()
        kinds = {suffix.lower() for suffix in path.suffixes[-2:]}
        looks_like_json = first.startswith(("{", "[")) or kinds & {".json", ".jsonl", ".ndjson"}
        self._is_json = bool(looks_like_json) and not kinds & {".csv", ".tsv"}
        if self._is_json and (first.startswith("[") or first.strip() == "{"):
            query = "'.[]'" if first.startswith("[") else "."
            remedy = f"convert it with: jq -c {query} {path} > rows.jsonl"
            raise StartError(f"{path} needs one JSON object on each line; {remedy}")
        self._header: list[str] = []
        self._delimiters = "\t" if ".tsv" in kinds and "\t" in first else _DELIMITERS
        self._usual_delimiter = "\t" if ".tsv" in kinds else ","
        with self._lines() as lines:
            tab_counts = {line.count("\t") for line in lines if line.strip()}
        self._has_even_tabs = len(tab_counts) == 1 and 0 not in tab_counts
        names, self.num_rows = dict[str, None](), 0
        for record in self._records():
            names |= dict.fromkeys(record)
            self.num_rows += 1
        self.columns = self._header or [*names]

    def blocks(self, columns: list[str] | None = None) -> Iterator[Block]:
        records = self._records()
        return iter(lambda: [*itertools.islice(records, BLOCK_ROWS)], [])

    @contextlib.contextmanager
    def _lines(self) -> Iterator[IO[str]]:
        raw: Any = self.file
        raw = gzip.GzipFile(fileobj=raw) if _start(raw).startswith(GZIP) else raw
        text = io.TextIOWrapper(raw, json.detect_encoding(_start(raw)), newline="")
        try:
            yield text
        finally:
            if not self.file.closed:
                text.detach()

    def _records(self) -> Iterator[Record]:
        with self._lines() as lines:
            yield from _json_records(lines) if self._is_json else self._csv_records(lines)

    def _csv_records(self, lines: Iterator[str]) -> Iterator[Record]:
        csv.field_size_limit(sys.maxsize)
        head: list[str] = []
        while not any(map(str.strip, head)) and (line := next(lines, None)) is not None:
            head.append(line)
        first = "".join(head).strip()
        delimiter = max(self._delimiters, key=lambda x: len(next(csv.reader([first], delimiter=x))))
        delimiter = delimiter if delimiter in first else self._usual_delimiter
        if hint := re.fullmatch("sep=(.)", first):  # Excel's
            head, delimiter = [""], hint[1]
        is_spaced = first.count(f"{delimiter} ") == first.count(delimiter) > 0  # as in "id, text"
        # Most TSV has no quoting, and a lone quote there must not swallow the next lines.
        is_by_line = delimiter == "\t" and self._has_even_tabs
        reader = csv.reader(
            itertools.chain(head, lines),
            delimiter=delimiter,
            skipinitialspace=is_spaced,
            quoting=csv.QUOTE_NONE if is_by_line else csv.QUOTE_MINIMAL,
            strict=True,
        )
        start = 1
        header: list[str] = []
        try:
            for given in reader:
                cells = [*map(_unquoted, given)] if is_by_line else given
                if any(map(str.strip, cells)) and not header:
                    names = (cell.strip() or f"Unnamed: {at}" for at, cell in enumerate(cells))
                    self._header = header = [*names]
                elif any(map(str.strip, cells)):
                    if len(cells) < len(header) or any(cells[len(header) :]):
                        raise csv.Error(f"it has {len(cells)} values, and the header {len(header)}")
                    yield dict(zip(header, cells, strict=False))
                start = reader.line_num + 1
        except csv.Error as error:
            raise StartError(f"line {start} of {self.path} is not valid CSV: {error}") from None


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]|"")*+"', cell) else cell


def _json_records(lines: Iterator[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if not (line := line.removeprefix("\ufeff").strip()):
            continue
        try:
            record = json.loads(line)
            if not isinstance(record, dict):
                raise ValueError("it is not an object")
            check_shape([record])
            if _SURROGATE.search(line):  # half of a pair could not be written out again
                text = json.dumps(record, ensure_ascii=False).encode("utf-16", "surrogatepass")
                record = json.loads(text.decode("utf-16", "replace"))
        except (ValueError, RecursionError) as error:
            record = BadLine(f"line {number} is not a JSON record: {error}")
        yield record


def _every(block: Block, start: int, step: int) -> Block:
    """`block[start::step]`, which Arrow lacks for some types of column."""
    if isinstance(block, list) or step == 1:
        return block[start::step]
    rows = (block.slice(at, 1) for at in range(start, len(block), step))
    return pa.concat_batches([block.slice(0, 0), *rows])


def _start(file: IO[bytes]) -> bytes:
    file.seek(0)
    start = file.read(4)
    file.seek(0)
    return start


class DataSet:
    """The rows of all files, one file after another."""

    def __init__(self, files: Sequence[_File]) -> None:
        self._files, self.schema = files, files[0].schema
        self.columns = [*{column: None for file in files for column in file.columns}]
        self.num_rows = sum(file.num_rows for file in files)
        for file in files:
            if not file.num_rows and not self.num_rows:
                raise StartError(f"{file.path} has no rows")
            if (file.schema is None) != (self.schema is None) or file.schema != self.schema:
                raise StartError(f"{file.path} and {files[0].path} differ in format or in columns")
            for name in (name for name, count in Counter(file.columns).items() if count > 1):
                raise StartError(f"{file.path} has two columns called {name!r:.80}")

    def check_column(self, column: str | None) -> None:
        for file in (each for each in self._files if column not in each.columns and each.num_rows):
            names = ", ".join(f"{name!r:.80}" for name in file.columns[:50]) or "none"
            cause = "needs --prompt-column" if column is None else f"has no column {column!r}"
            raise StartError(f"{file.path} {cause}; its columns are {names}")

    def digest(self) -> str:
        digest = hashlib.sha256()
        for file in self._files:
            with _reading(file.path):
                content: Any = file.file
                content.seek(0)
                digest.update(hashlib.file_digest(content, "sha256").digest())
        return digest.hexdigest()

    def blocks(self, shard: slice, columns: list[str] | None = None) -> Iterator[Block]:
        """The shard's rows, in blocks that are not empty."""
        first = 0
        for file in self._files:
            with _reading(file.path):
                for block in file.blocks(columns):
                    rows = _every(block, (shard.start - first) % shard.step, shard.step)
                    first += len(block)
                    if len(rows):
                        yield rows

    def prompts(self, shard: slice, column: str) -> Iterator[Any]:
        """The column's value in each of the shard's rows, or a RequestError in its place."""
        for block in self.blocks(shard, [column]):
            if not isinstance(block, list):
                yield from block.column(column).to_pylist()
                continue
            for record in block:
                is_bad = isinstance(record, BadLine)
                yield RequestError(None, record.error) if is_bad else record.get(column)


@contextlib.contextmanager
def open_data_set(paths: Sequence[Path]) -> Iterator[DataSet]:
    with contextlib.ExitStack() as stack:
        files: list[_File] = []
        for path in paths:
            with _reading(path):
                file: IO[bytes] = stack.enter_context(path.open("rb"))
                if not file.seekable():
                    file = copied(file, stack.enter_context(tempfile.TemporaryFile()))
                if (start := _start(file)) == ZIP:
                    raise StartError(f"{path} is a zip archive or a workbook; save it as CSV")
                is_parquet = start == PARQUET or path.suffix.lower() == ".parquet"
                files.append((_ParquetFile if is_parquet else _TextFile)(path, file))
        yield DataSet(files)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise StartError(f"cannot read {path}: {error}; save it as UTF-8") from error
    except (*READ_ERRORS, pa.ArrowException) as error:
        raise StartError(f"cannot read {path}: {error}") from error
