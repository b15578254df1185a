"""Ministral 3: Mistral with YaRN, and queries that grow with their position."""

from jaxserve.checkpoint.configs.families import mistral
from jaxserve.checkpoint.configs.fields import Config, with_defaults
from jaxserve.checkpoint.configs.records import Architecture

_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16_384,
    "attention_factor": 1,
    "llama_4_scaling_beta": 0.1,
}


def read(config: Config) -> Architecture:
    config = with_defaults(
        config,
        head_dim=128,
        rms_norm_eps=1e-5,
        sliding_window=None,
        max_position_embeddings=262_144,
    )
    has_rope = config.keys() & {"rope_parameters", "rope_scaling"}
    return mistral.read(config if has_rope else {**config, "rope_parameters": _YARN})
