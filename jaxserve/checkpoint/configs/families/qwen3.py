"""Qwen3, which normalises each head of its queries and keys."""

from jaxserve.checkpoint.configs.decoder import read_attention, read_decoder, read_mlp
from jaxserve.checkpoint.configs.families import qwen2
from jaxserve.checkpoint.configs.fields import Config, with_defaults
from jaxserve.checkpoint.configs.records import Architecture, LayerSpec


def read(config: Config) -> Architecture:
    config = with_defaults(config, head_dim=128)
    layer = LayerSpec(read_attention(config, qk_norm="each head"), read_mlp(config))
    return read_decoder(config, qwen2.read_layers(config, layer))
