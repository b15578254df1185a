"""Read the keys that all families share. What we do not implement is refused here."""

from jaxserve.architectures.fields import Config, read_count, read_number
from jaxserve.architectures.quantisation import read_quantisation
from jaxserve.architectures.records import Architecture, YarnScaling
from jaxserve.architectures.rope import read_rope
from jaxserve.errors import StartError

ATTENTION, RECURRENT = "full_attention", "linear_attention"


def read_decoder(
    config: Config,
    *,
    default_positions: int = 32_768,
    default_head_dim: int | None = None,
    is_hybrid: bool = False,
) -> Architecture:
    """A decoder with no QK-norm or MLP bias, which each family's reader then amends."""
    num_layers = read_count(config, "num_hidden_layers")
    _refuse_unsupported(config, num_layers, is_hybrid)
    hidden_size = read_count(config, "hidden_size")
    num_heads = read_count(config, "num_attention_heads")
    num_kv_heads = read_count(config, "num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        raise StartError("config.json: num_key_value_heads must divide num_attention_heads")
    positions = read_count(config, "max_position_embeddings", default_positions)
    rope = read_rope(config, positions, is_hybrid)
    if isinstance(rope.scaling, YarnScaling):
        # Model cards have users add YaRN without raising max_position_embeddings.
        positions = max(positions, int(rope.scaling.original_positions * rope.scaling.factor))
    return Architecture(
        vocab_size=read_count(config, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=read_count(config, "intermediate_size"),
        num_layers=num_layers,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=read_count(config, "head_dim", default_head_dim or hidden_size // num_heads),
        max_positions=positions,
        norm_eps=read_number(config, "rms_norm_eps", 1e-6),
        rope=rope,
        qk_norm=False,
        qkv_bias=bool(config.get("attention_bias")),
        output_bias=bool(config.get("attention_bias")),
        mlp_bias=False,
        tied_head=bool(config.get("tie_word_embeddings")),
        quantisation=read_quantisation(config),
    )


def _refuse_unsupported(config: Config, num_layers: int, is_hybrid: bool) -> None:
    kinds = (ATTENTION, RECURRENT) if is_hybrid else (ATTENTION,)
    windowed = config.get("use_sliding_window") and config.get("sliding_window")
    unsupported = {
        "hidden_act": config.get("hidden_act", "silu") not in ("silu", "swish"),
        "layer_types": any(kind not in kinds for kind in config.get("layer_types") or []),
        "use_sliding_window": windowed and config.get("max_window_layers", 28) < num_layers,
        "dual_chunk_attention_config": config.get("dual_chunk_attention_config"),
        "rope_interleaved": config.get("rope_interleaved"),
        "attn_output_gate": config.get("attn_output_gate", is_hybrid) != is_hybrid,
    }
    for key, present in unsupported.items():
        if present:
            raise StartError(f"config.json: {key} = {config[key]!s:.80} is not supported")
