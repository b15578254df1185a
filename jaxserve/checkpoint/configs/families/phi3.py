"""Phi-3 and Phi-4: fused projections, partial RoPE and LongRoPE."""

from typing import Any

from jaxserve.checkpoint.configs.decoder import (
    read_attention,
    read_decoder,
    read_head_dim,
    read_mlp,
    with_windows,
)
from jaxserve.checkpoint.configs.fields import Config, read_count, with_defaults
from jaxserve.checkpoint.configs.records import Architecture, LayerSpec, Names
from jaxserve.checkpoint.configs.rope import read_rope, rope_keys


def read(config: Config) -> Architecture:
    config = with_defaults(config, max_position_embeddings=4096, rms_norm_eps=1e-5)
    original = read_count(config, "original_max_position_embeddings", 4096)
    changes: dict[str, Any] = {"original_max_position_embeddings": original}
    if rope_keys(config).get("rope_type") in ("su", "yarn"):  # older names
        changes["rope_type"] = "longrope"
    rope = read_rope(config, read_head_dim(config), may_be_partial=True, **changes)
    attention = read_attention(config, rope=rope, qkv_bias=False, output_bias=False)
    layers = with_windows(config, LayerSpec(attention, read_mlp(config)), lambda _: True)
    return read_decoder(config, layers, names=Names(qkv="qkv_proj", gate_up="gate_up_proj"))
