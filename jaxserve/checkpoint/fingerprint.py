"""What tells one checkpoint from another, whatever either is called."""

import glob
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jaxserve.checkpoint.gguf.header import parts_of
from jaxserve.checkpoint.manifest import sha256_of
from jaxserve.checkpoint.source import SETTINGS, TOOL_TEMPLATE, Source, files_in
from jaxserve.checkpoint.tensors import model_files
from jaxserve.errors import StartError

_FILES = [*SETTINGS, TOOL_TEMPLATE, "*.safetensors", "*.index.json", "weights/**/*", "[0-9]_*/*"]


def fingerprint(source: Source) -> Any:
    """The commit of a hub repository, or the contents of local files."""
    if gguf := source.gguf_file:
        return [file_digest(gguf.with_name(name)) for name in parts_of(gguf.name)]
    if not (folder := Path(source.model).expanduser()).is_dir():
        return source.folder_with(["config.json", "adapter_config.json"]).name
    files = files_in(folder, [*_FILES, *map(glob.escape, sorted(model_files(folder)))])
    with ThreadPoolExecutor() as threads:
        return dict(zip(files, threads.map(file_digest, files.values()), strict=True))


def file_digest(path: Path) -> str:
    try:
        return sha256_of(path)
    except OSError as error:
        raise StartError(f"cannot read {path}: {error.strerror}") from error
