"""Seeded Qwen3.5 checkpoints. `python -m tests.helpers.random_qwen3_5` rewrites tiny-d3."""

import itertools
import json
import string
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from jaxserve.checkpoint.manifest import MANIFEST_FILE, SCHEMA, identity, sha256_of
from jaxserve.text.decision_prompt import QWEN2_SPLIT

CHECKPOINTS = Path(__file__).parents[2] / "checkpoints"
TINY_D3 = CHECKPOINTS / "tiny-d3"
FULL, LINEAR = "full_attention", "linear_attention"
TEXT = {
    "model_type": "qwen3_5_text",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "linear_conv_kernel_dim": 4,
    "full_attention_interval": 4,  # which layer_types overrules
    "max_position_embeddings": 32_768,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [4, 3, 1],
        "mrope_interleaved": True,
    },
}
TOWER = {
    "model_type": "qwen3_5_vision",
    "depth": 2,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_heads": 4,
    "out_hidden_size": 64,
    "num_position_embeddings": 36,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
PROCESSOR = {
    "patch_size": 16,
    "merge_size": 2,
    "temporal_patch_size": 2,
    "image_mean": [0.5, 0.45, 0.4],
    "image_std": [0.5, 0.4, 0.6],
    "size": {"shortest_edge": 4096, "longest_edge": 32_768},
}
VISION_TOKENS = ["vision_start", "vision_end", "image_pad", "video_pad"]
SKIPPED_CODES = "BQ BZ CJ CQ CZ DQ DZ EJ EY FJ FQ FV FZ GJ GK GQ GZ HJ IY JF JG JH JL JN JQ"
TEMPLATE = """\
{%- for m in messages %}{{- '<|im_start|>' + m.role + '\\n' }}
{%- if m.content is string %}{{- m.content }}{%- else %}{%- for part in m.content %}
{%- if part.type == 'text' %}{{- part.text }}
{%- else %}{{- '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}{%- endif %}
{%- endfor %}{%- endif %}{{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{- '<|im_start|>assistant\\n<think>\\n' }}
{%- if enable_thinking is false %}{{- '\\n</think>\\n\\n' }}{%- endif %}
{%- endif %}"""


def random_tensors(text, prefix, seed):
    """Norm weights are random too, since their defaults would hide a wrong formula."""
    rng, tensors = np.random.RandomState(seed), {}

    def add(name, *shape, scale=None, mean=0.0):
        scale = scale or 1.2 / np.prod(shape[1:]) ** 0.5
        tensors[prefix + name] = (mean + scale * rng.randn(*shape)).astype(ml_dtypes.bfloat16)

    add("language_model.embed_tokens.weight", text["vocab_size"], 64, scale=0.5)
    add("language_model.norm.weight", 64, scale=0.2)
    mlp = {"gate_proj": (96, 64), "up_proj": (96, 64), "down_proj": (64, 96)}
    full = {"q_proj": (256, 64), "k_proj": (64, 64), "v_proj": (64, 64), "o_proj": (64, 128)}
    linear = {"in_proj_qkv": (160, 64), "in_proj_z": (96, 64), "in_proj_b": (4, 64)}
    linear |= {"in_proj_a": (4, 64), "out_proj": (64, 96), "conv1d": (160, 1, 4)}
    for index, kind in enumerate(text["layer_types"]):
        layer = f"language_model.layers.{index}"
        mixer = "self_attn" if kind == FULL else "linear_attn"
        for part, shapes in {"mlp": mlp, mixer: full if kind == FULL else linear}.items():
            for name, shape in shapes.items():
                add(f"{layer}.{part}.{name}.weight", *shape)
        for name in ("input_layernorm", "post_attention_layernorm"):
            add(f"{layer}.{name}.weight", 64, scale=0.2)
        if kind == FULL:
            for name in ("q_norm", "k_norm"):
                add(f"{layer}.self_attn.{name}.weight", 32, scale=0.2, mean=0.3)
        else:
            add(f"{layer}.linear_attn.norm.weight", 24, scale=0.2, mean=1)
            add(f"{layer}.linear_attn.A_log", 4, scale=1.5, mean=-3)  # some heads remember long
            add(f"{layer}.linear_attn.dt_bias", 4, scale=0.5)

    block = {"norm1": (48,), "norm2": (48,), "attn.qkv": (144, 48), "attn.proj": (48, 48)}
    block |= {"mlp.linear_fc1": (64, 48), "mlp.linear_fc2": (48, 64)}
    tower = {f"blocks.{i}.{name}": shape for i in range(2) for name, shape in block.items()}
    tower |= {"patch_embed.proj": (48, 3, 2, 16, 16), "merger.norm": (48,)}
    tower |= {"merger.linear_fc1": (192, 192), "merger.linear_fc2": (64, 192)}
    for name, shape in tower.items():
        add(f"visual.{name}.weight", *shape, **{"scale": 0.2, "mean": 1} if "norm" in name else {})
        add(f"visual.{name}.bias", shape[0], scale=0.2)
    add("visual.pos_embed.weight", 36, 48, scale=0.5)
    return tensors


def write_tokenizer(folder, merges=()):
    """tiny-qwen3's with more merges and tokens, and the traps of the real file -> ids by token."""
    source = json.loads((CHECKPOINTS / "tiny-qwen3" / "tokenizer.json").read_bytes())
    vocabulary = source["model"]["vocab"]
    for pair in merges:
        vocabulary["".join(pair)] = len(vocabulary)
        source["model"]["merges"].append(list(pair))
    added = source["added_tokens"]
    added += [added[0] | {"content": f"<|{name}|>"} for name in [*VISION_TOKENS, "audio_pad"]]
    for index, token in enumerate(added):
        token["id"] = len(vocabulary) + index
    by_id = {token["id"]: {k: v for k, v in token.items() if k != "id"} for token in added}
    ids = vocabulary | {token["content"]: token["id"] for token in added}
    added.pop()  # only tokenizer_config.json lists it
    if merges:
        pattern = QWEN2_SPLIT.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+")
        split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
        steps = [split | {"invert": False}, source["pre_tokenizer"] | {"use_regex": False}]
        source["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
        source["normalizer"] = {"type": "NFC"}
    (folder / "tokenizer.json").write_text(json.dumps(source, separators=(",", ":")))
    settings = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    settings |= {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": by_id}
    write_json(folder / "tokenizer_config.json", settings)
    return ids


def write_json(path, content):
    path.write_text(json.dumps(content) + "\n")


def write_backbone(folder, architecture, ids, prefix, seed=0, **text):
    text = TEXT | text | {"num_hidden_layers": len(text["layer_types"])}
    config = {
        "architectures": [architecture],
        "model_type": "qwen3_5",
        "tie_word_embeddings": False,
    }
    for name in VISION_TOKENS:
        config[f"{name.removesuffix('_pad')}_token_id"] = ids[f"<|{name}|>"]
    write_json(folder / "config.json", config | {"text_config": text, "vision_config": TOWER})
    kinds = {"image_processor_type": "Qwen2VLImageProcessor"}
    write_json(folder / "preprocessor_config.json", PROCESSOR | kinds)
    kinds = {"video_processor_type": "Qwen3VLVideoProcessor"}
    write_json(folder / "video_preprocessor_config.json", PROCESSOR | kinds)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return random_tensors(text, prefix, seed)


def write_qwen3_5(folder, blur=0.0):
    """It has the width, depth and vocabulary of tiny-qwen3, so that one's drafters load."""
    folder.mkdir(parents=True, exist_ok=True)
    ids, name = write_tokenizer(folder), "Qwen3_5ForConditionalGeneration"
    text = {"vocab_size": 576, "layer_types": [LINEAR, FULL, FULL, LINEAR]}
    tensors = write_backbone(folder, name, ids, "model.", **text)
    rng = np.random.RandomState(1)
    tensors["lm_head.weight"] = (0.4 * rng.randn(576, 64)).astype(np.float32)
    tensors["lm_head.weight"] += (blur * rng.randn(576, 64)).astype(np.float32)
    tensors["mtp.fc.weight"] = np.zeros((2, 2), np.float32)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_d3(folder):
    folder.mkdir(parents=True, exist_ok=True)
    letters = string.ascii_uppercase
    pairs = ["".join(pair) for pair in itertools.product(letters, repeat=2)]
    codes = [*letters, *(pair for pair in pairs if pair not in SKIPPED_CODES.split())][:255]
    across_a_mark = ("q", "\N{LATIN CAPITAL LETTER I WITH GRAVE}")  # the first byte of U+0301
    ids = write_tokenizer(folder, [*codes[26:], across_a_mark])
    text = {"vocab_size": 800, "layer_types": [FULL, LINEAR, FULL]}
    tensors = write_backbone(folder, "Qwen3_5Model", ids, "", seed=2, **text)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    readout = 0.2 * np.random.RandomState(3).randn(255, 64)
    save_file({"weight": readout.astype(np.float32)}, folder / "readout.safetensors")
    decision = {"format_version": 1, "format_id": "d3-code-readout-v1", "prompt": "d3"}
    decision |= {"attention_mode": "noncausal_full_attention", "pooling": "last"}
    decision |= {"temperature": 1.25, "max_length": None, "readout_dtype": "float32"}
    decision |= {"codes": codes, "token_ids": [ids[code] for code in codes]}
    write_json(folder / "decision_config.json", decision)
    return write_manifest(folder)


def write_manifest(folder):
    files = sorted(path for path in folder.iterdir() if path.name != MANIFEST_FILE)
    hashes = {path.name: sha256_of(path) for path in files}
    manifest = {"schema": SCHEMA, "model_name": "tiny-d3", "files_sha256": hashes}
    manifest["files_bytes"] = {path.name: path.stat().st_size for path in files}
    manifest["identity"] = {"model_sha256": identity(folder, hashes)}
    (folder / MANIFEST_FILE).write_text(json.dumps(manifest, indent=1) + "\n")
    return folder


if __name__ == "__main__":
    write_d3(TINY_D3)
