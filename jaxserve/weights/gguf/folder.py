"""Write out what a GGUF file says as a checkpoint's small files, once."""

import atexit
import contextlib
import functools
import hashlib
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from jaxserve.config import cache_folder
from jaxserve.errors import StartError
from jaxserve.weights.gguf.config import read_config
from jaxserve.weights.gguf.header import HEADER_FILE, parts_of, read_header
from jaxserve.weights.gguf.vocabulary import text_files


def settings_folder(path: Path) -> Path:
    """Reading a large vocabulary takes seconds, so the folder is kept in the cache."""
    paths = [path.absolute().with_name(name) for name in parts_of(path.name)]
    try:
        states = [
            (str(each), (s := each.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for each in paths
        ]
        readers = [each.read_bytes() for each in sorted(Path(__file__).parent.glob("*.py"))]
        name = hashlib.sha256(repr([states, readers]).encode()).hexdigest()[:16]
        folder = _parent(cache_folder() / "gguf") / name
        if not folder.is_dir():
            _write(folder, _files(paths))
    except OSError as error:
        raise StartError(f"cannot read {path}: {error}") from error
    return folder


def _files(paths: list[Path]) -> dict[str, Any]:
    header = read_header(paths)
    try:
        return {
            "config.json": read_config(header),
            HEADER_FILE: header.tensors,
            **text_files(header.fields),
        }
    except StartError as error:
        raise StartError(f"{paths[0]}: {error}") from error
    except Exception as error:  # a key is missing or of another type; `tokenizers` raises Exception
        raise StartError(f"{paths[0]} has metadata that cannot be used: {error!r:.200}") from error


def _write(folder: Path, files: dict[str, Any]) -> None:
    """It appears whole. Another process may be writing the same."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (partial := Path(scratch) / "folder").mkdir()
        for name, content in files.items():
            text = content if isinstance(content, str) else json.dumps(content)
            (partial / name).write_text(text, encoding="utf-8")
        with contextlib.suppress(OSError):
            partial.rename(folder)


@functools.cache
def _parent(wanted: Path) -> Path:
    """With a read-only cache, each start reads the file's header again."""
    with contextlib.suppress(OSError):
        wanted.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=wanted):
            return wanted
    atexit.register(shutil.rmtree, scratch := tempfile.mkdtemp(), ignore_errors=True)
    return Path(scratch)
