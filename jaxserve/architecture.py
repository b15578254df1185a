"""A checkpoint's config.json, read into a record. What we do not implement is refused here."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxserve.errors import StartError

FAMILIES = {"LlamaForCausalLM": "llama", "Qwen2ForCausalLM": "qwen2", "Qwen3ForCausalLM": "qwen3"}


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    original_positions: int
    low_freq_factor: float
    high_freq_factor: float


@dataclass(frozen=True)
class YarnScaling:
    factor: float
    original_positions: int
    beta_fast: float
    beta_slow: float
    attention_factor: float
    truncate: bool


@dataclass(frozen=True)
class Rope:
    theta: float
    scaling: Llama3Scaling | YarnScaling | None


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    rope: Rope
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied_head: bool

    @property
    def pool_heads(self) -> list[tuple[int, int]]:
        """(KV heads, head size) for each layer."""
        return [(self.num_kv_heads, self.head_dim)] * self.num_layers


def read_architecture(config: Mapping[str, Any]) -> Architecture:
    """Absent keys take the defaults that transformers gives the same family."""
    family = _family(config)
    num_layers = read_count(config, "num_hidden_layers")
    _refuse_unsupported(config, num_layers)
    hidden_size, num_heads = (
        read_count(config, "hidden_size"),
        read_count(config, "num_attention_heads"),
    )
    num_kv_heads = read_count(config, "num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        raise StartError("config.json: num_key_value_heads must divide num_attention_heads")
    positions = read_count(config, "max_position_embeddings", 2048 if family == "llama" else 32768)
    rope = _read_rope(config, positions)
    if isinstance(rope.scaling, YarnScaling):
        # Model cards have users add YaRN without raising max_position_embeddings.
        positions = max(positions, int(rope.scaling.original_positions * rope.scaling.factor))
    attention_bias = family != "qwen2" and bool(config.get("attention_bias"))
    return Architecture(
        vocab_size=read_count(config, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=read_count(config, "intermediate_size"),
        num_layers=num_layers,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=read_count(
            config, "head_dim", 128 if family == "qwen3" else hidden_size // num_heads
        ),
        max_positions=positions,
        norm_eps=_number(config, "rms_norm_eps", 1e-6),
        rope=rope,
        qk_norm=family == "qwen3",
        qkv_bias=family == "qwen2" or attention_bias,
        output_bias=attention_bias,
        mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
        tied_head=bool(config.get("tie_word_embeddings")),
    )


def _family(config: Mapping[str, Any]) -> str:
    names = config.get("architectures") or [config.get("model_type")]
    name = str(names[0] if isinstance(names, list) else names)
    family = FAMILIES.get(name, name)
    if family not in FAMILIES.values():
        raise StartError(f"architecture {name} is not supported; use one of {', '.join(FAMILIES)}")
    return family


def _refuse_unsupported(config: Mapping[str, Any], num_layers: int) -> None:
    windowed = config.get("use_sliding_window") and config.get("sliding_window")
    unsupported = {
        "quantization_config": config.get("quantization_config"),
        "hidden_act": config.get("hidden_act", "silu") not in ("silu", "swish"),
        "layer_types": any(kind != "full_attention" for kind in config.get("layer_types") or []),
        "use_sliding_window": windowed and config.get("max_window_layers", 28) < num_layers,
        "dual_chunk_attention_config": config.get("dual_chunk_attention_config"),
        "rope_interleaved": config.get("rope_interleaved"),
    }
    for key, present in unsupported.items():
        if present:
            raise StartError(f"config.json: {key} = {config[key]!s:.80} is not supported")


def _read_rope(config: Mapping[str, Any], max_positions: int) -> Rope:
    """Reads both spellings: `rope_parameters`, and `rope_theta` beside `rope_scaling`."""
    rope = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    for key in ("rope_parameters", "rope_scaling"):
        group = config.get(key) or {}
        if not isinstance(group, dict):
            raise StartError(f"config.json: {key} must be an object")
        rope |= {"rope_type": group["type"], **group} if "type" in group else group
    if _number(rope, "partial_rotary_factor", 1) != 1:
        raise StartError("config.json: partial_rotary_factor is not supported")
    theta = _number(rope, "rope_theta", 10_000)
    kind = rope.get("rope_type", "default")
    if kind == "default":
        return Rope(theta, None)
    original = read_count(rope, "original_max_position_embeddings", max_positions)
    if kind == "llama3":
        low, high = _number(rope, "low_freq_factor"), _number(rope, "high_freq_factor")
        return Rope(theta, Llama3Scaling(_number(rope, "factor"), original, low, high))
    if kind == "yarn":
        return Rope(theta, _read_yarn(rope, original, max_positions))
    raise StartError(f"config.json: rope_type {kind} is not supported; use default, llama3 or yarn")


def _read_yarn(rope: Mapping[str, Any], original: int, max_positions: int) -> YarnScaling:
    factor = _number(rope, "factor", max_positions / original)
    growth = 0.1 * math.log(max(factor, 1))
    attention_factor = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        attention_factor = (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    return YarnScaling(
        factor=factor,
        original_positions=original,
        beta_fast=_number(rope, "beta_fast", 32),
        beta_slow=_number(rope, "beta_slow", 1),
        attention_factor=_number(rope, "attention_factor", attention_factor),
        truncate=bool(rope.get("truncate", True)),
    )


def _number(config: Mapping[str, Any], key: str, default: float | None = None) -> float:
    value = default if config.get(key) is None else config[key]
    if value is None:
        raise StartError(f"config.json: {key} is missing")
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise StartError(f"config.json: {key} must be a positive number, not {value!r}")
    return float(value)


def read_count(config: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = _number(config, key, default)
    if not value.is_integer():
        raise StartError(f"config.json: {key} must be a whole number, not {value}")
    return int(value)
