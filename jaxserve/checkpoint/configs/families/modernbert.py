"""ModernBERT: an encoder with RoPE, a gated MLP, and a window in two layers of three."""

from jaxserve.checkpoint.configs.decoder import FULL, SLIDING, read_attention, read_kinds
from jaxserve.checkpoint.configs.fields import (
    Config,
    read_count,
    read_group,
    read_number,
    refuse_others,
)
from jaxserve.checkpoint.configs.records import Architecture, Bert, LayerSpec, Mlp


def read(config: Config) -> Architecture:
    refuse_others(config, dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias"], (False,)))
    refuse_others(config, {"hidden_activation": ("gelu",), "quantization_config": ()})
    if "ForSequenceClassification" in str(config.get("architectures")):
        refuse_others(config, {"classifier_bias": (False,), "classifier_activation": ("gelu",)})
        refuse_others(config, {"classifier_pooling": ("cls", "mean")})

    def layer(kind: str, theta: float, window: int | None) -> LayerSpec:
        rope = read_group(read_group(config, "rope_parameters"), kind)
        keys = {**config, "rope_theta": theta, "rope_parameters": rope}
        return LayerSpec(
            read_attention(keys, window=window), Mlp(read_count(config, "intermediate_size"))
        )

    full = layer(FULL, read_number(config, "global_rope_theta", 160_000), None)
    window = read_count(config, "local_attention", 128) // 2 + 1
    local = layer(SLIDING, read_number(config, "local_rope_theta", 10_000), window)
    period = read_count(config, "global_attn_every_n_layers", 3)
    kinds = read_kinds(config, SLIDING, lambda index: index % period)
    pooling = "mean" if config.get("classifier_pooling") == "mean" else "first"
    return Architecture(
        vocab_size=read_count(config, "vocab_size"),
        hidden_size=read_count(config, "hidden_size"),
        layers=tuple(local if kind == SLIDING else full for kind in kinds),
        max_positions=read_count(config, "max_position_embeddings", 8192),
        norm_eps=read_number(config, "norm_eps", 1e-5),
        tied_head=False,
        bert=Bert("modernbert", head_pooling=pooling),
    )
