"""Normalise a command line that was written for `vllm serve`, or refuse a flag by name."""

import argparse
import itertools
import json
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from jaxserve.cli.config_file import read_config
from jaxserve.config import DEFAULT_MODEL
from jaxserve.errors import StartError

logger = logging.getLogger(__name__)

ADVICE = "a flag takes one value, and docs/from-vllm.md says which of vLLM's are understood"
_NAMES = {
    "-tp": "--tensor-parallel-size",
    "-q": "--quantization",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-n": "--nnodes",
    "-r": "--node-rank",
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
            "modelopt",
            "modelopt_fp4",
            "auto-round",
            "fbgemm_fp8",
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
    "disable-fastapi-docs",
    "use-tqdm-on-load",
    "enable-sleep-mode",
    "enable-request-id-headers",
    "enable-tokenizer-info-endpoint",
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
    "max-seq-len-to-capture",
    "mm-encoder-tp-mode",
    "mm-processor-cache-type",
    "mm-processor-cache-gb",
    "max-cudagraph-capture-size",
    "max-log-len",
    "mamba-cache-mode",
    "max-cpu-loras",
    "guided-decoding-backend",
    "cuda-graph-sizes",
    "stream-interval",
    "api-server-count",
    "max-parallel-loading-workers",
    "long-prefill-token-threshold",
    "prefix-caching-hash-algo",
]
_EDIT = "edit config.json in a copy of the checkpoint"
_OWN_FILES = "leave it out; the model is read from transformers' files"
# What we lack: the values that ask for nothing, and the nearest that we have.
_UNSUPPORTED: dict[str, tuple[tuple[str, ...], str]] = {
    "--pipeline-parallel-size": (("1",), "use --tensor-parallel-size"),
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
    "--mm-processor-kwargs": ((), "use --max-image-pixels"),
    "--pooler-config": ((), "edit 1_Pooling/config.json in a copy of the checkpoint"),
    "--chat-template-content-format": (("auto", "string"), "a template gets text as one string"),
    **dict.fromkeys(
        ["--tool-parser-plugin", "--reasoning-parser-plugin"],
        ((), "leave it out; the markup is found from the checkpoint"),
    ),
    "--kv-offloading-backend": (("native",), "use --kv-offloading-size and --kv-cache-dir"),
    "--logits-processors": ((), "use logit_bias or structured_outputs"),
    "--device": (("auto",), "JAX takes a GPU if it has one; JAX_PLATFORMS=cpu forbids that"),
    "--structured-outputs-config": ((), "send structured_outputs with each request"),
    "--override-pooler-config": ((), "edit 1_Pooling/config.json in a copy of the checkpoint"),
    "--calculate-kv-scales": ((), "leave it out; --kv-cache-dtype fp8 needs no calibration"),
    "--response-role": (("assistant",), "replies are always the assistant's"),
    "--allow-credentials": ((), "use --allowed-origins, and send the key in a header"),
    "--lora-dtype": (("auto",), "adapters take --dtype"),
    **dict.fromkeys(["--ssl-ca-certs", "--ssl-cert-reqs"], (("0",), "check clients at a proxy")),
}
_UNSUPPORTED_VALUES = {
    "--dtype": (("half", "float16"), "use bfloat16"),
    "--kv-cache-dtype": (("fp8_e5m2",), "use fp8, which is e4m3"),
    "--load-format": (("mistral",), _OWN_FILES),
    "--quantization": (("bitsandbytes", "torchao"), "use int4, int8 or fp8"),
}
_TRUTHS = dict.fromkeys(["true", "yes", "on", "1"], True)
_TRUTHS |= dict.fromkeys(["false", "no", "off", "0"], False)
_OFF = "off:"  # before the name of a switch that has no opposite
_KEYS = ("--api-key", "--admin-key")
# A blank one of these must not leave the server open.
_NEVER_BLANK = (*_KEYS, "--api-key-file", "--host", "--ssl-certfile")
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*(=.*)?", re.DOTALL)

Flag = tuple[str, list[str]]  # its name and its values. The first of a line has no name.


def normalise(argv: Sequence[str], parser: argparse.ArgumentParser) -> list[str]:
    """Rewrite a command's arguments for its `parser`, with those of its --config files added.

    The command line wins over a file.
    """
    actions, switches = _actions(parser)
    bare, *flags = _split(argv, switches)
    if ("--config", []) in flags:
        raise StartError("--config needs a file")
    files = [values[0] for name, values in flags if name == "--config"]
    on_command_line = {actions.get(name.removeprefix(_OFF), name) for name, _ in flags}
    from_files = [
        flag
        for path in files
        for flag in _from_file(read_config(Path(path)), parser, f"--config {path}")
    ]
    if {"--model", "--models"} <= dict(from_files).keys():
        raise StartError("--config has both model and models; keep one")
    if actions.get("--model") in on_command_line:
        on_command_line.add(actions.get("--models", "--models"))
    flags = [
        *(flag for flag in from_files if actions.get(flag[0], flag[0]) not in on_command_line),
        *flags,
    ]
    return _as_words(bare[1], flags)


def normalise_entry(
    entry: Iterable[tuple[str, list[str]]], parser: argparse.ArgumentParser, where: str
) -> list[str]:
    """Rewrite the keys and values of one entry of a file's `models` as arguments for `parser`."""
    return _as_words([], [*_from_file(entry, parser, where)])


def _actions(parser: argparse.ArgumentParser) -> tuple[dict[str, argparse.Action], set[str]]:
    """A parser's actions by their flags, and the flags that are switches."""
    actions = {name: action for action in parser._actions for name in action.option_strings}
    return actions, {name for name, action in actions.items() if action.nargs == 0}


def _as_words(bare: list[str], flags: list[Flag]) -> list[str]:
    first, rest = [*bare], list[str]()
    has_model = bool(bare or {"--model", "--models"} & dict(flags).keys())
    for name, values in _undotted(flags):
        is_listed = name in _KEYS and len(values) > 1
        words = _key_words(name, values, has_model) if is_listed else [*_words(name, values)]
        # A word after a flag that is left out may be the model, which no list may swallow.
        (rest if words and _FLAG.fullmatch(words[0]) else first).extend(words)
    return [*first, *rest]


def settle_model(args: argparse.Namespace, argv: Sequence[str]) -> None:
    """Set `args.model` from the first positional MODEL, which wins over a --config file's models.

    Beside --model, a bare word is refused as a stray value of some other flag.
    """
    if (named := getattr(args, "named_models", None)) is None:
        return
    has_flag = any(word.partition("=")[0] == "--model" for word in argv)
    names, has_other = args.served_model_name or [], has_flag or args.model != DEFAULT_MODEL
    if not (named or has_other or args.models) and len(names) > 1 and _is_like_a_model(names[-1]):
        named = args.named_models = [names.pop()]  # it is the model, after the names
    if named:
        if named != [args.model] and has_flag:
            raise StartError(f"there is a bare word beside --model; {ADVICE}")
        if (
            named[1:]
            and named != [*itertools.takewhile(lambda x: x[:1] != "-", argv)][-len(named) :]
        ):
            raise StartError(
                f"there is a bare word among the flags; put models first, and {ADVICE}"
            )
        args.model = named[0]


def _key_words(name: str, values: list[str], has_model: bool) -> list[str]:
    """Our words for a key's flag with several words after it, of which none may be mistaken.

    A key would go to the hub as a model, and a model's name would open the server.
    """
    like_models = [*filter(_is_like_a_model, values[1:])]
    if name == "--api-key" and has_model and not like_models:
        return [f"{name}={key}" for key in values]
    if not has_model and like_models == values[1:] == values[-1:]:
        return [f"{name}={values[0]}", values[1]]
    raise StartError(
        f"{name} is followed by a word that may be a model; put models first, "
        f"and give a key that has a slash after a {name} of its own"
    )


def _is_like_a_model(word: str) -> bool:
    return os.path.exists(word) or re.fullmatch(r"[\w.~-]*(/[\w.:-]+)+/?", word) is not None


def _undotted(flags: list[Flag]) -> list[Flag]:
    """Merge each `--flag.key value` into that flag's JSON object."""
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


def _split(argv: Sequence[str], switches: Collection[str]) -> list[Flag]:
    """Group the words into flags under our names, each with the values that follow it."""
    flags: list[Flag] = [("", [])]
    for word in argv:
        if not _FLAG.fullmatch(word):
            flags[-1][1].append(word)
            continue
        spelling, has_value, value = word.partition("=")
        name = _our_name(spelling)
        if has_value and _is_switch(name, switches):
            flags.append(_switched(name, value, switches))
        else:
            flags.append((name, [value] if has_value else []))
    return flags


def _our_name(spelling: str) -> str:
    name, dot, key = spelling.partition(".")
    name = name.replace("_", "-")
    return _NAMES.get(name, name) + dot + key


def _is_switch(name: str, switches: Collection[str]) -> bool:
    return name in switches or name.removeprefix("--").removeprefix("no-") in _IDLE_SWITCHES


def _switched(name: str, value: str, switches: Collection[str]) -> Flag:
    """Turn a switch with a value into itself, its opposite, or a flag that is left out."""
    if (is_on := _TRUTHS.get(value.lower())) is None:
        raise StartError(f"{name} is a switch, and can only be true or false")
    opposite = f"--{name[5:]}" if name.startswith("--no-") else f"--no-{name[2:]}"
    return name if is_on else opposite if opposite in switches else _OFF + name, []


def _from_file(
    pairs: Iterable[tuple[str, list[str]]], parser: argparse.ArgumentParser, where: str
) -> Iterator[Flag]:
    actions, switches = _actions(parser)
    for key, values in pairs:
        name = _our_name(f"--{key}")
        outer, is_list = name.partition(".")[0], getattr(actions.get(name), "nargs", None) == "+"
        is_idle = outer.removeprefix("--") in _IDLE_OPTIONS
        if name == "--config":
            raise StartError(f"{where} names another file; give each on the command line")
        if not (
            is_idle or _is_switch(name, switches) or outer in {*actions, *_UNSUPPORTED, *_READERS}
        ):
            shown = re.split(r"[^\w.-]", key)[0]  # a lost space may have joined a secret to it
            raise StartError(f"{where}: {shown:.60} is not a flag that it can have")
        if name == "--api-key" and values:
            yield from ((name, [key]) for key in values)
            continue
        if len(values) > 1 and not (is_list or is_idle):
            raise StartError(f"{where}: {key} takes one value, not a list")
        if is_idle or not (values or name in _NEVER_BLANK):
            continue
        if _is_switch(name, switches):
            yield _switched(name, values[0], switches)
        else:
            yield name, values or [""]


def _words(name: str, values: list[str]) -> Iterator[str]:
    """Our words for one flag. Words after its value are passed on, since one may be the model."""
    first, bare_name = values[0] if values else None, name.removeprefix("--")
    if name.startswith(_OFF) or bare_name.removeprefix("no-") in _IDLE_SWITCHES:
        yield from values
    elif bare_name in _IDLE_OPTIONS or name == "--config":
        yield from values[1:]
    elif name in _UNSUPPORTED or first in _UNSUPPORTED_VALUES.get(name, ((), ""))[0]:
        harmless, nearest = _UNSUPPORTED.get(name) or ((), _UNSUPPORTED_VALUES[name][1])
        if first not in harmless:
            shown = f"{name} {first}" if name in _UNSUPPORTED_VALUES else name
            raise StartError(f"{shown} is not supported; {nearest}")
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
    """Our flags for --speculative-config. Tuning keys are ignored, as drafts change no reply."""
    method, model = keys.pop("method", None), keys.pop("model", None)
    if str(method).startswith("ngram") or model in ("ngram", "[ngram]"):
        model = "ngram"
    elif re.fullmatch(r"(\w+_)?mtp", str(method)):
        model = model or "mtp"  # with a model, vLLM means one of Gemma's assistants
    elif method not in (None, "draft_model", "dflash", "dflash2", "dspark", "eagle3"):
        nearest = "use ngram, mtp, or a model with draft_model, dflash, dspark or eagle3"
        raise StartError(f"--speculative-config: the method {method} is not supported; {nearest}")
    if not model:
        raise StartError("--speculative-config needs a model, or the method ngram or mtp")
    yield f"--draft={model}"
    if (count := keys.pop("num_speculative_tokens", None)) is not None:
        yield f"--num-speculative-tokens={count}"
    if keys:
        logger.warning("Ignoring %s in --speculative-config", ", ".join(keys))


def _hf_overrides(keys: dict[str, Any]) -> Iterator[str]:
    """Our flags for --hf-overrides.

    Only the keys with which vLLM serves Qwen3's rerankers, or allows `dimensions`, are accepted.
    """
    if keys.pop("classifier_from_token", None) == ["no", "yes"]:
        keys = {k: v for k, v in keys.items() if k != "architectures" and "qwen3_rerank" not in k}
        yield "--task=score"
    for key in (key for key in keys if (key, keys[key]) != ("is_matryoshka", True)):
        raise StartError(f"--hf-overrides: {key} is not supported; {_EDIT}")


_READERS = {"--speculative-config": _speculative_config, "--hf-overrides": _hf_overrides}
