"""LFM2 with experts and a sigmoid router, after a few dense layers."""

from dataclasses import replace

from jaxserve.checkpoint.configs.decoder import read_experts, read_mlp
from jaxserve.checkpoint.configs.families import lfm2
from jaxserve.checkpoint.configs.fields import Config, read_amount, read_number, with_defaults
from jaxserve.checkpoint.configs.records import Architecture, SigmoidRouter


def read(config: Config) -> Architecture:
    config = with_defaults(
        config, num_dense_layers=2, num_experts_per_tok=4, use_expert_bias=True, norm_topk_prob=True
    )
    scale = read_number(config, "routed_scaling_factor", 1)
    experts = read_experts(
        config,
        read_mlp(config, "moe_intermediate_size"),
        renormalises=bool(config["norm_topk_prob"]),
        sigmoid=SigmoidRouter(scale=scale, has_bias=bool(config["use_expert_bias"])),
    )
    arch, first = (
        lfm2.read_hybrid(config, read_mlp(config)),
        read_amount(config, "num_dense_layers"),
    )
    sparse = (replace(layer, mlp=None, experts=experts) for layer in arch.layers[first:])
    return replace(arch, layers=(*arch.layers[:first], *sparse))
