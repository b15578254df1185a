"""Qwen2 and Qwen2.5, whose queries, keys and values always have a bias."""

from dataclasses import replace

from jaxserve.architectures.decoder import read_decoder
from jaxserve.architectures.fields import Config
from jaxserve.architectures.records import Architecture


def read(config: Config) -> Architecture:
    return replace(read_decoder(config), qkv_bias=True, output_bias=False)
