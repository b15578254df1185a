"""A checkpoint's config.json, read into a record. What we do not implement is refused here."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxserve.errors import StartError

FAMILIES = {
    "LlamaForCausalLM": "llama",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3_5ForConditionalGeneration": "qwen3_5",
    "Qwen3_5ForCausalLM": "qwen3_5",
    "Qwen3_5Model": "qwen3_5",
}
ATTENTION, RECURRENT = "full_attention", "linear_attention"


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
    fraction: float = 1.0  # of a head that turns
    sections: tuple[int, ...] = ()  # M-RoPE: pairs for time, row and column, interleaved


@dataclass(frozen=True)
class DeltaNet:
    """The Gated DeltaNet layers of a hybrid model, which keep a state in place of KV."""

    layers: tuple[int, ...]
    num_key_heads: int
    group: int  # value heads for each key head
    key_dim: int
    value_dim: int
    conv_tokens: int

    @property
    def conv_width(self) -> int:
        """A key head's query, key and values."""
        return 2 * self.key_dim + self.group * self.value_dim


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
    gated_attention: bool = False
    zero_centred_norms: bool = False
    delta: DeltaNet | None = None

    def is_recurrent(self, layer: int) -> bool:
        return self.delta is not None and layer in self.delta.layers


def read_architecture(config: Mapping[str, Any]) -> Architecture:
    """Absent keys take the defaults that transformers gives the same family."""
    family = _family(config)
    is_hybrid = family == "qwen3_5"
    if is_hybrid:
        config = {"partial_rotary_factor": 0.25, **read_group(config, "text_config"), **config}
    num_layers = read_count(config, "num_hidden_layers")
    _refuse_unsupported(config, num_layers, is_hybrid)
    hidden_size, num_heads = (
        read_count(config, "hidden_size"),
        read_count(config, "num_attention_heads"),
    )
    num_kv_heads = read_count(config, "num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        raise StartError("config.json: num_key_value_heads must divide num_attention_heads")
    positions = read_count(config, "max_position_embeddings", 2048 if family == "llama" else 32768)
    rope = _read_rope(config, positions, is_hybrid)
    if isinstance(rope.scaling, YarnScaling):
        # Model cards have users add YaRN without raising max_position_embeddings.
        positions = max(positions, int(rope.scaling.original_positions * rope.scaling.factor))
    attention_bias = family != "qwen2" and bool(config.get("attention_bias"))
    head_dim = {"qwen3": 128, "qwen3_5": 256}.get(family, hidden_size // num_heads)
    return Architecture(
        vocab_size=read_count(config, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=read_count(config, "intermediate_size"),
        num_layers=num_layers,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=read_count(config, "head_dim", head_dim),
        max_positions=positions,
        norm_eps=_number(config, "rms_norm_eps", 1e-6),
        rope=rope,
        qk_norm=family in ("qwen3", "qwen3_5"),
        qkv_bias=family == "qwen2" or attention_bias,
        output_bias=attention_bias,
        mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
        tied_head=bool(config.get("tie_word_embeddings")),
        gated_attention=is_hybrid,
        zero_centred_norms=is_hybrid,
        delta=_read_delta_net(config, num_layers) if is_hybrid else None,
    )


def _family(config: Mapping[str, Any]) -> str:
    names = config.get("architectures") or [config.get("model_type")]
    name = str(names[0] if isinstance(names, list) else names)
    family = FAMILIES.get(name, name)
    if family not in FAMILIES.values():
        raise StartError(f"architecture {name} is not supported; use one of {', '.join(FAMILIES)}")
    return family


def _refuse_unsupported(config: Mapping[str, Any], num_layers: int, is_hybrid: bool) -> None:
    kinds = (ATTENTION, RECURRENT) if is_hybrid else (ATTENTION,)
    windowed = config.get("use_sliding_window") and config.get("sliding_window")
    unsupported = {
        "quantization_config": config.get("quantization_config"),
        "hidden_act": config.get("hidden_act", "silu") not in ("silu", "swish"),
        "layer_types": any(kind not in kinds for kind in config.get("layer_types") or []),
        "use_sliding_window": windowed and config.get("max_window_layers", 28) < num_layers,
        "dual_chunk_attention_config": config.get("dual_chunk_attention_config"),
        "rope_interleaved": config.get("rope_interleaved"),
        "attn_output_gate": config.get("attn_output_gate", is_hybrid) != is_hybrid,
    }
    for key, present in unsupported.items():
        if present:
            raise StartError(f"config.json: {key} = {config[key]!s:.80} is not supported")


def _read_delta_net(config: Mapping[str, Any], num_layers: int) -> DeltaNet | None:
    """A pruned model keeps an interval that no longer holds, so `layer_types` wins."""
    interval = read_count(config, "full_attention_interval", 4)
    regular = [RECURRENT if (index + 1) % interval else ATTENTION for index in range(num_layers)]
    kinds = config.get("layer_types") or regular
    if len(kinds) != num_layers:
        raise StartError(f"config.json: layer_types has {len(kinds)} of {num_layers} layers")
    num_key_heads = read_count(config, "linear_num_key_heads", 16)
    group, rest = divmod(read_count(config, "linear_num_value_heads", 32), num_key_heads)
    if rest:
        raise StartError("config.json: linear_num_key_heads must divide linear_num_value_heads")
    delta = DeltaNet(
        layers=tuple(index for index, kind in enumerate(kinds) if kind == RECURRENT),
        num_key_heads=num_key_heads,
        group=group,
        key_dim=read_count(config, "linear_key_head_dim", 128),
        value_dim=read_count(config, "linear_value_head_dim", 128),
        conv_tokens=read_count(config, "linear_conv_kernel_dim", 4),
    )
    return delta if delta.layers else None


def _read_rope(config: Mapping[str, Any], max_positions: int, is_hybrid: bool) -> Rope:
    """Reads both spellings: `rope_parameters`, and `rope_theta` beside `rope_scaling`."""
    rope = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    for key in ("rope_parameters", "rope_scaling"):
        group = read_group(config, key)
        rope |= {"rope_type": group["type"], **group} if "type" in group else group
    fraction = _number(rope, "partial_rotary_factor", 1)
    if fraction > 1 or (fraction < 1 and not is_hybrid):
        raise StartError(f"config.json: partial_rotary_factor = {fraction} is not supported")
    sections = (rope.get("mrope_section") or [11, 11, 10]) if is_hybrid else []
    if is_hybrid and not (isinstance(sections, list) and [*map(type, sections)] == [int] * 3):
        raise StartError(f"config.json: mrope_section must be three counts, not {sections!r}")
    scaling = _read_scaling(rope, max_positions)
    return Rope(_number(rope, "rope_theta", 10_000), scaling, fraction, tuple(sections))


def _read_scaling(
    rope: Mapping[str, Any], max_positions: int
) -> Llama3Scaling | YarnScaling | None:
    kind = rope.get("rope_type", "default")
    if kind == "default":
        return None
    original = read_count(rope, "original_max_position_embeddings", max_positions)
    if kind == "llama3":
        low, high = _number(rope, "low_freq_factor"), _number(rope, "high_freq_factor")
        return Llama3Scaling(_number(rope, "factor"), original, low, high)
    if kind == "yarn":
        return _read_yarn(rope, original, max_positions)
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


def read_group(config: Mapping[str, Any], key: str) -> dict[str, Any]:
    group = config.get(key) or {}
    if not isinstance(group, dict):
        raise StartError(f"config.json: {key} must be an object")
    return group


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
