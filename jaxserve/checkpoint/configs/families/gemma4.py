"""Gemma 4's text model: wider heads in full layers, shared KV, per-layer inputs, experts."""

from dataclasses import replace
from typing import Any

from jaxserve.checkpoint.configs.decoder import (
    FULL,
    SLIDING,
    read_attention,
    read_experts,
    read_kinds,
    read_mlp,
)
from jaxserve.checkpoint.configs.families import gemma3
from jaxserve.checkpoint.configs.fields import (
    Config,
    read_amount,
    read_count,
    read_group,
    refuse_others,
    with_defaults,
)
from jaxserve.checkpoint.configs.records import Architecture, LayerSpec
from jaxserve.errors import StartError

DEFAULTS = gemma3.DEFAULTS | {
    "vocab_size": 262_144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {
        SLIDING: {"rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}


def read(config: Config, target_kv_layers: dict[str, int] | None = None) -> Architecture:
    """An assistant's layers all read a target's KV: that of `target_kv_layers` for their kind."""
    config = with_defaults(config, **DEFAULTS)
    kinds = [*read_kinds(config, SLIDING, lambda index: (index + 1) % 6)[:-1], FULL]
    num_with_kv = len(kinds) - read_amount(config, "num_kv_shared_layers")
    kv_layers = {kind: index for index, kind in enumerate(kinds[: max(num_with_kv, 0)])}
    if target_kv_layers is not None:
        num_with_kv, kv_layers = 0, target_kv_layers
    if not kv_layers.keys() >= set(kinds):
        raise StartError("config.json: num_kv_shared_layers leaves a kind of layer with no KV")
    layers = [
        _read_layer(
            _layer_keys(config, index, kind),
            kind,
            kv_layers[kind] if index >= num_with_kv else None,
        )
        for index, kind in enumerate(kinds)
    ]
    per_layer_vocab_size = (
        read_count(config, "vocab_size_per_layer_input", 262_144)
        if layers[0].per_layer_width
        else 0
    )
    config = {**config, "layer_types": kinds, "per_layer_config": None}
    return gemma3.read_gemma(
        config,
        layers,
        per_layer_vocab_size=per_layer_vocab_size,
        per_layer_image_id=read_amount(config, "pad_token_id"),
    )


def _layer_keys(config: Config, index: int, kind: str) -> Config:
    """The config with one layer's overrides and RoPE settings applied."""
    overrides: dict[str, Any] = {}
    if "per_layer_config" in config:
        listed = read_group(config, "per_layer_config")
        overrides = next((read_group(listed, k) for k in listed if k.zfill(9) == f"{index:09}"), {})
        supported = "head_dim", "num_key_value_heads", "intermediate_size", "sliding_window"
        refuse_others(overrides, {key: () for key in overrides if key not in supported})
    elif kind == FULL:
        overrides["head_dim"] = read_count(config, "global_head_dim", 512)
        if config.get("attention_k_eq_v") and "num_global_key_value_heads" in config:
            overrides["num_key_value_heads"] = config["num_global_key_value_heads"]
    rope = read_group(read_group(config, "rope_parameters"), kind)
    return {**config, **overrides, "rope_parameters": rope}


def _read_layer(config: Config, kind: str, kv_layer: int | None) -> LayerSpec:
    attention = read_attention(
        config,
        score_scale=1,
        window=read_count(config, "sliding_window") if kind == SLIDING else None,
        qk_norm="each head",
        norms_values=True,
        values_from_keys=kind == FULL and bool(config.get("attention_k_eq_v")),
        kv_layer=kv_layer,
        sees_whole_images=kind == SLIDING and config.get("use_bidirectional_attention") == "vision",
    )
    mlp, experts = read_mlp(config), None
    if kv_layer is not None and config.get("use_double_wide_mlp"):
        mlp = replace(mlp, width=2 * mlp.width)
    if config.get("enable_moe_block"):
        expert_mlp = read_mlp(config, "moe_intermediate_size")
        experts = read_experts(config, expert_mlp, "top_k_experts", is_separate_branch=True)
    per_layer_width = read_amount(config, "hidden_size_per_layer_input")
    return LayerSpec(
        attention,
        mlp,
        experts,
        norms_outputs=True,
        per_layer_width=per_layer_width,
        scales_stream=True,
    )
