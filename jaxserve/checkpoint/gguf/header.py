"""The metadata and the table of tensors of a GGUF file, or of its several parts."""

import re
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import gguf
import numpy as np

from jaxserve.errors import StartError

HEADER_FILE, MAGIC = "gguf.json", b"GGUF"
FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
QUANTISED = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
QUANTISED += ["IQ4_NL", "IQ4_XS", "MXFP4"]
WIDENED = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0"]
TYPES = [*FLOATS, *QUANTISED, *WIDENED]
PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


class Entry(NamedTuple):
    """Where a tensor lies in a GGUF file, and its type."""

    path: str
    offset: int
    type: str
    shape: tuple[int, ...]  # outputs first


class GgufFile(Protocol):
    """A file on a disk or on the hub."""

    name: str

    def read(self, offset: int, num_bytes: int) -> bytes: ...

    def reader(self) -> gguf.GGUFReader: ...


class LocalFile:
    def __init__(self, path: Path) -> None:
        self.name = str(path)

    def read(self, offset: int, num_bytes: int) -> bytes:
        return np.fromfile(self.name, np.uint8, num_bytes, offset=offset).tobytes()

    def reader(self) -> gguf.GGUFReader:
        return _Reader(self.name)


class Header(NamedTuple):
    fields: dict[str, Any]
    tensors: dict[str, Entry]
    files: dict[str, GgufFile]  # by the paths of the entries

    def numbers(self, name: str) -> list[float]:
        """The values of a small vector."""
        entry = self.tensors[name]
        dtype = np.dtype(FLOATS[entry.type])
        raw = self.files[entry.path].read(entry.offset, entry.shape[0] * dtype.itemsize)
        return np.frombuffer(raw, dtype).astype(float).tolist()


class _Reader(gguf.GGUFReader):
    def _get(self, *args: Any, **options: Any) -> Any:
        """Read from a plain array: a token takes two slices, and a memmap's cost far more."""
        self.data: Any = np.asarray(self.data)
        return super()._get(*args, **options)


def parts_of(name: str) -> list[str]:
    """The names of all the files of a split model, given that of any one."""
    if not (match := PART.search(name)):
        return [name]
    return [PART.sub(f"-{index + 1:05}-of-{match[1]}", name) for index in range(int(match[1]))]


def read_header(parts: list[GgufFile]) -> Header:
    headers = [_read_part(part) for part in parts]
    tensors = {name: entry for header in headers for name, entry in header.tensors.items()}
    if headers[0].fields.get("split.count", 1) > len(parts):
        raise StartError(
            f"{parts[0].name} is one of several parts; keep the names that they came with"
        )
    for name, entry in tensors.items():
        if entry.type not in TYPES:
            supported = ", ".join(TYPES)
            raise StartError(
                f"tensor {name} is {entry.type}, which is not supported; use {supported}"
            )
    return Header(headers[0].fields, tensors, {part.name: part for part in parts})


def _read_part(part: GgufFile) -> Header:
    path = part.name
    try:
        reader = part.reader()
        fields = {name: field.contents() for name, field in reader.fields.items()}
    except (ValueError, LookupError, OverflowError, MemoryError) as error:
        raise StartError(
            f"{path} is truncated, or is not a GGUF file that we can read: {error!s:.200}"
        ) from error
    if reader.endianess != gguf.GGUFEndian.LITTLE:
        raise StartError(f"{path} is big-endian, which is not supported")
    tensors = {
        tensor.name: Entry(
            path, tensor.data_offset, tensor.tensor_type.name, tuple(tensor.shape[::-1].tolist())
        )
        for tensor in reader.tensors
    }
    return Header(fields, tensors, {path: part})
