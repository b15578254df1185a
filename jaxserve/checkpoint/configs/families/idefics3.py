"""The text model of SmolVLM and Idefics3, which is a Llama."""

from jaxserve.checkpoint.configs.families import llama
from jaxserve.checkpoint.configs.fields import Config, read_group, refuse_others
from jaxserve.checkpoint.configs.records import Architecture


def read(config: Config) -> Architecture:
    refuse_others(read_group(config, "text_config"), {"model_type": ("llama",)})
    return llama.read(config)
