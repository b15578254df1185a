"""Llama, and models of its shape such as SmolLM2."""

from dataclasses import replace

from jaxserve.architectures.decoder import read_decoder
from jaxserve.architectures.fields import Config
from jaxserve.architectures.records import Architecture


def read(config: Config) -> Architecture:
    arch = read_decoder(config, default_positions=2048)
    return replace(arch, mlp_bias=bool(config.get("mlp_bias")))
