"""Gemma 3 and EmbeddingGemma: sliding layers among full ones, with norms around each branch."""

from typing import Any

from jaxserve.checkpoint.configs.decoder import (
    FULL,
    SLIDING,
    read_attention,
    read_decoder,
    read_kinds,
    read_mlp,
    with_attention,
)
from jaxserve.checkpoint.configs.fields import (
    Config,
    read_count,
    read_group,
    read_number,
    with_defaults,
)
from jaxserve.checkpoint.configs.records import Architecture, LayerSpec, Names

# The multimodal checkpoints leave out every key that has its default.
DEFAULTS: dict[str, Any] = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "sliding_window": 4096,
}


def read(config: Config) -> Architecture:
    config = with_defaults(config, **DEFAULTS)
    if "text_config" in config:  # as in transformers, whose multimodal class has no cap
        config = {**config, "final_logit_softcapping": None}
    ropes, scale = (
        read_group(config, "rope_parameters"),
        read_number(config, "query_pre_attn_scalar", 256) ** -0.5,
    )

    def layer(kind: str, **keys: Any) -> LayerSpec:
        layer_config = {**config, "rope_parameters": read_group(ropes, kind), **keys}
        attention = read_attention(
            layer_config, qk_norm="each head", score_scale=scale, sees_whole_images=True
        )
        return LayerSpec(attention, read_mlp(config), norms_outputs=True)

    full = layer(FULL, rope_theta=read_number(config, "rope_theta", 1e6))
    local = layer(SLIDING, rope_theta=config.get("rope_local_base_freq"), rope_scaling=None)
    window = read_count(config, "sliding_window")
    if config.get("use_bidirectional_attention") is True:  # half of the window lies on each side
        config, window = {**config, "use_bidirectional_attention": None}, window // 2 + 1
    local = with_attention(local, window=window)
    period = read_count(config, "sliding_window_pattern", 6)
    kinds = read_kinds(config, SLIDING, lambda index: (index + 1) % period)
    layers = [local if kind == SLIDING else full for kind in kinds]
    return read_gemma(config, layers, zero_centred_norms=True)


def read_gemma(config: Config, layers: list[LayerSpec], **changes: Any) -> Architecture:
    """`read_decoder` with the embedding scale, logit cap and names that Gemma 3 and 4 share."""
    has_cap = config.get("final_logit_softcapping")
    return read_decoder(
        config,
        layers,
        embedding_scale=read_count(config, "hidden_size") ** 0.5,
        logit_cap=read_number(config, "final_logit_softcapping") if has_cap else None,
        names=Names(mlp_norm="pre_feedforward_layernorm", router="router.proj", experts="experts"),
        **changes,
    )
