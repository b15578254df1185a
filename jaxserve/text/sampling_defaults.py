"""The sampling fields that a request may leave out, from generation_config.json and the flags."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxserve.checkpoint.source import read_json
from jaxserve.config import EngineConfig
from jaxserve.errors import RequestError, StartError
from jaxserve.request import SamplingParams

_NUMBERS = (
    *("temperature", "top_k", "top_p", "min_p", "max_new_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


def read_sampling_defaults(
    generation: Mapping[str, Any], config: EngineConfig, vocab_size: int
) -> tuple[dict[str, Any], int | None]:
    """The default fields, and the default `max_tokens`. `generation` is the model's own file."""
    if config.generation_config == "vllm":
        generation = {}
    elif config.generation_config != "auto":
        path = Path(config.generation_config).expanduser() / "generation_config.json"
        generation = read_json(path, required=True)
    override, flag = config.override_generation_config or {}, "--override-generation-config"
    for key in override.keys() - {*_NUMBERS, "do_sample", "suppress_tokens"}:
        raise StartError(f"{flag}: {key} is not supported; it takes {', '.join(_NUMBERS)}")
    if "do_sample" in override:
        generation = {**generation, "do_sample": override["do_sample"]}
    defaults = _fields(generation, vocab_size, "generation_config.json")
    defaults |= _fields(override, vocab_size, flag)
    return defaults, defaults.pop("max_new_tokens", None)


def _fields(generation: Mapping[str, Any], vocab_size: int, source: str) -> dict[str, Any]:
    fields = {key: generation[key] for key in _NUMBERS if generation.get(key) is not None}
    if generation.get("do_sample") is False:
        fields["temperature"] = 0.0
    for key, value in fields.items():
        is_count = key in ("top_k", "max_new_tokens")
        if not isinstance(value, int | float) or (is_count and value % 1):
            kind = "whole number" if is_count and isinstance(value, float) else "number"
            raise StartError(f"{source}: {key} must be a {kind}, not {value!r}")
        fields[key] = int(value) if is_count else value
    if suppressed := generation.get("suppress_tokens"):
        if not isinstance(suppressed, list) or not all(
            token_id in range(vocab_size) for token_id in suppressed
        ):
            raise StartError(f"{source}: suppress_tokens must be a list of token ids")
        fields["logit_bias"] = dict.fromkeys(map(int, suppressed), -100.0)
    try:
        SamplingParams(**{key.replace("new_", ""): value for key, value in fields.items()})
    except RequestError as error:
        raise StartError(f"{source}: {error}") from error
    return fields
