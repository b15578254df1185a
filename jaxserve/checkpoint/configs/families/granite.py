"""Granite 3: Llama with a factor on its embedding, its scores, its branches and its logits."""

from jaxserve.checkpoint.configs.decoder import (
    layer_indices,
    read_attention,
    read_decoder,
    read_mlp,
)
from jaxserve.checkpoint.configs.fields import Config, read_number
from jaxserve.checkpoint.configs.records import Architecture, LayerSpec


def read(config: Config) -> Architecture:
    layer = LayerSpec(
        read_attention(config, score_scale=read_number(config, "attention_multiplier", 1)),
        read_mlp(config, has_bias=config.get("mlp_bias")),
        branch_scale=read_number(config, "residual_multiplier", 1),
    )
    return read_decoder(
        config,
        [layer for _ in layer_indices(config)],
        embedding_scale=read_number(config, "embedding_multiplier", 1),
        logit_scale=1 / read_number(config, "logits_scaling", 1),
    )
