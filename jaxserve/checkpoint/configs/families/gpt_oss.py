"""gpt-oss: experts with biases and a clamped gate, sinks, and a window in every other layer."""

from dataclasses import replace
from typing import Any

from jaxserve.checkpoint.configs.decoder import (
    read_attention,
    read_decoder,
    read_experts,
    read_mlp,
    with_windows,
)
from jaxserve.checkpoint.configs.fields import Config, read_number, with_defaults
from jaxserve.checkpoint.configs.records import Architecture, ClampedSwiglu, LayerSpec, Names

DEFAULTS: dict[str, Any] = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
    "sliding_window": 128,
    "rope_theta": 150_000,
}
_YARN = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def read(config: Config) -> Architecture:
    config = with_defaults(config, **DEFAULTS)
    if not config.keys() & {"rope_parameters", "rope_scaling"}:
        config = {**config, "rope_parameters": _YARN}
    clamped = ClampedSwiglu(
        read_number(config, "swiglu_alpha", 1.702), read_number(config, "swiglu_limit", 7)
    )
    experts = read_experts(config, replace(read_mlp(config, has_bias=True), activation=clamped))
    layer = LayerSpec(read_attention(config, has_sinks=True), None, experts)
    layers = with_windows(config, layer, lambda index: index % 2 == 0)
    return read_decoder(config, layers, names=Names(router="mlp.router", alternates_gates=True))
