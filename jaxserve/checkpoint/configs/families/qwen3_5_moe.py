"""Qwen3.5 with experts, beside a shared one that has a gate."""

from dataclasses import replace

from jaxserve.checkpoint.configs.decoder import read_experts, read_mlp
from jaxserve.checkpoint.configs.families import qwen3_5
from jaxserve.checkpoint.configs.fields import Config, refuse_others, with_defaults
from jaxserve.checkpoint.configs.records import Architecture, Names


def read(config: Config, *, has_axes: bool = True) -> Architecture:
    config = with_defaults(config, num_experts_per_tok=8, shared_expert_intermediate_size=512)
    refuse_others(
        config, {"norm_topk_prob": (True,), "mlp_only_layers": ([],), "decoder_sparse_step": (1,)}
    )
    experts = read_experts(config, read_mlp(config, "moe_intermediate_size"), gates_dense=True)
    arch = qwen3_5.read_hybrid(
        config, read_mlp(config, "shared_expert_intermediate_size"), experts, has_axes=has_axes
    )
    return replace(arch, names=Names(shared_expert="mlp.shared_expert"))
