"""Gemma 4 12B's text model, which has no experts and no per-layer inputs."""

from jaxserve.checkpoint.configs.families import gemma4
from jaxserve.checkpoint.configs.fields import Config, with_defaults
from jaxserve.checkpoint.configs.records import Architecture


def read(config: Config) -> Architecture:
    config = with_defaults(
        config,
        sliding_window=1024,
        max_position_embeddings=262_144,
        use_bidirectional_attention="vision",
    )
    return gemma4.read({**config, "hidden_size_per_layer_input": 0, "enable_moe_block": False})
