"""Qwen3-VL with experts, whose shares always add up to 1."""

from jaxserve.checkpoint.configs.families import qwen3_moe, qwen3_vl
from jaxserve.checkpoint.configs.fields import Config, refuse_others, with_defaults
from jaxserve.checkpoint.configs.records import Architecture


def read(config: Config) -> Architecture:
    config = with_defaults(config, **qwen3_vl.DEFAULTS, norm_topk_prob=True, num_experts_per_tok=4)
    refuse_others(config, {"norm_topk_prob": (True,)})
    return qwen3_vl.with_axes(config, qwen3_moe.read(config))
