"""A GGUF file's metadata as a config.json. A key that we do not know is refused."""

from typing import Any

from jaxserve.checkpoint.gguf.families import FAMILIES
from jaxserve.checkpoint.gguf.header import FLOATS, Header
from jaxserve.errors import StartError

_RENAMED = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_YARN = {
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_attn_factor": "attn_factor",
    "rope.scaling.yarn_truncate": "truncate",
}
_IGNORED = ("vocab_size", "rope.scaling.finetuned", "tensor_data_layout")
_NEUTRAL = {
    "expert_group_count": 0,
    "expert_group_used_count": 0,
    "attention.causal": True,
    "rope.scaling.attn_factor": 1,
}


def read_config(header: Header) -> dict[str, Any]:
    fields, tensors, _ = header
    name = fields.get("general.architecture")
    if name not in FAMILIES:
        raise StartError(f"architecture {name} is not supported; use one of {', '.join(FAMILIES)}")
    if "token_embd.weight" not in tensors:
        raise StartError("tensor token_embd.weight is missing")
    unread = {
        key.removeprefix(f"{name}."): v for key, v in fields.items() if key.startswith(f"{name}.")
    }
    config = {to: unread.pop(key) for key, to in _RENAMED.items() if key in unread}
    if num_head_layers := unread.pop("nextn_predict_layers", 0):
        config["mtp_num_hidden_layers"] = config["num_nextn_predict_layers"] = num_head_layers
    config |= {
        "model_type": FAMILIES[name].model_type,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "num_hidden_layers": unread.pop("block_count") - num_head_layers,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "rope_parameters": _read_scaling(unread, header),
    }
    head_dim = config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    config["partial_rotary_factor"] = unread.pop("rope.dimension_count", head_dim) / head_dim
    if config.get("num_experts") and not any("_exps." in each for each in tensors):
        raise StartError(f"{name}.expert_count = {config['num_experts']}, but it has no experts")
    config |= FAMILIES[name].read(unread, config, tensors)
    neutral = _NEUTRAL | {"attention.value_length": head_dim}
    unsupported = {
        f"{name}.{k}": v for k, v in unread.items() if k not in _IGNORED and neutral.get(k) != v
    }
    for key, value in (unsupported | {k: v for k, v in fields.items() if "hadamard" in k}).items():
        raise StartError(f"{key} = {value!s:.80} is not supported")
    types = {entry.type for entry in tensors.values()} - FLOATS.keys()
    if bits := sorted({int(each.lstrip("IQTMXFP")[0]) for each in types}):
        config["quantization_config"] = {"quant_method": "gguf", "bits": bits}
    return config


def _read_scaling(unread: dict[str, Any], header: Header) -> dict[str, Any]:
    """RoPE's scaling, as `rope_parameters`. The keys that it reads are removed from `unread`."""
    kind = unread.pop("rope.scaling.type", "none")
    if kind == "yarn":
        return {"rope_type": kind} | {
            to: unread.pop(key) for key, to in _YARN.items() if key in unread
        }
    if kind == "linear":
        return {"rope_type": kind, "factor": unread.pop("rope.scaling.factor")}
    if kind not in ("none", "longrope"):
        supported = "none, linear, yarn or longrope"
        raise StartError(f"rope.scaling.type = {kind} is not supported; use {supported}")
    if "rope_factors_long.weight" in header.tensors:
        factors = {
            f"{n}_factor": header.numbers(f"rope_factors_{n}.weight") for n in ("short", "long")
        }
        gain = unread.pop("rope.scaling.attn_factor", None)
        return {"rope_type": "longrope", "attention_factor": gain, **factors}
    if "rope_freqs.weight" in header.tensors:
        return {"rope_type": "divided", "divisors": header.numbers("rope_freqs.weight")}
    return {}
