"""Seeded LoRA adapters, in PEFT's format, for any of the tiny checkpoints."""

import json
import re
import zlib

import numpy as np
from safetensors.numpy import load_file, save_file

LINEAR = r".*layers\.\d+\.(self_attn|linear_attn|mlp(\.shared_expert)?)\.\w*proj\w*"
PATTERNS = {
    "rank_pattern": {r"1\.self_attn\.q_proj": 3, "up_proj": 8},
    "alpha_pattern": {"v_proj": 2},
}
# A model -> the modules that its adapter has, and the rest of its config.
ADAPTED = {
    "llama": (f"{LINEAR}|.*embed_tokens|lm_head", PATTERNS | {"use_rslora": True}),
    "qwen2": (f"{LINEAR}|.*embed_tokens|lm_head", {}),  # whose head is tied
    "phi3": (LINEAR, {}),
    "qwen3_5": (LINEAR, {}),
    "qwen3_5_moe": (LINEAR, {}),
    "gemma3-multimodal": (r".*language_model.*([qv]_proj|embed_tokens)", {}),
    "gemma4": (rf"{LINEAR}|.*per_layer_(input_gate|projection|model_projection)", {}),
    "gemma4-experts": (LINEAR, {}),
}


def matrix_shapes(model):
    """By the names that transformers gives the modules."""
    shapes = {
        name.removesuffix(".weight").replace(
            "language_model.model.", "model.language_model."
        ): x.shape
        for path in sorted(model.glob("*.safetensors"))
        for name, x in load_file(path).items()
        if x.ndim == 2 and not name.startswith("mtp.")
    }
    return shapes | {
        "lm_head": next(x for name, x in shapes.items() if name.endswith("embed_tokens"))
    }


def random_adapter(shapes, modules=LINEAR, seed=0, size=0.1, **changes):
    """-> its config and its tensors."""
    config = {"peft_type": "LORA", "r": 5, "lora_alpha": 8, "target_modules": modules} | changes
    tensors = {}
    for name, (out, depth) in shapes.items():
        if re.fullmatch(modules, name):
            ranks = config.get("rank_pattern", {}).items()
            rank = next((r for end, r in ranks if re.search(rf"\.{end}$", name)), config["r"])
            rng, stem = (
                np.random.RandomState(zlib.crc32(name.encode()) ^ seed),
                f"base_model.model.{name}",
            )
            down, up = rng.randn(rank, depth) / depth**0.5, rng.randn(out, rank) * size
            if name.endswith("embed_tokens"):
                tensors |= {f"{stem}.lora_embedding_A": up.T, f"{stem}.lora_embedding_B": down.T}
            else:
                tensors |= {f"{stem}.lora_A.weight": down, f"{stem}.lora_B.weight": up}
    return config, {name: np.ascontiguousarray(x, np.float32) for name, x in tensors.items()}


def write_adapter(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    return folder


def write_case(name, model, folder):
    modules, changes = ADAPTED[name]
    return write_adapter(folder, *random_adapter(matrix_shapes(model), modules, **changes))
