"""SmolLM3: Llama with some layers that know no positions."""

from dataclasses import replace

from jaxserve.checkpoint.configs.decoder import (
    layer_indices,
    read_attention,
    read_decoder,
    read_mlp,
    with_attention,
    with_windows,
)
from jaxserve.checkpoint.configs.fields import Config, read_count, read_list, with_defaults
from jaxserve.checkpoint.configs.records import Architecture, LayerSpec


def read(config: Config) -> Architecture:
    config = with_defaults(config, num_key_value_heads=4, rope_theta=2e6, tie_word_embeddings=True)
    indices, interval = layer_indices(config), read_count(config, "no_rope_layer_interval", 4)
    turns = [(index + 1) % interval for index in indices]
    if "no_rope_layers" in config:  # despite its name, 1 means that the layer has RoPE
        turns = read_list(config, "no_rope_layers", len(indices), int, bool)
    if not config.get("use_sliding_window"):
        config = {**config, "sliding_window": None}
    attention = read_attention(config)
    still = replace(attention.rope, scaling=None, num_still=attention.rope.num_pairs)
    layer = LayerSpec(attention, read_mlp(config, has_bias=config.get("mlp_bias")))
    layers = with_windows(config, layer, lambda index: not turns[index])
    layers = [
        each if turns[at] else with_attention(each, rope=still) for at, each in enumerate(layers)
    ]
    return read_decoder(config, layers)
