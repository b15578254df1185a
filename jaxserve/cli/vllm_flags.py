"""Read a command line that was written for `vllm serve`: respell it, or refuse a flag by name."""

import argparse
import dataclasses
import itertools
import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from jaxserve.config import EngineConfig
from jaxserve.errors import StartError

logger = logging.getLogger(__name__)

ADVICE = "a flag takes one value, and docs/from-vllm.md says which of vLLM's are understood"
_NAMES = {
    "-tp": "--tensor-parallel-size",
    "-q": "--quantization",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "--speculative-model": "--draft",
    "--disable-uvicorn-access-log": "--no-access-log",
    "--convert": "--task",
}
# For a flag, our value in place of each of theirs. None leaves the flag out.
_VALUES: dict[str, dict[str, str | None]] = {
    "--dtype": {"bf16": "bfloat16", "float": "float32", "fp32": "float32"},
    "--kv-cache-dtype": {"fp8_e4m3": "fp8"},
    "--load-format": dict.fromkeys(["safetensors", "gguf", "hf"]),
    "--max-model-len": dict.fromkeys(["-1", "auto"]),
    "--task": {"embedding": "embed", "classify": "score", "none": None},
    "--draft": {"[ngram]": "ngram"},
    "--attention-backend": dict.fromkeys(["FLASH_ATTN", "FLASHINFER", "TRITON_ATTN"]),
    # These are read from the checkpoint.
    "--quantization": dict.fromkeys(
        [
            "awq",
            "awq_marlin",
            "gptq",
            "gptq_marlin",
            "compressed-tensors",
            "mxfp4",
            "gguf",
            "moe_wna16",
        ]
    ),
}
# What they ask for is done anyway, or cannot change a reply.
_IDLE_SWITCHES = [
    "enable-auto-tool-choice",
    "enable-chunked-prefill",
    "enable-reasoning",
    "trust-remote-code",
    "enforce-eager",
    "async-scheduling",
    "enable-expert-parallel",
    "disable-log-requests",
    "disable-log-stats",
    "enable-log-requests",
    "disable-custom-all-reduce",
    "enable-prompt-tokens-details",
    "enable-request-id-headers",
    "disable-fastapi-docs",
    "use-tqdm-on-load",
    "enable-sleep-mode",
    "fully-sharded-loras",
    "disable-cascade-attn",
    "disable-hybrid-kv-cache-manager",
    "disable-frontend-multiprocessing",
    "enable-server-load-tracking",
    *(f"-O{level}" for level in range(4)),
]
_IDLE_OPTIONS = [
    "tool-call-parser",
    "reasoning-parser",
    "swap-space",
    "block-size",
    "compilation-config",
    "uvicorn-log-level",
    "distributed-executor-backend",
    "limit-mm-per-prompt",
    "max-seq-len-to-capture",
    "mm-encoder-tp-mode",
    "mm-processor-cache-type",
    "mm-processor-cache-gb",
    "max-cudagraph-capture-size",
    "max-log-len",
    "chat-template-content-format",
    "mamba-cache-mode",
    "runner",
    "max-cpu-loras",
    "guided-decoding-backend",
    "cuda-graph-sizes",
    "stream-interval",
    "api-server-count",
    "max-parallel-loading-workers",
    "long-prefill-token-threshold",
    "prefix-caching-hash-algo",
    "tool-parser-plugin",
    "reasoning-parser-plugin",
]
_EDIT = "edit config.json in a copy of the checkpoint"
_OWN_FILES = "leave it out; the model is read from transformers' files"
# What we lack: the values that ask for nothing, and the nearest that we have.
_LACKED: dict[str, tuple[tuple[str, ...], str]] = {
    "--pipeline-parallel-size": (("1",), "use --tensor-parallel-size"),
    "--data-parallel-size": (("1",), "run one server for each card, behind a router"),
    "--cpu-offload-gb": (("0",), "use --quantization to make the weights smaller"),
    "--kv-cache-memory-bytes": ((), "use --kv-cache-tokens"),
    "--num-gpu-blocks-override": ((), "use --kv-cache-tokens"),
    "--download-dir": ((), "set HF_HUB_CACHE"),
    "--hf-token": ((), "set HF_TOKEN"),
    "--rope-scaling": ((), _EDIT),
    "--rope-theta": ((), _EDIT),
    "--disable-sliding-window": ((), "use --max-model-len"),
    "--tokenizer-mode": (("auto", "hf"), _OWN_FILES),
    "--config-format": (("auto", "hf"), _OWN_FILES),
    "--generation-config": (("auto",), "send sampling fields with each request"),
    "--override-generation-config": ((), "edit generation_config.json in a copy of the checkpoint"),
    "--default-chat-template-kwargs": ((), "send chat_template_kwargs, or use --chat-template"),
    "--mm-processor-kwargs": ((), "use --max-image-pixels"),
    "--pooler-config": ((), "edit 1_Pooling/config.json in a copy of the checkpoint"),
    "--logprobs-mode": (("raw_logprobs",), "logprobs are always raw"),
    "--max-logprobs": (tuple(map(str, range(21))), "a request may ask for up to 20"),
    "--scheduling-policy": (("fcfs",), "requests are served in order"),
    "--logits-processors": ((), "use logit_bias or structured_outputs"),
    "--device": (("auto",), "JAX takes a GPU if it has one; JAX_PLATFORMS=cpu forbids that"),
    "--structured-outputs-config": ((), "send structured_outputs with each request"),
    "--override-pooler-config": ((), "edit 1_Pooling/config.json in a copy of the checkpoint"),
    "--calculate-kv-scales": ((), "leave it out; --kv-cache-dtype fp8 needs no calibration"),
    "--response-role": (("assistant",), "replies are always the assistant's"),
    "--allow-credentials": ((), "use --allowed-origins, and send the key in a header"),
    "--root-path": ((), "have the proxy strip the prefix"),
    "--lora-dtype": (("auto",), "adapters take --dtype"),
    **dict.fromkeys(["--ssl-keyfile", "--ssl-certfile"], ((), "put a TLS proxy in front")),
}
_LACKED_VALUES = {
    "--dtype": (("half", "float16"), "use bfloat16"),
    "--kv-cache-dtype": (("fp8_e5m2",), "use fp8, which is e4m3"),
    "--load-format": (("mistral",), _OWN_FILES),
    "--quantization": (("bitsandbytes", "modelopt", "torchao"), "use int4, int8 or fp8"),
}
_ON_BY_DEFAULT = {
    "access_log",
    *(f.name for f in dataclasses.fields(EngineConfig) if f.default is True),
}
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*(=.*)?", re.DOTALL)

Flag = tuple[str, list[str]]  # its name and its values. The first of a line has no name.


def respelt(argv: Sequence[str]) -> list[str]:
    """The command line wins over its --config file."""
    bare, *flags = _split(argv)
    if ("--config", []) in flags:
        raise StartError("--config needs a file")
    files = [values[0] for name, values in flags if name == "--config"]
    given = {name for name, _ in flags}
    filed = (flag for path in files for flag in _from_file(Path(path)))
    flags = [*(flag for flag in filed if flag[0] not in given), *flags]
    return [*bare[1], *(word for flag in _undotted(flags) for word in _words(*flag))]


def settle_model(args: argparse.Namespace, argv: Sequence[str]) -> None:
    """MODEL wins over a file's model. Beside --model, it is a word too many of some other flag."""
    if named := getattr(args, "named_model", None):
        if named != args.model and "--model" in dict(_split(argv)):
            raise StartError(f"there is a bare word beside --model; {ADVICE}")
        args.model = named


def _undotted(flags: list[Flag]) -> list[Flag]:
    """`--flag.key value` sets one key of that flag's object."""
    whole = [flag for flag in flags if "." not in flag[0]]
    for name, values in (flag for flag in flags if "." in flag[0]):
        outer, _, key = name.partition(".")
        first, *rest = dict(whole).get(outer) or ["{}"]
        try:
            keys = _object(outer, first) | {key: yaml.safe_load(" ".join(values[:1]))}
        except yaml.YAMLError as error:
            raise StartError(f"cannot read the value of {name}: {error}") from error
        whole = [flag for flag in whole if flag[0] != outer]
        whole.append((outer, [json.dumps(keys, default=str), *rest, *values[1:]]))
    return whole


def _split(argv: Sequence[str]) -> list[Flag]:
    flags: list[Flag] = [("", [])]
    for word in argv:
        if not _FLAG.fullmatch(word):
            flags[-1][1].append(word)
            continue
        name, has_value, value = word.partition("=")
        name, dot, key = name.partition(".")
        name = name.replace("_", "-")
        flags.append((_NAMES.get(name, name) + dot + key, [value] if has_value else []))
    return flags


def _from_file(path: Path) -> list[Flag]:
    try:
        keys = yaml.safe_load(path.read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise StartError(f"cannot read --config {path}: {error}") from error
    if not isinstance(keys, dict):
        raise StartError(f"--config {path} must be YAML that maps flags to their values")
    words = []
    for key, value in keys.items():
        if isinstance(value, list) and len(value) == 1:
            (value,) = value
        if isinstance(value, list) and (own := str(key).replace("_", "-")) not in _IDLE_OPTIONS:
            if own not in ("lora-modules", "allowed-origins"):
                raise StartError(f"--config {path}: {key} takes one value, not a list")
            words += [f"--{key}", *(x if isinstance(x, str) else json.dumps(x) for x in value)]
        elif isinstance(value, bool):
            is_on_anyway = str(key).replace("-", "_") in _ON_BY_DEFAULT
            words += [f"--{key}"] if value else [f"--no-{key}"] * is_on_anyway
        elif value is not None:
            words.append(
                f"--{key}={json.dumps(value) if isinstance(value, dict | list) else value}"
            )
    return _split(words)[1:]


def _words(name: str, values: list[str]) -> Iterator[str]:
    """A word after a flag's value may be the model."""
    first, own = values[0] if values else None, name.removeprefix("--")
    if own.removeprefix("no-") in _IDLE_SWITCHES:
        yield from values
    elif own in _IDLE_OPTIONS or name == "--config":
        yield from values[1:]
    elif name in _LACKED or first in _LACKED_VALUES.get(name, ((), ""))[0]:
        harmless, nearest = _LACKED.get(name) or ((), _LACKED_VALUES[name][1])
        if first not in harmless:
            raise StartError(
                f"{name}{f' {first}' if name in _LACKED_VALUES else ''} is not supported; {nearest}"
            )
        yield from values[1:]
    elif name in _READERS:
        yield from itertools.chain(_READERS[name](_object(name, first)), values[1:])
    elif first is None:
        yield name
    elif (value := _VALUES.get(name, {}).get(first, first)) is None:
        yield from values[1:]
    else:
        yield from (
            [f"{name}={value}", *values[1:]]
            if value.startswith("-")
            else [name, value, *values[1:]]
        )


def _object(name: str, text: str | None) -> dict[str, Any]:
    try:
        keys = json.loads(text or "")
    except ValueError as error:
        raise StartError(f"{name} is not valid JSON: {error}") from error
    if not isinstance(keys, dict):
        raise StartError(f"{name} must be a JSON object")
    return keys


def _speculative_config(keys: dict[str, Any]) -> Iterator[str]:
    """Drafts never change a reply, so keys that only tune them are passed over."""
    method, model = keys.pop("method", None), keys.pop("model", None)
    if str(method).startswith("ngram") or model in ("ngram", "[ngram]"):
        model = "ngram"
    elif method not in (None, "draft_model", "dflash", "dspark"):
        nearest = "use ngram, or a model with draft_model, dflash or dspark"
        raise StartError(f"--speculative-config: the method {method} is not supported; {nearest}")
    if not model:
        raise StartError("--speculative-config needs a model, or the method ngram")
    yield f"--draft={model}"
    if (count := keys.pop("num_speculative_tokens", None)) is not None:
        yield f"--num-speculative-tokens={count}"
    if keys:
        logger.warning("Ignoring %s in --speculative-config", ", ".join(keys))


def _hf_overrides(keys: dict[str, Any]) -> Iterator[str]:
    """Only those with which vLLM serves Qwen3's rerankers, and lets `dimensions` through."""
    if keys.pop("classifier_from_token", None) == ["no", "yes"]:
        keys = {k: v for k, v in keys.items() if k != "architectures" and "qwen3_rerank" not in k}
        yield "--task=score"
    for key in keys.keys() - {"is_matryoshka", "matryoshka_dimensions"}:
        raise StartError(f"--hf-overrides: {key} is not supported; {_EDIT}")


_READERS = {"--speculative-config": _speculative_config, "--hf-overrides": _hf_overrides}
