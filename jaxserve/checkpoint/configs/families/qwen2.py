"""Qwen2 and Qwen2.5, whose queries, keys and values always have a bias."""

from jaxserve.checkpoint.configs.decoder import read_attention, read_decoder, read_mlp, with_windows
from jaxserve.checkpoint.configs.fields import Config, read_count
from jaxserve.checkpoint.configs.records import Architecture, LayerSpec


def read(config: Config) -> Architecture:
    attention = read_attention(config, qkv_bias=True, output_bias=False)
    return read_decoder(config, read_layers(config, LayerSpec(attention, read_mlp(config))))


def read_layers(config: Config, layer: LayerSpec) -> list[LayerSpec]:
    """Repeat `layer`. With `use_sliding_window`, those from `max_window_layers` on slide."""
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    first = (
        read_count(config, "max_window_layers", 28) if config.get("max_window_layers") != 0 else 0
    )
    return with_windows({**config, "sliding_window": window}, layer, lambda index: index >= first)
