"""OLMo 2: norms after the branches and not before, and over all heads' queries and keys at once."""

from jaxserve.checkpoint.configs.decoder import (
    layer_indices,
    read_attention,
    read_decoder,
    read_mlp,
)
from jaxserve.checkpoint.configs.fields import Config, with_defaults
from jaxserve.checkpoint.configs.records import Architecture, LayerSpec


def read(config: Config) -> Architecture:
    config = with_defaults(config, rms_norm_eps=1e-5, max_position_embeddings=2048)
    attention = read_attention(config, qk_norm="all heads")
    layer = LayerSpec(attention, read_mlp(config), norms_inputs=False, norms_outputs=True)
    return read_decoder(config, [layer for _ in layer_indices(config)])
