"""DeepSeek-V3 and Kimi K2: latent attention, and a sigmoid router beside shared experts."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jaxserve.checkpoint.configs.decoder import layer_indices, read_decoder, read_experts, read_mlp
from jaxserve.checkpoint.configs.fields import (
    Config,
    read_amount,
    read_count,
    read_group,
    read_number,
    refuse_others,
    with_defaults,
)
from jaxserve.checkpoint.configs.records import (
    Architecture,
    Attention,
    Latent,
    LayerSpec,
    Names,
    SigmoidRouter,
)
from jaxserve.checkpoint.configs.rope import read_rope, rope_keys
from jaxserve.errors import StartError

DEFAULTS: dict[str, Any] = {
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 2.5,
    "n_group": 8,
    "topk_group": 4,
    "first_k_dense_replace": 3,
    "norm_topk_prob": True,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "max_position_embeddings": 4096,
}


def read(config: Config) -> Architecture:
    query_rank = read_query_rank(config, 1536)
    config = with_defaults(config, **DEFAULTS)
    num_dense = read_amount(config, "first_k_dense_replace")
    return read_mixture(config, read_latent(config, query_rank), lambda at: at < num_dense)


def read_query_rank(config: Config, default: int) -> int | None:
    """Unlike other keys, `q_lora_rank` does not take its default when it is null."""
    given = {"q_lora_rank": default, **read_group(config, "text_config"), **config}
    return read_amount(given, "q_lora_rank") or None


def read_latent(config: Config, query_rank: int | None) -> Attention:
    keys = "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"
    rank, plain_dim, rotated_dim, value_dim = (read_count(config, key) for key in keys)
    num_heads, scaling = read_count(config, "num_attention_heads"), rope_keys(config)
    refuse_others(config, {"attention_bias": (False,), "num_key_value_heads": (num_heads,)})
    gain = ((rank + rotated_dim) / (plain_dim + rotated_dim)) ** 0.5
    if scaling.get("rope_type", "default") != "default" and scaling.get("mscale_all_dim"):
        growth = 0.1 * math.log(max(read_number(scaling, "factor"), 1))
        gain *= (1 + growth * read_number(scaling, "mscale_all_dim")) ** 2
    rope = replace(read_rope(config, rotated_dim), query_gain=gain)
    latent = Latent(rank, query_rank, plain_dim, value_dim, config.get("rope_interleave", True))
    return Attention(num_heads, 1, rank + rotated_dim, rope, latent=latent)


def read_mixture(
    config: Config, attention: Attention, is_dense: Callable[[int], bool]
) -> Architecture:
    """The layers that DeepSeek and GLM share, around either kind of attention."""
    allowed = {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",), "moe_layer_freq": (1,)}
    refuse_others(config, allowed | {"index_topk": ()})
    router = SigmoidRouter(
        read_count(config, "n_group"),
        read_count(config, "topk_group"),
        read_number(config, "routed_scaling_factor"),
    )
    mlp, renormalises = read_mlp(config, "moe_intermediate_size"), bool(config["norm_topk_prob"])
    experts = read_experts(config, mlp, renormalises=renormalises, sigmoid=router)
    in_group, rest = divmod(experts.count, router.num_groups)
    if (
        rest
        or in_group < 2
        or not experts.num_chosen <= in_group * router.num_chosen_groups <= experts.count
    ):
        raise StartError("config.json: n_group and topk_group do not fit the number of experts")
    shared_width = mlp.width * read_amount(config, "n_shared_experts")
    sparse = LayerSpec(
        attention, replace(mlp, width=shared_width) if shared_width else None, experts
    )
    dense = LayerSpec(attention, read_mlp(config))
    layers = [dense if is_dense(index) else sparse for index in layer_indices(config)]
    return read_decoder(config, layers, names=Names(shared_expert="mlp.shared_experts"))
