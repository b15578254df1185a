"""The metadata and the table of tensors of a GGUF file, or of its several parts."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from jaxserve.errors import StartError

HEADER_FILE = "gguf.json"
FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
TYPES = [*FLOATS, "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "MXFP4"]
PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


class Entry(NamedTuple):
    path: str
    offset: int
    type: str
    shape: tuple[int, ...]  # outputs first


class Header(NamedTuple):
    fields: dict[str, Any]
    tensors: dict[str, Entry]


class _Reader(gguf.GGUFReader):
    def _get(self, *args: Any, **options: Any) -> Any:
        """Slices of a plain array are a fraction of a memmap's cost, and each token takes two."""
        self.data: Any = np.asarray(self.data)
        return super()._get(*args, **options)


def parts_of(name: str) -> list[str]:
    """The names of all the files of a model, from that of any one."""
    if not (match := PART.search(name)):
        return [name]
    return [PART.sub(f"-{index + 1:05}-of-{match[1]}", name) for index in range(int(match[1]))]


def read_header(paths: list[Path]) -> Header:
    headers = [_read_part(path) for path in paths]
    tensors = {name: entry for header in headers for name, entry in header.tensors.items()}
    if headers[0].fields.get("split.count", 1) > len(paths):
        raise StartError(f"{paths[0]} is one of several parts; keep the names that they came with")
    for name, entry in tensors.items():
        if entry.type not in TYPES:
            known = ", ".join(TYPES)
            raise StartError(f"tensor {name} is {entry.type}, which is not supported; use {known}")
    return Header(headers[0].fields, tensors)


def _read_part(path: Path) -> Header:
    try:
        reader = _Reader(path)
        fields = {name: field.contents() for name, field in reader.fields.items()}
    except (ValueError, LookupError, OverflowError, MemoryError) as error:
        raise StartError(
            f"{path} is truncated, or is not a GGUF file that we can read: {error!s:.200}"
        ) from error
    if reader.endianess != gguf.GGUFEndian.LITTLE:
        raise StartError(f"{path} is big-endian, which is not supported")
    tensors = {
        one.name: Entry(
            str(path), one.data_offset, one.tensor_type.name, tuple(one.shape[::-1].tolist())
        )
        for one in reader.tensors
    }
    return Header(fields, tensors)
