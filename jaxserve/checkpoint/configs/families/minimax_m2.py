"""MiniMax-M2: a sigmoid router in every layer, and norms over all heads' queries and keys."""

from jaxserve.checkpoint.configs.decoder import (
    layer_indices,
    read_attention,
    read_decoder,
    read_experts,
    read_head_dim,
    read_mlp,
)
from jaxserve.checkpoint.configs.fields import Config, read_count, refuse_others, with_defaults
from jaxserve.checkpoint.configs.records import Architecture, LayerSpec, Names, SigmoidRouter
from jaxserve.checkpoint.configs.rope import read_rope

NAMES = Names(
    gate="w1",
    up="w3",
    down="w2",
    router="block_sparse_moe.gate",
    router_bias="block_sparse_moe.e_score_correction_bias",
    experts="block_sparse_moe.experts",
)


def read(config: Config) -> Architecture:
    config = with_defaults(
        config,
        head_dim=128,
        num_key_value_heads=8,
        num_experts_per_tok=8,
        rope_theta=5e6,
        max_position_embeddings=196_608,
    )
    neutral = {"scoring_func": ("sigmoid",), "use_routing_bias": (True,)}
    refuse_others(
        config, neutral | {"qk_norm_type": ("per_layer",), "shared_intermediate_size": (0,)}
    )
    head_dim = read_head_dim(config)
    share = read_count(config, "rotary_dim", head_dim) / head_dim
    rope = read_rope({"partial_rotary_factor": share, **config}, head_dim, may_be_partial=True)
    attention = read_attention(config, rope=rope, qk_norm="all heads")
    experts = read_experts(config, read_mlp(config), sigmoid=SigmoidRouter())
    layers = [LayerSpec(attention, None, experts) for _ in layer_indices(config)]
    return read_decoder(config, layers, names=NAMES)
