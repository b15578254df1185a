"""Qwen3, which normalises each head of its queries and keys."""

from jaxserve.architectures.decoder import read_attention, read_decoder, read_mlp
from jaxserve.architectures.families import qwen2
from jaxserve.architectures.fields import Config, with_defaults
from jaxserve.architectures.records import Architecture, LayerSpec


def read(config: Config) -> Architecture:
    config = with_defaults(config, head_dim=128)
    layer = LayerSpec(read_attention(config, qk_norm="each head"), read_mlp(config))
    return read_decoder(config, qwen2.read_layers(config, layer))
