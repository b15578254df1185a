"""The mark in each row's id: a hash of all that decides a batch's answers.

It has had three forms. The first rows have none, and the name in a reply stands in for it. The
second is 8 hex digits, of `--model` and `--revision`. The present one is 16, of the model's files,
its adapters and the flags.
"""

import dataclasses
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxserve.checkpoint.fingerprint import file_digest, fingerprint
from jaxserve.checkpoint.source import Source
from jaxserve.config import EngineConfig

# Any other field of the config is part of the mark, so that a new one cannot be forgotten.
_LEAVES_REPLIES_ALONE = {
    *("model", "revision", "served_model_name", "other_model_names", "devices"),
    *("max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens", "gpu_memory_utilization"),
    *("enable_prefix_caching", "tensor_parallel_size", "attention_backend", "gpu_kernels"),
    *("draft", "num_speculative_tokens", "hedge", "adaptive_speculation", "native_kernels"),
    *("fused_kernels", "cublas_matmuls", "large_prefill_tiles", "chunked_top_k", "graph_reuse"),
    *("parallel_startup", "enable_lora", "max_loras", "max_lora_rank", "batch_invariant"),
    *("kv_offloading_size", "kv_cache_dir", "kv_cache_dir_size", "scheduling_policy"),
    *("nnodes", "master_addr", "master_port"),
}


class Mark(NamedTuple):
    """A job's mark in its present form, `text`, and what matches the two earlier forms."""

    text: str
    second_form: str
    model_name: str

    @classmethod
    def of(cls, config: EngineConfig, job_facts: Mapping[str, Any] | None = None) -> "Mark":
        """Compute the mark of a config, and of any settings of the job's own.

        This reads every file of a model that is in a folder.
        """
        facts = {
            field.name: value
            for field in dataclasses.fields(config)
            if field.name not in _LEAVES_REPLIES_ALONE
            and (value := getattr(config, field.name)) != field.default
        }
        if job_facts:
            facts["job"] = job_facts
        facts["model"] = fingerprint(Source(config.model, config.revision))
        if config.tokenizer:
            facts["tokenizer"] = fingerprint(
                Source(config.tokenizer, flag="--tokenizer", finds_gguf=False)
            )
        if config.lora_modules:
            facts["lora_modules"] = {
                name: fingerprint(Source(path, flag="--lora-modules", finds_gguf=False))
                for name, path in config.lora_modules
            }
        if config.chat_template and os.path.isfile(
            path := os.path.expanduser(config.chat_template)
        ):
            facts["chat_template"] = file_digest(Path(path))
        if config.generation_config not in ("auto", "vllm"):
            defaults = Path(config.generation_config).expanduser() / "generation_config.json"
            facts["generation_config"] = file_digest(defaults)
        text = hashlib.blake2b(json.dumps(facts, sort_keys=True).encode(), digest_size=8)
        source = f"{_full_name(config.model)}@{config.revision or 'main'}"
        second = hashlib.blake2b(os.fsencode(source), digest_size=4)
        return cls(text.hexdigest(), second.hexdigest(), config.served_model_name or config.model)

    def is_on(self, row: Mapping[str, Any]) -> bool:
        """Whether an output row has this mark, in any of its forms."""
        if mark := row["id"].partition("-")[2]:
            return mark in (self.text, self.second_form)
        body = row["response"]["body"]  # a decision model's name is not its --model
        return "choices" not in body or _full_name(body["model"]) == _full_name(self.model_name)


def _full_name(model: str) -> str:
    """A model's name, which for a folder is its real path, so that all spellings of it agree."""
    folder = os.path.expanduser(model)
    return os.path.realpath(folder) if os.path.isdir(folder) else model
