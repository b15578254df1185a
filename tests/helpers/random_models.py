"""Tiny checkpoints of each architecture, written from a seed so that none has to be stored."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

TOKENIZER = Path(__file__).parents[2] / "checkpoints" / "tiny-qwen3" / "tokenizer.json"
BASE = {
    "vocab_size": 576,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
}
LLAMA = BASE | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
QWEN2 = BASE | {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"}
QWEN3 = BASE | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
ORIGINAL = {"factor": 8.0, "original_max_position_embeddings": 128}
LLAMA3 = ORIGINAL | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}

# name -> the config, and whether lm_head.weight is stored: as its own values, a copy, or not.
MODELS = {
    "llama": (
        LLAMA
        | {"rope_theta": 500.0, "rope_scaling": LLAMA3, "attention_bias": True, "mlp_bias": True}
        | {"tie_word_embeddings": False},
        "own",
    ),
    "qwen2": (
        QWEN2
        | {"rope_theta": 5000.0, "rope_scaling": ORIGINAL | {"type": "yarn"}}
        | {"num_attention_heads": 6, "tie_word_embeddings": True},
        None,
    ),
    "qwen3": (
        QWEN3
        | {"rope_parameters": ORIGINAL | {"rope_type": "yarn", "rope_theta": 2e4, "beta_fast": 8}}
        | {"num_key_value_heads": 1, "tie_word_embeddings": True},
        "copy",
    ),
    "tied-with-own-head": (
        LLAMA | {"rope_theta": 500.0, "rope_scaling": None, "tie_word_embeddings": True},
        "own",
    ),
}


def prompt_ids():
    """Long enough to pass the original window of the scaled rotations."""
    return np.random.RandomState(0).randint(0, 540, 500).tolist()


def random_tensors(config, head):
    """RandomState, because NumPy promises never to change its stream."""
    rng = np.random.RandomState(1)
    hidden, width, head_dim = (config[k] for k in ("hidden_size", "intermediate_size", "head_dim"))
    q, kv = (config[f"num_{k}_heads"] * head_dim for k in ("attention", "key_value"))
    family = config["model_type"]
    tensors = {"model.embed_tokens.weight": rng.randn(config["vocab_size"], hidden) * 0.3}

    def norm(name, length):
        tensors[f"{name}.weight"] = 1 + 0.2 * rng.randn(length)

    def projection(name, rows, columns, has_bias):
        tensors[f"{name}.weight"] = rng.randn(rows, columns) * 1.5 / columns**0.5
        if has_bias:
            tensors[f"{name}.bias"] = 0.3 * rng.randn(rows)

    for index in range(config["num_hidden_layers"]):
        layer, bias = f"model.layers.{index}", config.get("attention_bias")
        for name, rows in {"q": q, "k": kv, "v": kv}.items():
            projection(f"{layer}.self_attn.{name}_proj", rows, hidden, bias or family == "qwen2")
        projection(f"{layer}.self_attn.o_proj", hidden, q, bias)
        projection(f"{layer}.mlp.gate_proj", width, hidden, config.get("mlp_bias"))
        projection(f"{layer}.mlp.up_proj", width, hidden, config.get("mlp_bias"))
        projection(f"{layer}.mlp.down_proj", hidden, width, config.get("mlp_bias"))
        norm(f"{layer}.input_layernorm", hidden)
        norm(f"{layer}.post_attention_layernorm", hidden)
        if family == "qwen3":
            norm(f"{layer}.self_attn.q_norm", head_dim)
            norm(f"{layer}.self_attn.k_norm", head_dim)
    norm("model.norm", hidden)
    if head:
        embedding = tensors["model.embed_tokens.weight"]
        tensors["lm_head.weight"] = (
            rng.randn(*embedding.shape) * 0.3 if head == "own" else embedding
        )
    return {name: array.astype(ml_dtypes.bfloat16) for name, array in tensors.items()}


def write_model(name, folder, **config_changes):
    """The llama is sharded; the others are single files."""
    config, head = MODELS[name]
    tensors = random_tensors(config, head)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | config_changes))
    shutil.copy(TOKENIZER, folder)
    files = dict.fromkeys(tensors, "model.safetensors")
    if name == "llama":
        files = {
            key: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, key in enumerate(tensors)
        }
        index = {"metadata": {}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for file_name in set(files.values()):
        shard = {key: tensors[key] for key in tensors if files[key] == file_name}
        save_file(shard, folder / file_name, {"format": "pt"})
    return folder
