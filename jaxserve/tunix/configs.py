"""Describe a live Tunix model as a config.json would, so that the engine computes what it does.

A published config may say more, such as Llama 3's RoPE scaling, which Tunix leaves out.
"""

import inspect
import itertools
import logging
from collections.abc import Callable
from typing import Any

from jaxserve.checkpoint.configs.decoder import FULL, RECURRENT, SLIDING

logger = logging.getLogger(__name__)

Config = dict[str, Any]


def config_of(actor: Any, max_positions: int) -> Config:
    """The config of a model of one of Tunix's classes, or of a subclass such as Qwix makes."""
    names = [kind.__name__ for kind in type(actor).__mro__]
    if not (family := next((_FAMILIES[name] for name in names if name in _FAMILIES), None)):
        raise ValueError(f"the actor is a {names[0]}; jaxserve runs Tunix's {', '.join(_FAMILIES)}")
    settings = actor.config
    sizes = {
        "num_hidden_layers": settings.num_layers,
        "hidden_size": settings.embed_dim,
        "intermediate_size": settings.hidden_dim,
        "num_attention_heads": settings.num_heads,
        "num_key_value_heads": settings.num_kv_heads,
        "head_dim": settings.head_dim,
        "max_position_embeddings": max_positions,
    }
    return sizes | family(actor, settings)


def _llama_like(model_type: str, settings: Any, is_tied: bool) -> Config:
    return {
        "model_type": model_type,
        "vocab_size": settings.vocab_size,
        "rope_theta": settings.rope_theta,
        "rms_norm_eps": settings.norm_eps,
        "tie_word_embeddings": is_tied,
    }


def _rope_in_use(actor: Any) -> Config:
    """The actor's real RoPE base. Some of Tunix's classes never pass on their config's."""
    attention, configured = type(actor.layers[0].attn), actor.config.rope_theta
    if "rope_theta" in inspect.getsource(attention):
        return {}
    rotate = vars(inspect.getmodule(attention))["apply_rope"]
    if (theta := inspect.signature(rotate).parameters["rope_theta"].default) != configured:
        logger.warning(
            "Tunix runs this actor with rope_theta %g, and not its config's %g. Rollouts do the "
            "same, so that they match the trainer; serve the trained weights with that value too",
            *(theta, configured),
        )
    return {"rope_theta": theta}


def _llama3(actor: Any, settings: Any) -> Config:
    return _llama_like("llama", settings, settings.weight_tying) | _rope_in_use(actor)


def _qwen2(_: Any, settings: Any) -> Config:
    return _llama_like("qwen2", settings, settings.use_tied_embedding)


def _qwen3(actor: Any, settings: Any) -> Config:
    config = _llama_like("qwen3", settings, settings.use_tied_embedding) | _rope_in_use(actor)
    if not settings.num_experts:
        return config
    return config | {
        "model_type": "qwen3_moe",
        "num_experts": settings.num_experts,
        "num_experts_per_tok": settings.num_experts_per_tok,
        "moe_intermediate_size": settings.hidden_dim,
        "norm_topk_prob": True,
    }


def _qwen3_5(_: Any, settings: Any) -> Config:
    if not settings.use_norm_offset:
        raise ValueError("a Qwen3.5 actor must have use_norm_offset=True")
    same_names = (
        *("linear_num_key_heads", "linear_num_value_heads", "linear_conv_kernel_dim"),
        *("linear_key_head_dim", "linear_value_head_dim", "partial_rotary_factor"),
        "attn_output_gate",
    )
    kinds = [FULL if kind.name == "FULL_ATTENTION" else RECURRENT for kind in settings.layer_types]
    config = _llama_like("qwen3_5_text", settings, settings.use_tied_embedding)
    return config | {name: getattr(settings, name) for name in same_names} | {"layer_types": kinds}


def _gemma(actor: Any, settings: Any, rope_type: str) -> Config:
    def rope(theta: float, factor: float) -> Config:
        return {"rope_type": rope_type, "rope_theta": theta, "factor": factor}

    kinds = (layer.attn.attn_type.name for layer in actor.layers)
    return {
        "vocab_size": settings.num_embed,
        "sliding_window": settings.sliding_window_size,
        "layer_types": [FULL if kind == "GLOBAL" else SLIDING for kind in kinds],
        "rope_parameters": {
            SLIDING: rope(settings.local_base_frequency, settings.local_scale_factor),
            FULL: rope(settings.global_base_frequency, settings.global_scale_factor),
        },
    }


def _gemma3(actor: Any, settings: Any) -> Config:
    return _gemma(actor, settings, "linear") | {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": actor.layers[0].attn.query_pre_attn_scalar ** -2,
    }


def _gemma4(actor: Any, settings: Any) -> Config:
    config = _gemma(actor, settings, "proportional")
    config["rope_parameters"][SLIDING]["partial_rotary_factor"] = settings.local_rope_proportion
    config["rope_parameters"][FULL]["partial_rotary_factor"] = settings.global_rope_proportion
    num_shared = sum(map(int.__ne__, actor.kv_cache_sharing_patterns, itertools.count()))
    dense_width = (settings.enable_moe and settings.moe_dense_hidden_dim) or settings.hidden_dim
    return config | {
        "model_type": "gemma4_text",
        "intermediate_size": dense_width,
        "final_logit_softcapping": settings.final_logit_softcap,
        "hidden_size_per_layer_input": settings.per_layer_input_dim,
        "vocab_size_per_layer_input": settings.num_embed,
        "global_head_dim": settings.global_key_size or settings.head_dim,
        "num_global_key_value_heads": settings.num_global_kv_heads or settings.num_kv_heads,
        "attention_k_eq_v": settings.k_eq_v_global,
        "num_kv_shared_layers": num_shared,
        "use_double_wide_mlp": settings.override_kv_shared_ffw_hidden == 2 * settings.hidden_dim,
        "enable_moe_block": settings.enable_moe,
        "num_experts": settings.num_experts,
        "top_k_experts": settings.num_experts_per_tok,
        "moe_intermediate_size": settings.expert_dim,
    }


_FAMILIES: dict[str, Callable[[Any, Any], Config]] = {
    "Llama3": _llama3,
    "Qwen2": _qwen2,
    "Qwen3": _qwen3,
    "Qwen3p5": _qwen3_5,
    "Gemma3": _gemma3,
    "Gemma4": _gemma4,
}
