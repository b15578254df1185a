"""Read a LoRA adapter as PEFT saves it. A setting that changes the maths is refused by name."""

import contextlib
import math
import os
import re
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from jaxserve.checkpoint.source import Source, read_json
from jaxserve.checkpoint.tensors import IN_TOWER, SafetensorsFolder
from jaxserve.errors import StartError

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_REFUSED = re.compile(
    r"use_\w+|\w+_config|lora_bias|modules_to_save|trainable_token_indices|target_parameters"
    r"|layer_replication|alora_invocation_tokens|ensure_weight_tying"
)
_HARMLESS = "use_rslora", "eva_config", "runtime_config"
_INITS_THAT_KEEP_THE_BASE = None, True, False, "gaussian", "eva", "orthogonal"
_TENSOR = re.compile(
    r"(?:base_model\.model\.)?(.+)\.(lora_(?:embedding_)?[AB]|base_layer)(?:\.default)?(?:\.weight)?"
)


class Factors(NamedTuple):
    """One module's LoRA factors. Its matrix, [out, in], gains `up @ down`."""

    down: np.ndarray  # f32[rank, in]
    up: np.ndarray  # f32[out, rank], with the scale in it
    is_for_rows: bool  # it was saved for an embedding


class Peft(NamedTuple):
    factors: dict[str, Factors]  # by module
    bases: dict[str, np.ndarray]  # PEFT saves a copy of each table that it adapts


def read_peft_folder(path: str, *, runs_tower: bool = False) -> Peft:
    """Read the adapter at `path`, which is a folder or a hub id."""
    if os.path.isfile(path):
        raise StartError(f"{path} is a file; give the folder with {CONFIG_FILE}")
    folder = Source(path, None, "the adapter").folder_with([CONFIG_FILE, WEIGHTS_FILE])
    config = read_json(folder / CONFIG_FILE, required=True)
    _check_config(config, runs_tower)
    stored = SafetensorsFolder(folder, WEIGHTS_FILE)
    names = _in_use(stored.names(), runs_tower)
    tensors = {name: stored.read(name, stored.shape(name)) for name in names}
    return read_peft(config, tensors, runs_tower=runs_tower)


def read_peft(
    config: Mapping[str, Any], tensors: Mapping[str, Any], *, runs_tower: bool = False
) -> Peft:
    """Validate an adapter's config and tensors, and return its factors by module.

    Tensors for a vision tower are refused if the model runs one. Otherwise they change nothing, and
    are dropped.
    """
    _check_config(config, runs_tower)
    modules: dict[str, dict[str, np.ndarray]] = {}
    for name in _in_use(tensors, runs_tower):
        if IN_TOWER.search(name):
            raise StartError(
                f"tensor {name} is for the vision tower, which cannot be adapted; merge the "
                "adapter into the model, or serve text alone with --language-model-only"
            )
        if not (match := _TENSOR.fullmatch(name)):
            raise StartError(f"tensor {name} is no part of a plain LoRA adapter")
        array = np.asarray(tensors[name])
        if "float" not in array.dtype.name or array.ndim != 2 or not array.size:
            raise StartError(
                f"tensor {name} is {array.dtype}{list(array.shape)}, not a matrix of floats"
            )
        if not np.isfinite(array).all():
            raise StartError(f"tensor {name} holds a NaN or an infinity")
        modules.setdefault(match[1], {})[match[2]] = array
    if not modules:
        raise StartError("it has no tensors for the text model")
    bases = {
        name: parts.pop("base_layer") for name, parts in modules.items() if "base_layer" in parts
    }
    return Peft({name: _factors(config, name, parts) for name, parts in modules.items()}, bases)


def _in_use(names: Iterable[Any], runs_tower: bool) -> list[str]:
    return sorted(name for name in map(str, names) if runs_tower or not IN_TOWER.search(name))


def _check_config(config: Mapping[str, Any], runs_tower: bool) -> None:
    allowed = {
        "peft_type": ("LORA",),
        "bias": (None, "none"),
        "init_lora_weights": _INITS_THAT_KEEP_THE_BASE,
    }
    for key, value in config.items():
        if key in ("modules_to_save", "target_parameters") and isinstance(value, list):
            value = _in_use(value, runs_tower)
        is_refused = _REFUSED.fullmatch(str(key)) and value and key not in _HARMLESS
        if is_refused or (key in allowed and value not in allowed[key]):
            raise StartError(
                f"{key}={value!s:.100} is not supported; merge the adapter into the model"
            )


def _factors(config: Mapping[str, Any], module: str, parts: dict[str, np.ndarray]) -> Factors:
    is_for_rows = "lora_embedding_A" in parts
    names = [f"lora_{'embedding_' * is_for_rows}{letter}" for letter in "AB"]
    if parts.keys() != set(names):
        raise StartError(f"{module} must have both {' and '.join(names)}, and no other")
    first, second = (parts[name].astype(np.float32) for name in names)
    rank, alpha = (
        _setting(config, module, "r", "rank_pattern"),
        _setting(config, module, "lora_alpha", "alpha_pattern"),
    )
    if (len(first), second.shape[1]) != (rank, rank):
        shapes = f"{list(first.shape)} and {list(second.shape)}"
        raise StartError(f"the tensors of {module} are {shapes}, but the config's rank is {rank:g}")
    down, up = (second.T, first.T) if is_for_rows else (first, second)
    with np.errstate(over="ignore", invalid="ignore"):
        up = up * np.float32(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))
    if not (np.isfinite(up).all() and np.isfinite(down).all()):
        raise StartError(f"with lora_alpha {alpha:g}, the values of {module} overflow float32")
    return Factors(down, up, is_for_rows)


def _setting(config: Mapping[str, Any], module: str, key: str, patterns_key: str) -> float:
    """A module's rank or alpha: the config's `key`, unless a pattern overrides it.

    The first pattern that matches the module's name, or its end after a dot, applies.
    """
    try:
        patterns = (config.get(patterns_key) or {}).items()
        overrides = (
            override
            for pattern, override in patterns
            if re.fullmatch(rf"(.*\.)?({pattern})", module)
        )
        value: Any = next(overrides, config.get(key))
    except (re.error, AttributeError, OverflowError, RecursionError) as error:
        raise StartError(f"{patterns_key} must map patterns to numbers: {error}") from error
    if isinstance(value, bool) or not isinstance(value, Real):
        raise StartError(f"{key} must be a number, not {value!r:.100}")
    with contextlib.suppress(OverflowError):  # an integer may have any number of digits
        if math.isfinite(value):
            return float(value)
    raise StartError(f"{key} must be a finite number that a float can hold")
