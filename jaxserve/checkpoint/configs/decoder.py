"""Read the config.json keys that families share, and refuse those that we do not implement."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

from jaxserve.checkpoint.configs.fields import (
    Config,
    read_count,
    read_list,
    read_number,
    refuse_others,
)
from jaxserve.checkpoint.configs.quantisation import read_quantisation
from jaxserve.checkpoint.configs.records import (
    Architecture,
    Attention,
    Experts,
    LayerSpec,
    Mlp,
    Rope,
    ShortConv,
    YarnScaling,
)
from jaxserve.checkpoint.configs.rope import read_rope
from jaxserve.config import PAGE_TOKENS
from jaxserve.errors import StartError

FULL, SLIDING, RECURRENT, CONV = "full_attention", "sliding_attention", "linear_attention", "conv"
DEFAULT_POSITIONS = 32_768
_ACTIVATIONS: dict[str, Literal["silu", "gelu"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu",
}
# Keys that would change the maths, with the values that do not.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention_chunk_size": (),
    "attention_value_scale": (1,),
    "attn_output_gate": (False,),
    "attn_logit_softcapping": (0,),
    "clip_qkv": (),
    "dual_chunk_attention_config": ({},),
    "output_gate_type": ("silu", "swish"),
    "per_layer_config": ({},),
    "rope_interleaved": (False,),
    "use_bidirectional_attention": (False, "vision"),
    "use_mrope": (False,),
}


def read_decoder(config: Config, layers: Sequence[LayerSpec], **changes: Any) -> Architecture:
    """The Architecture with these layers. `changes` are the fields that a family sets."""
    kinds = zip(config.get("layer_types") or (), map(_kind_of, layers), strict=False)
    is_as_listed = all(listed == actual for listed, actual in kinds)
    refuse_others(config, _NEUTRAL | ({} if is_as_listed else {"layer_types": ()}))
    refuse_others(config, _restated(layers))
    arch = Architecture(
        vocab_size=read_count(config, "vocab_size"),
        hidden_size=read_count(config, "hidden_size"),
        layers=tuple(layers),
        max_positions=read_count(config, "max_position_embeddings", DEFAULT_POSITIONS),
        norm_eps=read_number(config, "rms_norm_eps", 1e-6),
        tied_head=bool(config.get("tie_word_embeddings")),
        quantisation=read_quantisation(config),
    )
    # Model cards have users add YaRN without raising max_position_embeddings.
    yarns = [rope.scaling for rope in arch.ropes if isinstance(rope.scaling, YarnScaling)]
    longest = max([arch.max_positions, *(int(y.original_positions * y.factor) for y in yarns)])
    return replace(arch, max_positions=longest, **changes)


def layer_indices(config: Config) -> range:
    return range(read_count(config, "num_hidden_layers"))


def read_kinds(config: Config, other: str, is_other: Callable[[int], Any]) -> list[str]:
    """Each layer's kind, from `layer_types`, or else `other` if `is_other` and FULL if not.

    A `layer_types` of only one kind may have any length.
    """
    indices = layer_indices(config)
    if not config.get("layer_types"):
        return [other if is_other(index) else FULL for index in indices]
    if len({*(kinds := read_list(config, "layer_types", None, str))}) == 1:
        return kinds[:1] * len(indices)
    return read_list(config, "layer_types", len(indices), str)


def with_windows(
    config: Config, layer: LayerSpec, is_sliding: Callable[[int], Any]
) -> list[LayerSpec]:
    """Repeat `layer` for all layers, and give the sliding ones the config's window, if any."""
    if config.get("sliding_window") is None:
        return [layer for _ in layer_indices(config)]
    sliding = with_attention(layer, window=read_count(config, "sliding_window"))
    return [
        sliding if kind == SLIDING else layer for kind in read_kinds(config, SLIDING, is_sliding)
    ]


def with_attention(layer: LayerSpec, **changes: Any) -> LayerSpec:
    return replace(layer, mixer=replace(layer.mixer, **changes))


def read_head_dim(config: Config) -> int:
    even = read_count(config, "hidden_size") // read_count(config, "num_attention_heads")
    return read_count(config, "head_dim", even)


def read_attention(
    config: Config, *, rope: Rope | None = None, score_scale: float | None = None, **changes: Any
) -> Attention:
    """A layer's attention. `score_scale` replaces the usual D ** -0.5."""
    num_heads, head_dim = read_count(config, "num_attention_heads"), read_head_dim(config)
    num_kv_heads = read_count(config, "num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        raise StartError("config.json: num_key_value_heads must divide num_attention_heads")
    rope = rope or read_rope(config, head_dim)
    if score_scale:
        rope = replace(rope, query_gain=score_scale * head_dim**0.5)
    biases: dict[str, Any] = dict.fromkeys(
        ["qkv_bias", "output_bias"], bool(config.get("attention_bias"))
    )
    return Attention(num_heads, num_kv_heads, head_dim, rope, **(biases | changes))


def read_mlp(config: Config, key: str = "intermediate_size", *, has_bias: Any = False) -> Mlp:
    name = "hidden_activation" if "hidden_activation" in config else "hidden_act"
    refuse_others(config, {name: tuple(_ACTIVATIONS)})
    return Mlp(read_count(config, key), _ACTIVATIONS[config.get(name) or "silu"], bool(has_bias))


def read_experts(
    config: Config, mlp: Mlp, chosen_key: str = "num_experts_per_tok", **changes: Any
) -> Experts:
    key = next(filter(config.get, ("n_routed_experts", "num_experts")), "num_local_experts")
    count, num_chosen = read_count(config, key), read_count(config, chosen_key)
    if num_chosen > count:
        raise StartError(f"config.json: {chosen_key} is over {key}")
    return Experts(count, num_chosen, mlp, **changes)


def read_conv_tokens(config: Config, key: str, default: int) -> int:
    if not 1 < (count := read_count(config, key, default)) <= PAGE_TOKENS:
        raise StartError(f"config.json: {key} must be from 2 to {PAGE_TOKENS}")
    return count


def _restated(layers: Sequence[LayerSpec]) -> dict[str, tuple[Any, ...]]:
    """Keys with which some configs repeat what the family fixes, and the values that agree."""
    attentions = [layer.attention for layer in layers if layer.attention]
    return {
        "use_qk_norm": tuple(bool(attention.qk_norm) for attention in attentions),
        "qkv_bias": tuple(attention.qkv_bias for attention in attentions),
        "experts_per_token": tuple(layer.experts.num_chosen for layer in layers if layer.experts),
    }


def _kind_of(layer: LayerSpec) -> str:
    if isinstance(layer.mixer, ShortConv):
        return CONV
    return RECURRENT if not layer.attention else SLIDING if layer.attention.window else FULL
