"""A digest of all that decides a page's bits, apart from what its key already covers.

The key has the tokens, the images, the adapter, the salt and the API key.
"""

import dataclasses
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import jax
import jaxlib

import pallas_kernels
from jaxserve.checkpoint.fingerprint import fingerprint
from jaxserve.checkpoint.source import Source
from jaxserve.config import EngineConfig
from jaxserve.core.runtime.kv_copies import KvCopies
from jaxserve.core.runtime.model_runner import ModelRunner
from jaxserve.ops.cpu.library import cpu_features

# Any other field of the config is part of the digest, so that a new one cannot be forgotten. Those
# that name weights are here since the weights themselves are part of it.
_LEAVES_KV_ALONE = {
    *("model", "revision", "tokenizer", "served_model_name", "other_model_names", "devices"),
    *("chat_template", "default_chat_template_kwargs", "trust_special_tokens", "seed"),
    *("generation_config", "override_generation_config", "clamp_max_tokens", "auto_truncate"),
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "scheduling_policy"),
    *("kv_cache_tokens", "gpu_memory_utilization", "memory_bytes", "parallel_startup"),
    *("kv_offloading_size", "kv_cache_dir", "kv_cache_dir_size", "lora_modules", "max_loras"),
    *("draft", "num_speculative_tokens", "hedge", "adaptive_speculation", "chunked_top_k"),
    *("max_logprobs", "logprobs_mode", "enable_return_routed_experts", "compress_reasoning"),
    *("max_image_pixels", "max_images", "max_videos"),
    *("data_parallel_size", "data_parallel_rank", "node_rank", "master_addr", "master_port"),
}
# The code between a checkpoint's files and its KV.
_PACKAGE = Path(__file__).parents[2]
_COMPUTING = [_PACKAGE / name for name in ("checkpoint", "ops", "models", "core/loading")]
_COMPUTING += [_PACKAGE / "core/runtime", Path(pallas_kernels.__file__).parent]


def kv_identity(
    config: EngineConfig, sources: list[Source], runner: ModelRunner, copies: KvCopies
) -> bytes:
    """`sources` are the checkpoints of the model, and of a drafter whose KV lies beside its own."""
    device, ops = runner.ops.mesh.devices.flat[0], runner.ops
    flags = (field.name for field in dataclasses.fields(config))
    params = jax.tree.leaves_with_path(runner.params)
    facts: dict[str, Any] = {
        "weights": [*map(fingerprint, sources)],
        "layout": [(jax.tree_util.keystr(path), x.shape, x.dtype) for path, x in params],
        "records": [copies.rows, runner.limits.max_short_tokens],
        "flags": {name: getattr(config, name) for name in flags if name not in _LEAVES_KV_ALONE},
        "kernels": [ops.attention_name, ops.gpu_kernels, ops.dtype, _code_digest()],
        "compiler": [jax.__version__, jaxlib.__version__, os.environ.get("XLA_FLAGS")],
        "device": cpu_features() if device.platform == "cpu" else device.device_kind,
    }
    text = json.dumps(facts, sort_keys=True, default=str)
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def _code_digest() -> str:
    paths = (path for folder in _COMPUTING for path in sorted(folder.rglob("*")))
    sources = (path.read_bytes() for path in paths if path.suffix in (".py", ".cc", ".h"))
    return hashlib.blake2b(b"\0".join(sources)).hexdigest()
