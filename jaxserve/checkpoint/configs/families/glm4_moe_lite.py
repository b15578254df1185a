"""GLM-4.7-Flash: DeepSeek-V3 with other defaults."""

from jaxserve.checkpoint.configs.decoder import layer_indices
from jaxserve.checkpoint.configs.families import deepseek_v3, glm4_moe
from jaxserve.checkpoint.configs.fields import Config, read_list, with_defaults
from jaxserve.checkpoint.configs.records import Architecture

DEFAULTS = glm4_moe.DEFAULTS | {
    "routed_scaling_factor": 1.8,
    "num_experts_per_tok": 4,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "max_position_embeddings": 202_752,
}


def read(config: Config) -> Architecture:
    query_rank, count = deepseek_v3.read_query_rank(config, 768), len(layer_indices(config))
    config = with_defaults(config, **DEFAULTS, mlp_layer_types=["dense", *["sparse"] * (count - 1)])
    kinds = read_list(config, "mlp_layer_types", count, str)
    attention = deepseek_v3.read_latent(config, query_rank)
    return deepseek_v3.read_mixture(config, attention, lambda index: kinds[index] != "sparse")
