"""A checkpoint for `--load-format dummy` whose tokenizer reads the benchmark's random prompts."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from jaxserve.cli.bench.prompts import WORDS


def write_dummy(folder: Path, config: dict[str, Any]) -> str:
    """Write the config and a tokenizer to `folder`, and return its path.

    Every token has text, so that the server has as much to do as for a real model.
    """
    words = WORDS.split()
    words += [f"Ġw{token_id}" for token_id in range(len(words), config["vocab_size"])]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, words[0])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
