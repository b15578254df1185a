"""Granite 3 with experts, which are stacked in one tensor for each projection."""

from dataclasses import replace

from jaxserve.checkpoint.configs.decoder import read_experts, read_mlp
from jaxserve.checkpoint.configs.families import granite
from jaxserve.checkpoint.configs.fields import Config, with_defaults
from jaxserve.checkpoint.configs.records import Architecture, Names

NAMES = Names(
    gate_up="input_linear",
    down="output_linear",
    router="block_sparse_moe.router.layer",
    experts="block_sparse_moe",
)


def read(config: Config) -> Architecture:
    config = with_defaults(config, num_local_experts=8, num_experts_per_tok=2)
    dense, experts = granite.read(config), read_experts(config, read_mlp(config))
    layers = (replace(layer, mlp=None, experts=experts) for layer in dense.layers)
    names = Names() if config.get("has_separate_gates") else NAMES  # as a GGUF file has
    return replace(dense, layers=tuple(layers), names=names)
