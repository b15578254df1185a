"""A D3 checkpoint's decision_config.json, read into a record. Later variants are refused here."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxserve.errors import StartError

DECISION_FILE, READOUT_FILE = "decision_config.json", "readout.safetensors"
NUM_CODES = 255
# These limits override those of preprocessor_config.json.
MIN_IMAGE_PIXELS, MAX_IMAGE_PIXELS = 65_536, 1_638_400

# What each key may hold, with its default first. Ignoring another value would change answers.
_CHOICES: dict[str, tuple[Any, ...]] = {
    "format_id": ("d3-code-readout-v1",),
    "prompt": ("d3",),
    "attention_mode": ("causal", "noncausal_full_attention"),
    "pooling": ("last",),
    "readout_dtype": ("float32", "bfloat16"),
    "prompt_layout": (None,),
    "temperature_by_questions": (None,),
}


@dataclass(frozen=True)
class DecisionConfig:
    codes: list[str]
    token_ids: list[int]
    temperature: float
    is_causal: bool
    max_length: int | None
    readout_dtype: str


def read_decision_config(config: Mapping[str, Any]) -> DecisionConfig:
    def refuse(key: str, remedy: str) -> StartError:
        return StartError(f"{DECISION_FILE}: {key} = {config.get(key)!s:.80} {remedy}")

    if config.get("format_version") != 1:
        raise refuse("format_version", "is not supported; only 1 is")
    chosen = {key: config.get(key, choices[0]) for key, choices in _CHOICES.items()}
    for key, choices in _CHOICES.items():
        if chosen[key] not in choices:
            hint = f"; use {' or '.join(choices)}" if choices[0] else ""
            raise refuse(key, f"is not supported{hint}")
    for key in ("codes", "token_ids"):
        if not isinstance(config.get(key), list) or len(config[key]) != NUM_CODES:
            raise refuse(key, f"must be a list of {NUM_CODES}")
    temperature, max_length = config.get("temperature", 1.0), config.get("max_length")
    if type(temperature) not in (int, float) or not 0 < temperature < math.inf:
        raise refuse("temperature", "must be a positive number")
    if max_length is not None and (type(max_length) is not int or max_length < 1):
        raise refuse("max_length", "must be null or a positive whole number")
    return DecisionConfig(
        codes=config["codes"],
        token_ids=config["token_ids"],
        temperature=temperature,
        is_causal=chosen["attention_mode"] == "causal",
        max_length=max_length,
        readout_dtype=chosen["readout_dtype"],
    )
