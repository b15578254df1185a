"""LFM2: short gated convolutions among layers of attention."""

from dataclasses import replace

from jaxserve.checkpoint.configs.decoder import (
    CONV,
    layer_indices,
    read_attention,
    read_conv_tokens,
    read_decoder,
    read_kinds,
    read_mlp,
)
from jaxserve.checkpoint.configs.fields import (
    Config,
    read_count,
    read_list,
    read_number,
    refuse_others,
    with_defaults,
)
from jaxserve.checkpoint.configs.records import Architecture, LayerSpec, Mlp, Names, ShortConv

NAMES = Names(
    attention_norm="operator_norm",
    mlp_norm="ffn_norm",
    final_norm="embedding_norm",
    attention_out="out_proj",
    q_norm="q_layernorm",
    k_norm="k_layernorm",
    gate="w1",
    up="w3",
    down="w2",
    mlp="feed_forward",
    router="feed_forward.gate",
    router_bias="feed_forward.expert_bias",
    experts="feed_forward.experts",
)


def read(config: Config) -> Architecture:
    mlp = read_mlp(config, "block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if config.get("block_auto_adjust_ff_dim", True):
        width = 2 * mlp.width // 3
        if config.get("block_ffn_dim_multiplier", 1) is not None:
            width = int(read_number(config, "block_ffn_dim_multiplier", 1) * width)
            width += -width % read_count(config, "block_multiple_of", 256)
        mlp = replace(mlp, width=width)
    return read_hybrid(config, mlp)


def read_hybrid(config: Config, mlp: Mlp) -> Architecture:
    config = with_defaults(
        config,
        rope_theta=1e6,
        num_key_value_heads=8,
        max_position_embeddings=128_000,
        tie_word_embeddings=True,
        full_attn_idxs=[*layer_indices(config)],
    )
    refuse_others(config, {"conv_bias": (False,)})
    conv = ShortConv(read_count(config, "hidden_size"), read_conv_tokens(config, "conv_L_cache", 3))
    attention = read_attention(config, qk_norm="each head")
    attending = read_list(config, "full_attn_idxs", None, int)
    kinds = read_kinds(config, CONV, lambda index: index not in attending)
    return read_decoder(
        config,
        [LayerSpec(conv if kind == CONV else attention, mlp) for kind in kinds],
        norm_eps=read_number(config, "norm_eps", 1e-5),
        tied_head=bool(config.get("tie_embedding", config["tie_word_embeddings"])),
        names=NAMES,
    )
