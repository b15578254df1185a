"""The models that `serve` was given, each with its own flags over those that all share."""

import argparse
import copy
import json
from pathlib import Path
from typing import NoReturn

from jaxserve.cli.engine_flags import (
    add_engine_flags,
    engine_config,
    engine_flag_values,
    with_runner,
)
from jaxserve.cli.vllm_flags import normalise_entry
from jaxserve.config import EngineConfig
from jaxserve.errors import StartError
from jaxserve.link.messages import ModelSet


def model_set(args: argparse.Namespace) -> ModelSet:
    shared = copy.copy(args)
    shared.chat_template = _read_if_pipe(args.chat_template)
    entries = [[("model", [name])] for name in args.named_models]
    if not entries and args.models:
        entries = [*map(_entry, args.models)]
    if len(entries) > 1 and args.served_model_name:
        if len(args.served_model_name) != len(entries):
            raise StartError("with several models, --served-model-name takes one name for each")
        for entry, name in zip(entries, args.served_model_name, strict=True):
            entry.insert(0, ("served-model-name", [name]))
        shared.served_model_name = None
    configs = [_config(shared, entry, at) for at, entry in enumerate(entries or [[]], 1)]
    max_loaded = min(args.max_loaded_models or len(configs), len(configs))
    return ModelSet(configs, engine_flag_values(shared), max_loaded)


def _entry(text: str) -> list[tuple[str, list[str]]]:
    try:
        entry = [(str(key), [*map(str, values)]) for key, values in json.loads(text)]
    except (ValueError, TypeError):
        raise StartError("--models is not a flag; write models: in a --config file") from None
    if not dict(entry).get("model"):
        raise StartError("--config: each entry of models needs a model")
    return entry


def _config(
    shared: argparse.Namespace, entry: list[tuple[str, list[str]]], at: int
) -> EngineConfig:
    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise StartError(f"model {at}: {message}")

    add_engine_flags(parser := Parser(allow_abbrev=False, add_help=False))
    words = normalise_entry(entry, parser, f"--config, model {at}")
    args = parser.parse_args(words, copy.copy(shared))
    args.chat_template = _read_if_pipe(args.chat_template)
    return with_runner(engine_config(args), args.runner)


def _read_if_pipe(template: str | None) -> str | None:
    """A template in a pipe, as its source. Only this process can read it, and only once."""
    try:
        path = Path(template or ".").expanduser()
        is_pipe = path.is_fifo()
    except (OSError, RuntimeError):  # it is a template's source, and too long for a path
        return template
    if not is_pipe:
        return template
    from jaxserve.text.settings import read_template

    return read_template(path)
