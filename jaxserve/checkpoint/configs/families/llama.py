"""Llama, and models of its shape such as SmolLM2."""

from jaxserve.checkpoint.configs.decoder import (
    layer_indices,
    read_attention,
    read_decoder,
    read_mlp,
)
from jaxserve.checkpoint.configs.fields import Config, with_defaults
from jaxserve.checkpoint.configs.records import Architecture, LayerSpec


def read(config: Config) -> Architecture:
    config = with_defaults(config, max_position_embeddings=2048)
    layer = LayerSpec(read_attention(config), read_mlp(config, has_bias=config.get("mlp_bias")))
    return read_decoder(config, [layer for _ in layer_indices(config)])
