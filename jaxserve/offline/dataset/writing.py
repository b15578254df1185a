"""Write a data set's rows with their answers, as Parquet, CSV or JSON lines."""

import contextlib
import csv
import gzip
import io
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
import pydantic_core

from jaxserve.errors import StartError
from jaxserve.offline.dataset.journal import Answer
from jaxserve.offline.dataset.reading import Block, DataSet, Record

SUFFIXES = ".parquet", ".csv", ".tsv", ".jsonl", ".ndjson", ".json"
ROW_GROUP_BYTES = 2**25
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?")
_UNFIT = pa.ArrowException, OverflowError, TypeError, ValueError  # values that have no one type


def output_format(path: Path) -> tuple[str, bool]:
    """The suffix that names an output's format, and whether it is gzipped."""
    is_gzipped = path.suffix.lower() == ".gz"
    suffix = (path.with_suffix("") if is_gzipped else path).suffix.lower()
    if suffix not in SUFFIXES[is_gzipped:]:
        raise StartError(f"the output {path} must end in .parquet, .csv, .jsonl or .jsonl.gz")
    return suffix, is_gzipped


def output_names(columns: list[str]) -> dict[str, str]:
    """Each input column's name in the output, where it yields to the columns that a job adds."""
    names = {}
    for column in columns:
        name = column
        while name in Answer._fields or (name != column and name in columns):
            name = f"input_{name}"
        names[column] = name
    return names


def write_output(path: Path, data: DataSet, shard: slice, answers: Iterator[Answer]) -> None:
    """Write the shard's rows and their answers. The file appears whole or not at all."""
    (suffix, is_gzipped), names = output_format(path), output_names(data.columns)
    partial, header = path.with_name(f".{path.name}.partial"), [*names.values(), *Answer._fields]
    records = (
        {names[column]: value for column, value in record.items()} | next(answers)._asdict()
        for block in data.blocks(shard)
        for record in _records(block)
    )
    try:
        with partial.open("wb") as file:
            with gzip.open(file, "wb") if is_gzipped else contextlib.nullcontext(file) as opened:
                stream: Any = opened
                if suffix == ".parquet":
                    _write_parquet(stream, header, lambda: data.blocks(shard), data, answers)
                elif suffix in (".csv", ".tsv"):
                    _write_csv(stream, header, records, "," if suffix == ".csv" else "\t")
                else:
                    stream.writelines(_json(record) + b"\n" for record in records)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, pa.ArrowException) as error:
        raise StartError(f"cannot write {path}: {error}; the same command resumes") from error
    finally:
        partial.unlink(missing_ok=True)


def _records(block: Block) -> list[Record]:
    if isinstance(block, list):
        return block
    columns = [column.cast(_with_times_as_text(column.type)) for column in block.columns]
    return pa.record_batch(columns, names=block.schema.names).to_pylist()


def _with_times_as_text(kind: Any) -> Any:
    """The type with text in place of times, at any depth, since Python has no nanoseconds."""
    if pa.types.is_timestamp(kind) or pa.types.is_time(kind) or kind == pa.duration("ns"):
        return pa.string()
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_with_times_as_text(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(*map(_with_times_as_text, (kind.key_type, kind.item_type)))
    is_list = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    return pa.large_list(_with_times_as_text(kind.value_type)) if is_list else kind


def _json(value: Any) -> bytes:
    return pydantic_core.to_json(value, bytes_mode="base64", inf_nan_mode="null", fallback=str)


def _text(value: Any) -> str | None:
    if isinstance(value, list | dict):
        return _json(value).decode()
    return value if value is None or isinstance(value, str) else _json(value).decode().strip('"')


def _write_csv(
    file: IO[bytes], header: list[str], records: Iterable[Record], delimiter: str
) -> None:
    """Write CSV for a spreadsheet, which needs a BOM to read UTF-8 and must run no formula."""

    def cell(value: Any) -> str:
        text = _text(value) or ""
        return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text

    text = io.TextIOWrapper(file, "utf-8-sig", newline="")
    # A spreadsheet that splits at semicolons would start a cell inside a value that has no quotes.
    writer = csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_ALL)
    writer.writerow(map(cell, header))
    writer.writerows([cell(record.get(name)) for name in header] for record in records)
    text.detach()


def _write_parquet(
    file: IO[bytes],
    header: list[str],
    blocks: Callable[[], Iterator[Block]],
    data: DataSet,
    answers: Iterator[Answer],
) -> None:
    inferred = {} if data.schema else _infer_types(data.columns, blocks)
    types = (
        data.schema.types
        if data.schema
        else [pa.string() if x is None else x for x in inferred.values()]
    )
    schema = pa.schema(zip(header, [*types, *[pa.string()] * len(Answer._fields)], strict=True))
    with pq.ParquetWriter(file, schema) as writer:
        held, num_bytes = [], 0
        for block in blocks():
            columns = [_column(block, *x) for x in inferred.items()] if inferred else block.columns
            added = zip(*itertools.islice(answers, len(block)), strict=True)
            held.append(pa.record_batch([*columns, *added], schema=schema))
            if (num_bytes := num_bytes + held[-1].nbytes) >= ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(held))
                held, num_bytes = [], 0
        if held:
            writer.write_table(pa.Table.from_batches(held))


def _infer_types(columns: list[str], blocks: Callable[[], Iterator[Block]]) -> dict[str, Any]:
    """A type that holds all of each column's values, or None if they must be written as text."""
    types: dict[str, Any] = dict.fromkeys(columns, pa.null())

    def widened(block: Block, name: str) -> Any:
        values = [record.get(name) for record in block]
        if {bool, float} <= {*map(type, values)}:
            raise TypeError("Arrow would turn true into 1.0")
        seen = types[name], pa.array(values).type
        schemas = [pa.schema({name: kind}) for kind in seen]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]

    def checked(block: Block, name: str) -> Any:
        pq.write_table(
            pa.table({name: _column(block[:1], name, types[name])}), pa.MockOutputStream()
        )
        return _column(block, name, types[name]).type

    for settle in (widened, checked):
        for block in blocks():
            for name in [name for name in columns if types[name] is not None]:
                try:
                    types[name] = settle(block, name)
                except _UNFIT:
                    types[name] = None
    return types


def _column(records: list[Record], name: str, kind: Any) -> pa.Array:
    values = [record.get(name) for record in records]
    return pa.array([*map(_text, values)], pa.string()) if kind is None else pa.array(values, kind)
