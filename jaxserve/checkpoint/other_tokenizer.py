"""A model's small files with those of `--tokenizer` in place of its own, as one folder.

Whatever reads a tokenizer or a template then finds the right one, in either process.
"""

import fnmatch
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxserve.checkpoint.cache import cached_folder, file_state
from jaxserve.config import cache_folder
from jaxserve.errors import StartError

TOKENIZER_FILE, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
_SPECIAL_TOKENS = TOKENIZER_CONFIG, "special_tokens_map.json"


def with_tokenizer(model: Mapping[str, Path], other: Mapping[str, Path]) -> Path:
    """A cached folder that merges two checkpoints' small files, each given by relative path.

    The model keeps its template, and the names of its special tokens, if the other has none.
    """

    def make() -> dict[str, bytes]:
        config, model_config = (
            _read_object(files.get(TOKENIZER_CONFIG)) for files in (other, model)
        )
        has_template = config.get("chat_template") or any(map(_is_template, other))

        def is_replaced(name: str) -> bool:
            if _is_template(name):
                return bool(has_template)
            return name == TOKENIZER_FILE or (name in _SPECIAL_TOKENS and bool(config))

        paths = {name: path for name, path in model.items() if not is_replaced(name)}
        paths |= {name: path for name, path in other.items() if is_replaced(name)}
        files = {name: path.read_bytes() for name, path in paths.items()}
        if config and not has_template:
            config["chat_template"] = model_config.get("chat_template")
            files[TOKENIZER_CONFIG] = json.dumps(config).encode()
        return files

    try:
        key = [sorted(map(file_state, files.values())) for files in (model, other)]
        return cached_folder(cache_folder() / "tokenizers", key, make)
    except OSError as error:
        raise StartError(f"--tokenizer: {error}") from error


def read_vocabulary(folder: Path) -> dict[str, int]:
    """The tokenizer's vocabulary without added tokens, or an empty one if it cannot be read."""
    try:
        vocabulary = json.loads((folder / TOKENIZER_FILE).read_bytes())["model"]["vocab"]
        if isinstance(vocabulary, dict):
            return vocabulary
        return {piece: token_id for token_id, (piece, _) in enumerate(vocabulary)}
    except (OSError, ValueError, LookupError, TypeError):
        return {}


def _is_template(name: str) -> bool:
    return fnmatch.fnmatch(name, "*chat_template*")


def _read_object(path: Path | None) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path else {}
    except (ValueError, TypeError) as error:
        raise StartError(f"{path} does not hold a JSON object: {error}") from error
