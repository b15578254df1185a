"""Seeded quantised matrices in every form, GGUF files, and float copies of checkpoints."""

import json
import shutil

import gguf
import jax
import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from jaxserve.checkpoint.gguf.blocks import UNPACKERS
from jaxserve.checkpoint.opening import open_tensors
from jaxserve.checkpoint.quantisation.fp4 import nvfp4_rows
from jaxserve.checkpoint.quantisation.repacking import Reordered, in_rows, pack_groups
from jaxserve.checkpoint.quantisation.rounding import quantise
from jaxserve.checkpoint.source import Source
from pallas_kernels.matmul.quantised import dequantise

# name -> the kind, the group, the dtype of the scales, and whether it has zeros
GROUPED = {
    "int4 by 128": ("int4", 128, np.float16, True),
    "int4 by 16": ("int4", 16, ml_dtypes.bfloat16, False),
    "int8 by row": ("int8", None, np.float32, True),
    "int8 by 16": ("int8", 16, np.float32, False),
    "fp8 by 128": ("fp8", 128, np.float32, False),
}
FORMS = [*UNPACKERS, *GROUPED, "nvfp4", "nvfp4_divided"]


def random_blocks(name, rows, depth, seed=0):
    """Any bytes at all, but for scales of a modest size -> u8[rows, blocks, bytes]."""
    rng = np.random.default_rng(seed)
    num_values, num_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    blocks = rng.integers(0, 256, (rows, depth // num_values, num_bytes), np.uint8)
    if name == "MXFP4":
        blocks[:, :, 0] = blocks[:, :, 0] % 8 + 120
        return blocks
    size = 2.0 ** -(int(name.lstrip("ITQ")[0]) + (7 if name.endswith("K") else 2))
    size /= {"IQ4_NL": 16, "IQ4_XS": 256}.get(name, 1)
    if name == "IQ1_M":  # its scale is spread over the top bits of its last four shorts
        blocks[:, :, -1] &= 0x1F
        return blocks
    last = {"Q2_K": [-4, -2], **{key: [-2] for key in ("Q3_K", "Q6_K", "TQ1_0", "TQ2_0")}}
    for place in last.get(name, [0] if name.endswith("0") or name[0] == "I" else [0, 2]):
        at = place % num_bytes
        halves = rng.normal(0, size, (*blocks.shape[:2], 1)).astype(np.float16)
        blocks[:, :, at : at + 2] = halves.view(np.uint8)
    return blocks


def random_matrix(form, rows, depth):
    if form in UNPACKERS:
        return UNPACKERS[form](random_blocks(form, rows, depth))
    rng = np.random.default_rng(0)
    if form.startswith("nvfp4"):
        pairs = rng.integers(0, 256, (rows, depth // 2), np.uint8)
        steps = rng.integers(0, 127, (rows, depth // 16), np.uint8)
        divides = form == "nvfp4_divided"
        return nvfp4_rows(pairs, steps, np.float32(2345 if divides else 3e-4), divides=divides)
    kind, group, dtype, has_zero = GROUPED[form]
    group, top = group or depth, 16 if kind == "int4" else 256
    codes = rng.integers(0, top, (rows, depth), np.uint8)
    if kind == "fp8":
        codes = quantise(kind, rng.normal(size=(rows, depth)) ** 5).codes
    scale = (rng.normal(size=(rows, depth // group)) / top).astype(dtype)
    zero = rng.integers(0, top, scale.shape, np.uint8) if has_zero else None
    return pack_groups(kind, codes, group, scale, zero)


def values_of(tensor):
    if isinstance(tensor, Reordered):
        return values_of(tensor.matrix).take(np.argsort(tensor.order), axis=1)
    if len(shape := tensor.shape) > 2 and not isinstance(tensor, np.ndarray):
        return values_of(in_rows(tensor, shape)).reshape(shape)
    wide = tensor if isinstance(tensor, np.ndarray) else jax.jit(dequantise)(tensor)
    return np.ascontiguousarray(wide, np.float32)


def read_values(model):
    tensors = open_tensors(Source(str(model)).weights_folder())
    return {name: values_of(tensors.read(name, tensors.shape(name))) for name in tensors.names()}


def float_copy(model, folder):
    """The same values as float32, which the engine serves without any quantised kernel."""
    settings = Source(str(model)).settings_folder()
    skipped = shutil.ignore_patterns("*.safetensors*", "gguf.json", "jaxserve.json", "weights")
    shutil.copytree(settings, folder, ignore=skipped)
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": None}))
    save_file(read_values(model), folder / "model.safetensors")
    return folder


def write_gguf(model, path, type_of=lambda name: "Q8_0", keys=(), extra=(), **options):
    """A Qwen3 folder as a file. Types that `gguf` cannot quantise to get random blocks."""
    config = json.loads((model / "config.json").read_bytes())
    tokenizer = json.loads((model / "tokenizer.json").read_bytes())
    added = {token["content"]: token for token in tokenizer["added_tokens"]}
    tokens = [*tokenizer["model"]["vocab"], *added]
    kinds = [1 if token not in added else 3 if added[token]["special"] else 4 for token in tokens]
    unused = range(len(tokens), config["vocab_size"])
    template = model / "chat_template.jinja"
    fields = {
        "qwen3.block_count": config["num_hidden_layers"],
        "qwen3.context_length": config["max_position_embeddings"],
        "qwen3.embedding_length": config["hidden_size"],
        "qwen3.feed_forward_length": config["intermediate_size"],
        "qwen3.attention.head_count": config["num_attention_heads"],
        "qwen3.attention.head_count_kv": config["num_key_value_heads"],
        "qwen3.attention.key_length": config["head_dim"],
        "qwen3.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "qwen3.rope.freq_base": float(config.get("rope_parameters", config)["rope_theta"]),
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + [f"[PAD{index}]" for index in unused],
        "tokenizer.ggml.token_type": kinds + [5] * len(unused),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in tokenizer["model"]["merges"]],
        "tokenizer.ggml.eos_token_id": tokens.index("<|im_end|>"),
        "tokenizer.chat_template": template.read_text() if template.exists() else None,
    } | dict(keys)
    writer = gguf.GGUFWriter(path, fields.pop("general.architecture", "qwen3"), **options)
    for key, value in fields.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config["num_hidden_layers"])
    for name, values in load_file(model / "model.safetensors").items():
        name, values = names.get_name(name, try_suffixes=[".weight"]), values.astype(np.float32)
        kind = gguf.GGMLQuantizationType[type_of(name) if values.ndim == 2 else "F32"]
        if kind.name.endswith(("K", "8_1")) or kind.name.startswith(("IQ", "TQ")):
            data = random_blocks(kind.name, *values.shape).reshape(len(values), -1)
        else:
            data = gguf.quants.quantize(values, kind)
        writer.add_tensor(name, data, raw_dtype=kind)
    for name in extra:
        writer.add_tensor(name, np.ones(1, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
