"""Turn a GGUF file's metadata into a checkpoint's small files, in a cached folder."""

import json
from pathlib import Path
from typing import Any

from jaxserve.checkpoint.cache import cached_folder, file_state
from jaxserve.checkpoint.configs.families import read_architecture
from jaxserve.checkpoint.gguf.config import read_config
from jaxserve.checkpoint.gguf.header import HEADER_FILE, GgufFile, LocalFile, parts_of, read_header
from jaxserve.checkpoint.gguf.views import views_of
from jaxserve.checkpoint.gguf.vocabulary import text_files
from jaxserve.config import cache_folder
from jaxserve.errors import StartError


def settings_folder(path: Path, *, needs_tokenizer: bool = True) -> Path:
    """The folder of small files for a GGUF file.

    It is kept in the cache, since reading a large vocabulary takes seconds.
    """
    paths = [path.absolute().with_name(name) for name in parts_of(path.name)]

    def files() -> dict[str, bytes]:
        settings = read_settings([*map(LocalFile, paths)], needs_tokenizer=needs_tokenizer)
        return {
            name: (content if isinstance(content, str) else json.dumps(content)).encode()
            for name, content in settings.items()
        }

    try:
        readers = [each.read_bytes() for each in sorted(Path(__file__).parent.glob("*.py"))]
        key = [*map(file_state, paths)], readers, needs_tokenizer
        return cached_folder(cache_folder() / "gguf", key, files)
    except OSError as error:
        raise StartError(f"cannot read {path}: {error}") from error


def read_settings(parts: list[GgufFile], *, needs_tokenizer: bool) -> dict[str, Any]:
    """Each small file's text or JSON object, by name. A model that we cannot serve is refused."""
    header = read_header(parts)
    try:
        config = read_config(header)
        arch = read_architecture(config)
        for name, entry in header.tensors.items():
            list(views_of(name, entry.shape, arch, has_adjacent_pairs=False))
        texts = text_files(header.fields, needs_tokenizer=needs_tokenizer)
    except StartError as error:
        raise StartError(f"{parts[0].name}: {error}") from error
    except OSError:
        raise
    except Exception as error:  # a key is missing or of another type; `tokenizers` raises Exception
        raise StartError(
            f"{parts[0].name} has metadata that cannot be used: {error!r:.200}"
        ) from error
    return {"config.json": config, HEADER_FILE: header.tensors, **texts}
