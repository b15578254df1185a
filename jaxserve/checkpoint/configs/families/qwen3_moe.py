"""Qwen3 with experts in place of the MLP, in all layers or some."""

from dataclasses import replace

from jaxserve.checkpoint.configs.decoder import read_attention, read_decoder, read_experts, read_mlp
from jaxserve.checkpoint.configs.families import qwen2
from jaxserve.checkpoint.configs.fields import (
    Config,
    read_count,
    read_list,
    refuse_others,
    with_defaults,
)
from jaxserve.checkpoint.configs.records import Architecture, LayerSpec


def read(config: Config) -> Architecture:
    config = with_defaults(
        config, intermediate_size=6144, num_experts_per_tok=8, mlp_only_layers=[]
    )
    refuse_others(config, {"shared_expert_intermediate_size": (0,)})
    mlp = read_mlp(config, "moe_intermediate_size")
    experts = read_experts(config, mlp, renormalises=bool(config.get("norm_topk_prob")))
    dense = LayerSpec(read_attention(config, qk_norm="each head"), read_mlp(config))
    step, plain = (
        read_count(config, "decoder_sparse_step", 1),
        read_list(config, "mlp_only_layers", None, int),
    )
    layers = [
        layer if index in plain or (index + 1) % step else replace(layer, mlp=None, experts=experts)
        for index, layer in enumerate(qwen2.read_layers({**config, "max_window_layers": 0}, dense))
    ]
    return read_decoder(config, layers)
