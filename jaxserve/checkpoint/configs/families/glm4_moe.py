"""GLM-4.5 to 4.7: DeepSeek's experts, with ordinary attention that rotates half of each head."""

from typing import Any

from jaxserve.checkpoint.configs.decoder import read_attention, read_head_dim
from jaxserve.checkpoint.configs.families import deepseek_v3
from jaxserve.checkpoint.configs.fields import Config, read_amount, with_defaults
from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.checkpoint.configs.rope import read_rope

DEFAULTS: dict[str, Any] = deepseek_v3.DEFAULTS | {
    "routed_scaling_factor": 1,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131_072,
}


def read(config: Config) -> Architecture:
    config = with_defaults(config, **DEFAULTS, partial_rotary_factor=0.5, num_key_value_heads=8)
    attention = read_attention(
        config,
        rope=read_rope(config, read_head_dim(config), may_be_partial=True),
        qk_norm="each head" if config.get("use_qk_norm") else None,
        output_bias=False,
    )
    num_dense = read_amount(config, "first_k_dense_replace")
    return deepseek_v3.read_mixture(config, attention, lambda index: index < num_dense)
