"""Qwen3-VL's text model: Qwen3 with M-RoPE."""

from dataclasses import replace

from jaxserve.checkpoint.configs.decoder import with_attention
from jaxserve.checkpoint.configs.families import qwen3
from jaxserve.checkpoint.configs.fields import Config, with_defaults
from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.checkpoint.configs.rope import read_sections

DEFAULTS = {"rope_theta": 5e5, "max_position_embeddings": 128_000}


def read(config: Config) -> Architecture:
    config = with_defaults(config, **DEFAULTS)
    return with_axes(config, qwen3.read(config))


def with_axes(config: Config, arch: Architecture) -> Architecture:
    rope = replace(arch.ropes[0], sections=read_sections(config, [24, 20, 20]))
    return replace(arch, layers=tuple(with_attention(layer, rope=rope) for layer in arch.layers))
