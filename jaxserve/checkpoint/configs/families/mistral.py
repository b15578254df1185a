"""Mistral: Llama with a window in every layer, unless the config turns it off."""

from jaxserve.checkpoint.configs.decoder import read_attention, read_decoder, read_mlp, with_windows
from jaxserve.checkpoint.configs.fields import Config, with_defaults
from jaxserve.checkpoint.configs.records import Architecture, LayerSpec


def read(config: Config) -> Architecture:
    config = with_defaults(
        config, num_key_value_heads=8, sliding_window=4096, max_position_embeddings=131_072
    )
    layer = LayerSpec(read_attention(config, qkv_bias=False, output_bias=False), read_mlp(config))
    return read_decoder(config, with_windows(config, layer, lambda _: True))
