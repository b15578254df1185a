"""What tells one checkpoint from another, whatever either is called."""

import glob
import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jaxserve.checkpoint.gguf.header import parts_of
from jaxserve.checkpoint.manifest import sha256_of
from jaxserve.checkpoint.source import SETTINGS, TOOL_TEMPLATE, Source, files_in
from jaxserve.checkpoint.tensors import model_files
from jaxserve.errors import StartError

NUM_SAMPLES, SAMPLE_BYTES = 1024, 4096  # in each file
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


def sampled_fingerprint(source: Source) -> str:
    """A digest of the config and of blocks from all over the weights, wherever they came from.

    It tells fine-tunes apart in a moment, but may miss a few changed values in a large file.
    """
    if gguf := source.gguf_file:
        paths = [*map(gguf.with_name, parts_of(gguf.name))]
    else:
        folder = source.weights_folder()
        names = ["config.json", "weights/**/*", *map(glob.escape, model_files(folder))]
        paths = [path for _, path in sorted(files_in(folder, names).items())]
    with ThreadPoolExecutor() as threads:
        return hashlib.blake2b(b"".join(threads.map(_sample, paths)), digest_size=8).hexdigest()


def _sample(path: Path) -> bytes:
    try:
        digest = hashlib.blake2b(b"%d" % (size := path.stat().st_size))
        with path.open("rb") as file:
            for offset in range(0, size, max(size // NUM_SAMPLES, SAMPLE_BYTES)):
                digest.update(os.pread(file.fileno(), SAMPLE_BYTES, offset))
    except OSError as error:
        raise StartError(f"cannot read {path}: {error.strerror}") from error
    return digest.digest()
