"""Qwen3-Next: the layers of Qwen3.5 with experts, with plain RoPE and fused DeltaNet inputs."""

from dataclasses import replace

from jaxserve.checkpoint.configs.families import qwen3_5_moe
from jaxserve.checkpoint.configs.fields import Config, with_defaults
from jaxserve.checkpoint.configs.records import Architecture


def read(config: Config) -> Architecture:
    config = with_defaults(config, num_experts_per_tok=10, num_key_value_heads=2)
    arch = qwen3_5_moe.read(config, has_axes=False)
    return replace(arch, names=replace(arch.names, fuses_delta=True))
