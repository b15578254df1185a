"""Turn the arguments of `LLM` and its methods into an engine config and request bodies."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pydantic

from jaxserve.config import EngineConfig
from jaxserve.errors import RequestError, StartError
from jaxserve.frontend.protocols.aliases import is_known, normalise
from jaxserve.frontend.protocols.reply import Json
from jaxserve.frontend.protocols.schemas import ChatBody, CompletionBody
from jaxserve.request import SamplingParams

_IGNORED_VLLM_OPTIONS = (
    *("trust_remote_code", "enforce_eager", "disable_log_stats", "swap_space"),
    *("enable_sleep_mode", "max_cpu_loras"),
)
NO_LIMIT = 2**62  # as `max_tokens`, which is then cut to the window
Sampling = SamplingParams | Sequence[SamplingParams] | None


def engine_config(model: str | os.PathLike[str], options: dict[str, Any]) -> EngineConfig:
    options = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in options.items()}
    options = {name: value for name, value in options.items() if name not in _IGNORED_VLLM_OPTIONS}
    if options.get("nnodes", 1) != 1:
        raise StartError("nnodes: call jax.distributed.initialize, and pass devices=jax.devices()")
    if not isinstance(modules := options.pop("lora_modules", None) or {}, Mapping):
        raise StartError("lora_modules must map names to paths")
    options["lora_modules"] = tuple((name, os.fspath(path)) for name, path in modules.items())
    if isinstance(names := options.get("served_model_name"), list | tuple) and names:
        options |= {"served_model_name": names[0], "other_model_names": tuple(names[1:])}
    for kind, count in (options.pop("limit_mm_per_prompt", None) or {}).items():
        options |= {} if kind == "audio" else {f"max_{kind}s": count}
    if "return_routed_experts" in options:
        options["enable_return_routed_experts"] = options.pop("return_routed_experts")
    if (devices := options.pop("devices", None)) is not None:
        options["devices"] = tuple(np.ravel(devices).tolist())
        if not options["devices"]:
            raise StartError("devices: there must be at least one")
        options.setdefault("tensor_parallel_size", len(options["devices"]))
    return EngineConfig(os.fspath(model), **options)


def completion_bodies(prompts: Any, sampling: Sampling, fields: Json) -> list[Json]:
    check_keywords(fields, CompletionBody)
    prompts = as_many(prompts)
    per_prompt = _sampling_fields(sampling, len(prompts))
    return [
        {**sampling_fields, **normalise(fields), "prompt": [prompt_of(prompt)]}
        for prompt, sampling_fields in zip(prompts, per_prompt, strict=True)
    ]


def chat_bodies(messages: Any, sampling: Sampling, fields: Json) -> list[Json]:
    check_keywords(fields, ChatBody)
    messages = plain(messages)
    is_many = isinstance(messages, list) and all(isinstance(each, list) for each in messages)
    conversations, bodies = messages if is_many else [messages], []
    for conversation, sampling_fields in zip(
        conversations, _sampling_fields(sampling, len(conversations)), strict=True
    ):
        if (num_top := sampling_fields.get("logprobs")) is not None:
            sampling_fields = sampling_fields | {"logprobs": True, "top_logprobs": num_top}
        bodies.append({**sampling_fields, **normalise(fields), "messages": conversation})
    return bodies


def check_keywords(fields: Json, schema: type[pydantic.BaseModel]) -> None:
    """Raise a TypeError for an unknown field. The server only logs one, but here it is a typo."""
    taken = {*schema.model_fields, *(field.alias for field in schema.model_fields.values())}
    for name in normalise(fields):
        if name not in taken and not is_known(name):
            raise TypeError(f"got an unexpected keyword argument {name!r}")


def for_each_prompt(lora: Any, count: int) -> list[Any]:
    """One `lora_request` for each of `count` prompts, from a single one or a list."""
    if not isinstance(lora, list | tuple):
        return [lora] * count
    if len(lora) != count:
        raise RequestError("lora_request", f"there are {len(lora)} for {count} prompts")
    return list(lora)


def as_many(prompts: Any) -> list[Any]:
    """A list of prompts, from either one prompt or several."""
    prompts = plain(prompts)
    return (
        [prompts]
        if not isinstance(prompts, list) or (prompts and isinstance(prompts[0], int))
        else prompts
    )


def _sampling_fields(sampling: Sampling, count: int) -> list[Json]:
    """The sampling fields of each of `count` prompts."""
    if sampling is None or isinstance(sampling, SamplingParams):
        return [_as_fields(sampling) if sampling else {}] * count
    if len(sampling) != count:
        raise RequestError("sampling_params", f"there are {len(sampling)} for {count} prompts")
    return list(map(_as_fields, sampling))


def _as_fields(params: SamplingParams) -> Json:
    """`params` as request fields. `max_tokens=None` runs to the end of the window."""
    return dataclasses.asdict(params) | (
        {"max_tokens": NO_LIMIT} if params.max_tokens is None else {}
    )


def prompt_of(prompt: Any) -> Any:
    """The text or token ids of a prompt, which may be in one of vLLM's dicts."""
    if not isinstance(prompt, dict):
        return prompt
    if prompt.keys() not in ({"prompt"}, {"prompt_token_ids"}):
        raise RequestError(
            "prompt", "a dict must have prompt or prompt_token_ids, and nothing else"
        )
    return next(iter(prompt.values()))


def plain(value: Any) -> Any:
    """The value as it would arrive over HTTP: tuples and arrays become lists."""

    def as_list(array: Any) -> Any:
        if not hasattr(array, "tolist"):
            raise TypeError(f"a request cannot hold a {type(array).__name__}")
        return array.tolist()

    return json.loads(json.dumps(value, default=as_list))
