"""A hollow copy of a checkpoint on the hub, in which the files of weights have only their headers.

The rest of each file is a hole, which takes no disk. So the usual readers can describe every tensor
without a download.
"""

import contextlib
import dataclasses
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jaxserve.checkpoint.gguf.folder import read_settings
from jaxserve.checkpoint.gguf.header import HEADER_FILE
from jaxserve.checkpoint.gguf.remote import HubFile
from jaxserve.checkpoint.gguf.tensors import stored_shape
from jaxserve.checkpoint.source import INDEX_FILE, Source, files_in
from jaxserve.checkpoint.tensors import MAX_HEADER_BYTES
from jaxserve.errors import StartError

NUM_REQUESTS = 16  # at once
# A quantised matrix cannot be described without these values. Only a layer's first expert is.
_NEEDED = re.compile(r"(?!.*\.experts\.[1-9]).*\.(weight_shape|(weight_)?g_idx)")


@contextlib.contextmanager
def hollow_copy(source: Source) -> Iterator[Source]:
    """`source` itself if it needs no download, and otherwise a copy that lasts for the block."""
    if not (files := source.remote_weights()):
        yield source
        return
    is_gguf = files[0].name.endswith(".gguf")
    try:
        sizes = _read_gguf(files, source) if is_gguf else _read_safetensors(files)
    except OSError as error:
        raise ConnectionError(f"cannot read the headers of {source.model}: {error}") from error
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        folder = Path(scratch, source.model.partition(":")[0])  # its name may say what it is for
        for file, size in zip(files, sizes, strict=True):
            _write_with_holes(folder / file.name, file.received, size)
        copy = dataclasses.replace(source, model=str(folder / files[0].name if is_gguf else folder))
        if is_gguf:  # its settings go to the cache, under a path that is never seen again
            stack.callback(shutil.rmtree, copy.original_settings_folder())
        else:
            index = files_in(source.original_settings_folder(), [INDEX_FILE])
            for name, path in (source.settings_files() | index).items():
                _write_with_holes(folder / name, {0: path.read_bytes()}, path.stat().st_size)
        yield copy


def _read_gguf(files: list[Any], source: Source) -> list[int]:
    """Read what describes the model, and return the size of each file."""
    entries = read_settings(files, needs_tokenizer=source.tokenizer is None)[HEADER_FILE]
    sizes = {file.name: max(at + len(part) for at, part in file.received.items()) for file in files}
    for entry in entries.values():
        stored = stored_shape(entry)
        sizes[entry.path] = max(
            sizes[entry.path], entry.offset + stored.size * stored.dtype.itemsize
        )
    return [*sizes.values()]


def _read_safetensors(files: list[HubFile]) -> list[int]:
    """Read what describes the tensors, and return the size of each file."""
    with ThreadPoolExecutor(NUM_REQUESTS) as threads:
        spans = [*threads.map(_spans, files)]
        reads = [
            threads.submit(file.read, start, end - start)
            for file, by_name in zip(files, spans, strict=True)
            for name, (start, end) in by_name.items()
            if _NEEDED.fullmatch(name)
        ]
        for read in reads:
            read.result()
    return [max(end for _, end in by_name.values()) for by_name in spans]


def _spans(file: HubFile) -> dict[str, tuple[int, int]]:
    """Where each tensor starts and ends in a safetensors file. The header's name is empty."""
    try:
        if not 0 < (length := int.from_bytes(file.read(0, 8), "little")) <= MAX_HEADER_BYTES:
            raise ValueError(f"its header would have {length} bytes")
        header = json.loads(file.read(8, length))
        header.pop("__metadata__", None)
        spans = {name: entry["data_offsets"] for name, entry in header.items()}
        return {"": (0, 8 + length)} | {
            name: (8 + length + start, 8 + length + end) for name, (start, end) in spans.items()
        }
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise StartError(f"{file.name} is not a safetensors file: {error!s:.200}") from error


def _write_with_holes(path: Path, parts: dict[int, bytes], size: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.truncate(size)
        for offset, part in parts.items():
            file.seek(offset)
            file.write(part)
