"""The flags of every command that loads a model."""

import argparse
import dataclasses
import json
import re
from typing import Any

from jaxserve.config import CHOICES, EngineConfig


def size(text: str) -> int:
    """Parse a count with an optional suffix. As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmKM])", text):
        base = 1000 if match[2].islower() else 1024
        return round(float(match[1]) * base ** (1 + (match[2] in "mM")))
    return int(text)


def lora_module(text: str) -> tuple[str, str]:
    """Parse NAME=PATH, or vLLM's JSON object with those two."""
    name, _, path = text.partition("=")
    if text.lstrip().startswith("{"):
        name, path = (json.loads(text).get(key) for key in ("name", "path"))
    if not all(each and isinstance(each, str) for each in (name, path)):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=PATH")
    return name, path


def media_limits(text: str) -> dict[str, int]:
    """Parse vLLM's JSON object, or its older image=4,video=1. No model here takes audio."""
    if text.lstrip().startswith("{"):
        limits = json.loads(text)
    else:
        limits = {kind: int(count) for kind, count in (pair.split("=") for pair in text.split(","))}
    counts: dict[str, Any] = {
        kind: n.get("count") if isinstance(n, dict) else n for kind, n in limits.items()
    }
    if counts.keys() - {"image", "video", "audio"} or {*map(type, counts.values())} - {int}:
        raise argparse.ArgumentTypeError("must map image, video or audio to a count")
    return {f"max_{kind}s": count for kind, count in counts.items() if kind != "audio"}


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    return value


_FLAGS: dict[str, tuple[Any, str]] = {
    "model": (str, "a Hugging Face id, a folder, a GGUF file, or REPO:Q4_K_M"),
    "revision": (str, "the hub branch, tag or commit"),
    "tokenizer": (str, "a folder or hub id whose tokenizer and template replace the model's"),
    "language_model_only": (bool, "leave a vision tower out, and refuse images"),
    "served_model_name": (str, "the names that clients may use (default: --model)"),
    "dtype": (str, "auto is bfloat16 on a GPU and float32 on a CPU"),
    "load_format": (str, "dummy makes weights up, and needs only config.json"),
    "chat_template": (str, "a Jinja file or string to use in place of the model's"),
    "default_chat_template_kwargs": (json_object, "JSON with defaults of the template's variables"),
    "generation_config": (str, "a folder with other sampling defaults, or vllm for none"),
    "override_generation_config": (json_object, "JSON with sampling defaults over the model's"),
    "max_model_len": (size, "tokens of prompt and reply (default: the model's, or what fits)"),
    "max_num_seqs": (int, "requests in a step (default: 256 on a GPU, 32 on a CPU)"),
    "max_num_batched_tokens": (size, "tokens in a step (default: 2048 on a GPU, 256 on a CPU)"),
    "kv_cache_tokens": (size, "the KV cache's capacity (default: from free memory)"),
    "gpu_memory_utilization": (float, "the share of the card's memory to take"),
    "enable_prefix_caching": (bool, "reuse the KV of prompts that begin alike"),
    "kv_offloading_size": (float, "GiB of host memory for prefixes that leave the KV cache"),
    "kv_cache_dir": (str, "a folder that keeps the KV of prefixes, across restarts"),
    "kv_cache_dir_size": (float, "the GiB that this folder may take"),
    "scheduling_policy": (str, "priority lets a request have one; the lowest number goes first"),
    "tensor_parallel_size": (int, "devices to split the model over"),
    "data_parallel_size": (int, "replicas behind this server, each on devices of its own"),
    "nnodes": (int, "hosts that the devices of --tensor-parallel-size lie on"),
    "node_rank": (int, "which of them this is; 0 serves, and the others take --headless"),
    "master_addr": (str, "the private address of host 0"),
    "master_port": (int, "the port at which the other hosts join it"),
    "attention_backend": (str, "auto is pallas on a GPU; on a CPU pallas is interpreted, slowly"),
    "gpu_kernels": (str, "the Pallas backend; auto is triton if this JAX has it, or else mosaic"),
    "native_kernels": (bool, "on a CPU, compile and use kernels that are faster than XLA's"),
    "batch_invariant": (bool, "on a GPU, give a token the same bits in any batch, as a CPU does"),
    "seed": (int, "seeds the requests that bring no seed"),
    "draft": (str, "speculate with ngram, mtp, or a drafter or smaller model (an id or folder)"),
    "num_speculative_tokens": (int, "drafts in a chain (default: ngram 15, a block, or else 5)"),
    "hedge": (str, "extra chains that take the runner-up: a number, or auto for those that pay"),
    "adaptive_speculation": (bool, "verify only the drafts that pay, down to none"),
    "permutation_average": (bool, "decisions: also ask each choice with its options reversed"),
    "compress_reasoning": (bool, "make reasoning_compression the default of chat requests"),
    "fused_kernels": (
        bool,
        "on a GPU, use our kernels for quantised matmuls and what lies between matmuls",
    ),
    "cublas_matmuls": (bool, "on a GPU, always use cuBLAS, and do not tune XLA's own matmuls"),
    "large_prefill_tiles": (
        bool,
        "on a GPU, attend prompts in the largest tiles that fit the card",
    ),
    "chunked_top_k": (bool, "find the best tokens among the best chunks of the vocabulary"),
    "graph_reuse": (bool, "keep a step's buffers in place, so that CUDA graphs launch unchanged"),
    "parallel_startup": (bool, "read weights and compile programs at once, on several threads"),
    "max_image_pixels": (
        int,
        "scale larger images down (default: the model's; Qwen on a CPU, 1048576)",
    ),
    "max_logprobs": (int, "the most alternatives for a token that a request may ask for"),
    "logprobs_mode": (str, "raw values, or those after penalties, temperature, top-k and top-p"),
    "enable_return_routed_experts": (bool, "make return_routed_experts the default of requests"),
    "trust_special_tokens": (bool, "read special tokens in messages and tools as those tokens"),
    "clamp_max_tokens": (bool, "cut max_tokens to the room in the window, and do not refuse it"),
    "auto_truncate": (bool, "cut a text that is too long to embed or rerank, and do not refuse it"),
    "quantization": (
        str,
        "quantise the weights as they load; a quantised checkpoint needs no flag",
    ),
    "kv_cache_dtype": (str, "fp8 holds a byte for each key and value; auto is --dtype"),
    "task": (str, "what a model does, where its files do not say"),
    "enable_lora": (bool, "serve LoRA adapters in PEFT's format beside the model"),
    "lora_modules": (lora_module, "adapters to load at the start; a request's model names one"),
    "max_loras": (int, "adapters that can share a step"),
    "max_lora_rank": (int, "the highest rank that an adapter may have"),
}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    group, defaults = parser.add_argument_group("engine"), EngineConfig()
    for field in (each for each in dataclasses.fields(EngineConfig) if each.name in _FLAGS):
        kind, text = _FLAGS[field.name]
        options: dict[str, Any] = {"type": kind, "choices": CHOICES.get(field.name)}
        if kind is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif kind is lora_module:
            options |= {"nargs": "+", "action": "extend", "metavar": "NAME=PATH"}
        elif field.name == "served_model_name":
            options |= {"nargs": "+", "metavar": "NAME"}
        elif field.default is not None:
            text += " (default: %(default)s)"
        flag = "--" + field.name.replace("_", "-")
        default = [] if kind is lora_module else getattr(defaults, field.name)
        group.add_argument(flag, default=default, help=text, **options)
    group.add_argument(
        "--limit-mm-per-prompt",
        type=media_limits,
        default={},
        metavar="JSON",
        help='the most images and videos in a prompt, as in {"image": 4, "video": 0}',
    )
    group.add_argument(
        "--runner",
        choices=("auto", "generate", "pooling"),
        default="auto",
        help="vLLM's way to say that a model embeds or scores; --task is more exact",
    )


def engine_config(args: argparse.Namespace) -> EngineConfig:
    return EngineConfig(**engine_flag_values(args))


def engine_flag_values(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of an `EngineConfig`, not yet checked against each other."""
    values = {name: getattr(args, name) for name in _FLAGS} | args.limit_mm_per_prompt
    values["lora_modules"] = tuple(args.lora_modules)
    values["served_model_name"], *others = args.served_model_name or [None]
    return values | {"other_model_names": tuple(others)}


def with_runner(config: EngineConfig, runner: str) -> EngineConfig:
    """Turn vLLM's --runner into a --task, which may need the model's files."""
    if runner == "auto" or config.task != "auto":
        return config
    if runner == "generate":
        return dataclasses.replace(config, task="generate")
    from jaxserve.checkpoint.checkpoint import configured_checkpoint

    pools = configured_checkpoint(config).retrieval
    return config if pools else dataclasses.replace(config, task="embed")
