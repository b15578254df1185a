"""Read a batch's lines from one file or several. They are indexed once, and read on demand."""

import bisect
import codecs
import contextlib
import gzip
import hashlib
import io
import itertools
import json
import os
import shutil
import tempfile
import zlib
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from jaxserve.errors import RequestError, StartError
from jaxserve.frontend.protocols.aliases import normalise
from jaxserve.frontend.protocols.json_reader import read_fields

# Each route that a batch serves, and the field that implies it in a line with no url.
ROUTES = {
    "/v1/chat/completions": "messages",
    "/v1/completions": "prompt",
    "/v1/systemone": "questions",
    "/v1/embeddings": "input",
    "/v1/rerank": "documents",
}
ROW_PREFIX = "batch_req_"
GZIP, PARQUET, ZIP = b"\x1f\x8b", b"PAR1", b"PK\x03\x04"  # how such files start
READ_ERRORS = OSError, UnicodeError, EOFError, zlib.error


class Line(NamedTuple):
    """One request of a batch. `fields` is an error if the line could not be parsed."""

    number: int  # from 1, as an editor counts
    place: str  # "line N" for messages, with its file if there are several
    custom_id: Any
    row_id: str  # a hash of the id and the content, which matches an output row to its line
    fields: dict[str, Any] | RequestError

    def request(self) -> tuple[str, dict[str, Any]]:
        """The line's route and body, or a RequestError."""
        if isinstance(self.fields, RequestError):
            raise self.fields
        body: Any = {name: value for name, value in self.fields.items() if name != "custom_id"}
        url = None
        if "body" in body or "url" in body:
            method, url, body = body.get("method", "POST"), body.get("url"), body.get("body")
            if str(method).upper() != "POST":
                raise RequestError("method", "must be POST")
            if not isinstance(body, dict):
                raise RequestError("body", "must be an object")
        if url is None:
            url = next((route for route, key in ROUTES.items() if key in body), None)
            if url is None:
                raise RequestError(None, f"a line needs one of body, {', '.join(ROUTES.values())}")
        url = "/v1/" + str(url).strip("/").rpartition("v1/")[2]
        if url not in ROUTES:
            raise RequestError("url", f"must be one of {', '.join(ROUTES)}")
        body = body if url == "/v1/systemone" else normalise(body)
        if body.get("stream"):
            raise RequestError("stream", "a batch cannot be streamed")
        return url, body


class _InputFile:
    """Random access to the lines of one file that are not blank."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.path, self._file = path, file
        self._numbers, self._starts, self._lengths = array("q"), array("q"), array("q")
        # Latin-1 keeps each byte one character, and lines end at LF, CRLF or CR, never at U+2028.
        text, start = io.TextIOWrapper(file, "latin-1", newline=""), 0
        for number, line in enumerate(text, 1):
            if _trimmed(line.encode("latin-1")):
                self._numbers.append(number)
                self._starts.append(start)
                self._lengths.append(len(line))
            start += len(line)
        text.detach()
        if not self._numbers:
            raise StartError(f"{path} has no requests")
        first = self._content(0)
        is_array = first.startswith(b"[") and (len(self) == 1 or not _is_json(first))
        if is_array or first == b"{":
            kind, query = ("a JSON array", "'.[]'") if is_array else ("indented JSON", ".")
            raise StartError(
                f"{path} is {kind}, and a batch needs one "
                f"request on each line; convert it with: jq -c {query} {path} > requests.jsonl"
            )

    def __len__(self) -> int:
        return len(self._numbers)

    def line(self, index: int, id_prefix: str, place_suffix: str) -> Line:
        number, content = self._numbers[index], self._content(index)
        custom_id: Any = f"{id_prefix}line-{number}"
        fields: dict[str, Any] | RequestError
        try:
            fields = read_fields(content)
            if type(written_id := fields.get("custom_id")) in (str, int):
                custom_id = written_id
            elif written_id is not None:
                raise RequestError("custom_id", "must be a string")
        except RequestError as error:
            fields = error
        digest = hashlib.blake2b(ascii(custom_id).encode() + content, digest_size=12).hexdigest()
        return Line(number, f"line {number}{place_suffix}", custom_id, ROW_PREFIX + digest, fields)

    def _content(self, index: int) -> bytes:
        return _trimmed(os.pread(self._file.fileno(), self._lengths[index], self._starts[index]))


class BatchInput:
    """The lines of all files, one file after another."""

    def __init__(self, files: Sequence[_InputFile]) -> None:
        self._files, self._name = files, " and ".join(str(file.path) for file in files)
        self._starts = [0, *itertools.accumulate(map(len, files))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Line:
        at = bisect.bisect_right(self._starts, index) - 1
        file, prefix = self._files[at], f"file-{at + 1}-" if at else ""
        suffix = f" of {file.path}" if self._files[1:] else ""
        return file.line(index - self._starts[at], prefix, suffix)

    def row_indices(self) -> dict[str, int]:
        """Each line's index by its row id. A custom_id that is used twice stops the job."""
        first_lines: dict[Any, int] = {}
        indices, repeats = {}, []
        for index in range(len(self)):
            line = self[index]
            indices[line.row_id] = index
            if (first := first_lines.setdefault(line.custom_id, index)) != index:
                places = (each.place.removeprefix("line ") for each in (self[first], line))
                repeats.append(f"{line.custom_id!r:.80} (lines {' and '.join(places)})")
        if repeats:
            more = f" and {len(repeats) - 5} more" if len(repeats) > 5 else ""
            raise StartError(f"{self._name} repeats custom_id {', '.join(repeats[:5])}{more}")
        return indices

    def digest(self) -> str:
        """A hash of all the lines."""
        digest = hashlib.blake2b(digest_size=12)
        for index in range(len(self)):
            digest.update(self[index].row_id.encode())
        return digest.hexdigest()

    def check_model(self, names: Sequence[str]) -> None:
        """Stop the job if every line asks for another model, since each row would then fail."""
        other = None
        for index in range(len(self)):
            with contextlib.suppress(RequestError):
                url, body = self[index].request()
                if url == "/v1/systemone" or (body.get("model") or names[0]) in names:
                    return
                other = other or body["model"]
        if other:
            raise StartError(
                f"no line of {self._name} asks for {names[0]}; "
                f"to answer them with it, pass --served-model-name {other!s:.100}"
            )


@contextlib.contextmanager
def open_input(*paths: Path) -> Iterator[BatchInput]:
    with contextlib.ExitStack() as files:
        yield BatchInput([files.enter_context(_open_file(path)) for path in paths])


@contextlib.contextmanager
def _open_file(path: Path) -> Iterator[_InputFile]:
    """Open and index a file. A pipe, gzip, UTF-16 or UTF-32 is first copied out as UTF-8."""
    with contextlib.ExitStack() as files:
        try:
            file: IO[bytes] = files.enter_context(path.open("rb"))
            if not file.seekable():
                file = copied(file, files.enter_context(tempfile.TemporaryFile()))
            if os.pread(file.fileno(), len(GZIP), 0) == GZIP:
                unzipped: Any = gzip.GzipFile(fileobj=file)
                file = copied(unzipped, files.enter_context(tempfile.TemporaryFile()))
            if (start := os.pread(file.fileno(), 4, 0)) in (PARQUET, ZIP):
                kind = "Parquet" if start == PARQUET else "a zip archive"
                raise StartError(f"{path} is {kind}, and requests are a text file of JSON lines")
            if not (encoding := json.detect_encoding(start)).startswith("utf-8"):
                recoded: Any = codecs.EncodedFile(file, "utf-8", encoding)
                file = copied(recoded, files.enter_context(tempfile.TemporaryFile()))
            lines = _InputFile(path, file)
        except READ_ERRORS as error:
            raise StartError(f"cannot read {path}: {error}") from error
        yield lines


def copied(source: IO[bytes], copy: IO[bytes]) -> IO[bytes]:
    shutil.copyfileobj(source, copy)
    copy.seek(0)
    return copy


def _trimmed(line: bytes) -> bytes:
    """Strip white space and a BOM, which may start any line of a concatenated file."""
    return line.removeprefix(codecs.BOM_UTF8).strip()


def _is_json(text: bytes) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
