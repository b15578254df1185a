"""The metadata that is particular to each of llama.cpp's architectures.

A reader removes the keys that it understands from `unread`, and returns keys for config.json. What
a file does not say takes llama.cpp's default.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from jaxserve.checkpoint.configs.decoder import FULL, RECURRENT, SLIDING

Keys = dict[str, Any]
GEMMA_27B_LAYERS = 62


class Family(NamedTuple):
    model_type: str
    read: Callable[[Keys, Keys, Collection[str]], Keys] = lambda unread, config, tensors: {}
    has_adjacent_pairs: bool = False  # RoPE's pairs are interleaved in queries and keys


def _qwen3_moe(unread: Keys, config: Keys, tensors: Collection[str]) -> Keys:
    dense = [i for i in range(config["num_hidden_layers"]) if f"blk.{i}.ffn_up.weight" in tensors]
    return {"norm_topk_prob": True, "mlp_only_layers": dense}


def _qwen3_5(unread: Keys, config: Keys, tensors: Collection[str]) -> Keys:
    unread.pop("rope.dimension_sections", None)  # for images, and a vision tower is a separate file
    recurrent = unread.pop("attention.recurrent_layers", [])[: config["num_hidden_layers"]]
    return {
        "linear_value_head_dim": unread.pop("ssm.inner_size") // config["linear_num_value_heads"],
        "layer_types": [RECURRENT if each else FULL for each in recurrent],
    }


def _windows(unread: Keys, config: Keys, tensors: Collection[str]) -> Keys:
    keys = {"sliding_window": unread.pop("attention.sliding_window", 0) or None}
    if isinstance(pattern := unread.pop("attention.sliding_window_pattern", None), int):
        pattern = [(index + 1) % pattern for index in range(config["num_hidden_layers"])]
    return keys | {"layer_types": [SLIDING if each else FULL for each in pattern or ()]}


def _gemma3(unread: Keys, config: Keys, tensors: Collection[str]) -> Keys:
    keys, size = _windows(unread, config, tensors), config["head_dim"]
    if config["num_hidden_layers"] == GEMMA_27B_LAYERS:
        size = config["hidden_size"] // config["num_attention_heads"]
    if not keys["sliding_window"]:
        keys = {"sliding_window_pattern": 1}
    ropes = {
        FULL: config["rope_parameters"],
        SLIDING: {"rope_theta": unread.pop("rope.freq_base_swa", 1e4)},
    }
    cap = unread.pop("final_logit_softcapping", None)
    return keys | {
        "rope_parameters": ropes,
        "query_pre_attn_scalar": size,
        "final_logit_softcapping": cap,
    }


def _gemma4(unread: Keys, config: Keys, tensors: Collection[str]) -> Keys:
    keys, sliding_head_dim = (
        _gemma3(unread, config, tensors),
        unread.pop("attention.key_length_swa"),
    )
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        if unread.get(key) == sliding_head_dim:
            del unread[key]
    keys["rope_parameters"][FULL]["rope_theta"] = config["rope_theta"]
    listed = {
        key: config[key]
        for key in ("intermediate_size", "num_key_value_heads")
        if isinstance(config[key], list)
    }
    per_layer = {
        str(index): {key: values[index] for key, values in listed.items()}
        | {"head_dim": sliding_head_dim if kind == SLIDING else config["head_dim"]}
        for index, kind in enumerate(keys["layer_types"])
    }
    return (
        keys
        | {key: values[0] for key, values in listed.items()}
        | {
            "per_layer_config": per_layer,
            "attention_k_eq_v": f"blk.{keys['layer_types'].index(FULL)}.attn_v.weight"
            not in tensors,
            "num_kv_shared_layers": unread.pop("attention.shared_kv_layers", 0),
            "hidden_size_per_layer_input": unread.pop("embedding_length_per_layer_input", 0),
            "vocab_size_per_layer_input": config["vocab_size"],
            "enable_moe_block": "blk.0.ffn_gate_inp.weight" in tensors,
            "top_k_experts": config.get("num_experts_per_tok"),
        }
    )


def _gpt_oss(unread: Keys, config: Keys, tensors: Collection[str]) -> Keys:
    """gpt-oss, whose older files do not say that YaRN's ramp is left unrounded."""
    rope = {"truncate": False} | config["rope_parameters"]
    return _windows(unread, config, tensors) | {"rope_parameters": rope}


def _mistral3(unread: Keys, config: Keys, tensors: Collection[str]) -> Keys:
    rope = {"llama_4_scaling_beta": unread.pop("attention.temperature_scale", None)}
    if multiplier := unread.pop("rope.scaling.yarn_log_multiplier", None):
        rope |= {"mscale": 1, "mscale_all_dim": multiplier}
    return {"sliding_window": None, "rope_parameters": config["rope_parameters"] | rope}


def _phi3(unread: Keys, config: Keys, tensors: Collection[str]) -> Keys:
    original = unread.pop("rope.scaling.original_context_length", None)
    return _windows(unread, config, tensors) | {"original_max_position_embeddings": original}


def _smollm3(unread: Keys, config: Keys, tensors: Collection[str]) -> Keys:
    return {"no_rope_layers": unread.pop("attention.rope_pattern", None)}


def _granite(unread: Keys, config: Keys, tensors: Collection[str]) -> Keys:
    return {
        "attention_multiplier": unread.pop("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": unread.pop("embedding_scale", 1),
        "residual_multiplier": unread.pop("residual_scale", 1),
        "logits_scaling": unread.pop("logit_scale", 1),
    }


def _granite_moe(unread: Keys, config: Keys, tensors: Collection[str]) -> Keys:
    keys = {"num_local_experts": config["num_experts"], "has_separate_gates": True}
    return _granite(unread, config, tensors) | keys


FAMILIES = {
    "llama": Family("llama", has_adjacent_pairs=True),
    "qwen2": Family("qwen2"),
    "qwen3": Family("qwen3"),
    "qwen3moe": Family("qwen3_moe", _qwen3_moe),
    "qwen35": Family("qwen3_5", _qwen3_5),
    "qwen35moe": Family("qwen3_5_moe", _qwen3_5),
    "gemma3": Family("gemma3", _gemma3),
    "gemma4": Family("gemma4", _gemma4),
    "gpt-oss": Family("gpt_oss", _gpt_oss),
    "mistral3": Family("mistral", _mistral3, has_adjacent_pairs=True),
    "phi3": Family("phi3", _phi3),
    "smollm3": Family("smollm3", _smollm3, has_adjacent_pairs=True),
    "granite": Family("granite", _granite, has_adjacent_pairs=True),
    "granitemoe": Family("granitemoe", _granite_moe, has_adjacent_pairs=True),
    "olmo2": Family("olmo2"),
}
