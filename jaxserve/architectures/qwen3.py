"""Qwen3, which normalises each head of its queries and keys."""

from dataclasses import replace

from jaxserve.architectures.decoder import read_decoder
from jaxserve.architectures.fields import Config
from jaxserve.architectures.records import Architecture


def read(config: Config) -> Architecture:
    return replace(read_decoder(config, default_head_dim=128), qk_norm=True)
