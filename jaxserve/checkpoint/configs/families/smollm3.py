"""SmolLM3: Llama with no RoPE in some layers."""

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
    has_rope = [(index + 1) % interval for index in indices]
    if "no_rope_layers" in config:  # despite its name, 1 means that the layer has RoPE
        has_rope = read_list(config, "no_rope_layers", len(indices), int, bool)
    if not config.get("use_sliding_window"):
        config = {**config, "sliding_window": None}
    attention = read_attention(config)
    no_rope = replace(attention.rope, scaling=None, num_unrotated=attention.rope.num_pairs)
    layer = LayerSpec(attention, read_mlp(config, has_bias=config.get("mlp_bias")))
    layers = with_windows(config, layer, lambda index: not has_rope[index])
    layers = [
        spec if has_rope[index] else with_attention(spec, rope=no_rope)
        for index, spec in enumerate(layers)
    ]
    return read_decoder(config, layers)
