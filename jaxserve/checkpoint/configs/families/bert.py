"""BERT, RoBERTa and XLM-RoBERTa: encoders for embeddings and reranking."""

from jaxserve.checkpoint.configs.decoder import layer_indices, read_attention
from jaxserve.checkpoint.configs.fields import Config, read_count, read_number, refuse_others
from jaxserve.checkpoint.configs.records import Architecture, Bert, LayerSpec, Mlp


def read(config: Config) -> Architecture:
    neutral = {"hidden_act": ("gelu",), "position_embedding_type": ("absolute",)}
    refuse_others(config, neutral | {"is_decoder": (False,), "quantization_config": ()})
    is_roberta = "roberta" in f"{config.get('model_type')}{config.get('architectures')}".lower()
    first = read_count(config, "pad_token_id", 1) + 1 if is_roberta else 0
    layer = LayerSpec(read_attention(config), Mlp(read_count(config, "intermediate_size")))
    return Architecture(
        vocab_size=read_count(config, "vocab_size"),
        hidden_size=read_count(config, "hidden_size"),
        layers=tuple(layer for _ in layer_indices(config)),
        max_positions=read_count(config, "max_position_embeddings", 512) - first,
        norm_eps=read_number(config, "layer_norm_eps", 1e-12),
        tied_head=False,
        bert=Bert("bert", read_count(config, "type_vocab_size", 2), first),
    )
