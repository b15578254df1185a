"""The engine's settings, as the user gives them."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxserve.errors import StartError

VERSION = "0.1.0"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE_TOKENS = 16
MAX_LOGPROBS = 20
NO_STATE = 2**30  # an index past the end of any array of recurrent states
NO_ADAPTER = -1  # in place of a LoRA slot on the device
MAX_QUEUED_REQUESTS = 4096
SWAP_WAIT_SECONDS = 60
MAX_DRAFTS = 32
MAX_HEDGES = 16
MAX_NODES = 512  # with drafts; each node holds several arrays as long as the vocabulary

CHOICES = {
    "dtype": ("auto", "float32", "bfloat16"),
    "attention_backend": ("auto", "pallas", "xla"),
    "gpu_kernels": ("auto", "mosaic", "triton"),
    "load_format": ("auto", "dummy"),
    "quantization": ("int8", "int4", "fp8"),
    "kv_cache_dtype": ("auto", "fp8"),
    "task": ("auto", "generate", "embed", "score"),
    "logprobs_mode": (
        "raw_logprobs",
        "processed_logprobs",
        "raw_logits",
        "processed_logits",
        "uncut_logprobs",
    ),
    "scheduling_policy": ("fcfs", "priority"),
}
# A request gives a chat template these through its own fields, and never as its variables.
NOT_TEMPLATE_VARIABLES = ("messages", "tools", "chat_template", "continue_final_message")


@dataclass(frozen=True)
class EngineConfig:
    """The engine's flags. `None` and "auto" leave the choice to the model and the device."""

    model: str = DEFAULT_MODEL
    revision: str | None = None
    tokenizer: str | None = None
    language_model_only: bool = False
    served_model_name: str | None = None
    other_model_names: tuple[str, ...] = ()  # the further values of --served-model-name
    dtype: str = "auto"
    load_format: str = "auto"
    chat_template: str | None = None
    default_chat_template_kwargs: Mapping[str, Any] | None = None
    generation_config: str = "auto"
    override_generation_config: Mapping[str, Any] | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    kv_cache_tokens: int | None = None
    gpu_memory_utilization: float = 0.9
    enable_prefix_caching: bool = True
    kv_offloading_size: float | None = None  # GiB, as is the next but one
    kv_cache_dir: str | None = None
    kv_cache_dir_size: float = 16
    scheduling_policy: str = "fcfs"
    tensor_parallel_size: int = 1
    data_parallel_size: int = 1
    nnodes: int = 1
    node_rank: int = 0
    master_addr: str = "127.0.0.1"
    master_port: int = 29501
    attention_backend: str = "auto"
    gpu_kernels: str = "auto"
    native_kernels: bool = True
    batch_invariant: bool = field(default_factory=lambda: os.getenv("VLLM_BATCH_INVARIANT") == "1")
    seed: int | None = None
    draft: str | None = None
    num_speculative_tokens: int | None = None
    hedge: int | str = "auto"
    adaptive_speculation: bool = True
    permutation_average: bool = False
    compress_reasoning: bool = False
    fused_kernels: bool = True
    cublas_matmuls: bool = True
    large_prefill_tiles: bool = True
    chunked_top_k: bool = True
    graph_reuse: bool = True
    parallel_startup: bool = True
    max_image_pixels: int | None = None
    max_images: int | None = None  # in a prompt; this and the next are --limit-mm-per-prompt
    max_videos: int | None = None
    max_logprobs: int = MAX_LOGPROBS
    logprobs_mode: str = "raw_logprobs"
    enable_return_routed_experts: bool = False
    trust_special_tokens: bool = False
    clamp_max_tokens: bool = False
    auto_truncate: bool = False
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    task: str = "auto"
    enable_lora: bool = False
    lora_modules: tuple[tuple[str, str], ...] = ()  # each adapter's name and path
    max_loras: int = 1
    max_lora_rank: int = 16
    devices: tuple[Any, ...] = ()  # only `LLM` can set this
    memory_bytes: int | None = None  # its part of a device that a server divides among its models
    data_parallel_rank: int | None = None  # which replica a server's core is

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in (*choices, getattr(EngineConfig, name)):
                self._refuse(name, f"one of {', '.join(choices)}")
        minimums = {
            "max_model_len": 2,
            "max_num_seqs": 1,
            "tensor_parallel_size": 1,
            "data_parallel_size": 1,
            "nnodes": 1,
            "max_num_batched_tokens": 1,
            "kv_cache_tokens": PAGE_TOKENS,
            "max_image_pixels": 1024,
            "max_images": 0,
            "max_videos": 0,
            "max_loras": 1,
            "max_lora_rank": 1,
        }
        for name, minimum in minimums.items():
            if getattr(self, name) is not None and getattr(self, name) < minimum:
                self._refuse(name, f"at least {minimum}")
        if not 0 < self.gpu_memory_utilization <= 1:
            self._refuse("gpu_memory_utilization", "above 0 and at most 1")
        if self.max_logprobs not in range(MAX_LOGPROBS + 1):
            self._refuse("max_logprobs", f"from 0 to {MAX_LOGPROBS}")
        if self.num_speculative_tokens not in (None, *range(1, MAX_DRAFTS + 1)):
            self._refuse("num_speculative_tokens", f"from 1 to {MAX_DRAFTS}")
        if str(self.hedge) not in ("auto", *map(str, range(MAX_HEDGES + 1))):
            self._refuse("hedge", f"auto or from 0 to {MAX_HEDGES}")
        needs_draft = {
            "--num-speculative-tokens": self.num_speculative_tokens,
            "--hedge": self.hedge != "auto",
            "--no-adaptive-speculation": not self.adaptive_speculation,
        }
        for flag, is_given in needs_draft.items():
            if is_given and self.draft is None:
                raise StartError(f"{flag} needs --draft")
        if self.lora_modules and not self.enable_lora:
            raise StartError("--lora-modules needs --enable-lora")
        names = [*{*self.model_names}, *(name for name, _ in self.lora_modules)]
        for name in (name for name in names if names.count(name) > 1):
            raise StartError(f"--lora-modules: the name {name} is taken")
        if self.devices and len(self.devices) != self.tensor_parallel_size:
            self._refuse("tensor_parallel_size", f"the number of devices, {len(self.devices)}")
        self._check_hosts()
        self._check_offloading()
        self._check_defaults()

    @property
    def offloads_kv(self) -> bool:
        return bool(self.kv_offloading_size or self.kv_cache_dir)

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.served_model_name or self.model, *self.other_model_names

    def _check_hosts(self) -> None:
        if self.node_rank not in range(self.nnodes):
            self._refuse("node_rank", f"from 0 to {self.nnodes - 1}, below --nnodes")
        if self.master_port not in range(1, 2**16):
            self._refuse("master_port", "from 1 to 65535")
        if self.tensor_parallel_size % self.nnodes:
            self._refuse("tensor_parallel_size", f"a multiple of --nnodes {self.nnodes}")
        if self.nnodes > 1 and self.data_parallel_size > 1:
            raise StartError(
                "replicas lie on one machine, so --data-parallel-size excludes --nnodes"
            )

    def _check_offloading(self) -> None:
        if not 0 <= (self.kv_offloading_size or 0) < math.inf:
            self._refuse("kv_offloading_size", "a number of GiB")
        if not 0 < self.kv_cache_dir_size < math.inf:
            self._refuse("kv_cache_dir_size", "a number of GiB above 0")
        if self.kv_cache_dir == "":
            raise StartError("--kv-cache-dir is empty; give a folder")
        if self.kv_cache_dir_size != EngineConfig.kv_cache_dir_size and not self.kv_cache_dir:
            raise StartError("--kv-cache-dir-size needs --kv-cache-dir")
        if self.offloads_kv and not self.enable_prefix_caching:
            raise StartError("--kv-offloading-size and --kv-cache-dir need the prefix cache")

    def _check_defaults(self) -> None:
        for name in ("default_chat_template_kwargs", "override_generation_config"):
            if not isinstance(getattr(self, name), Mapping | None):
                self._refuse(name, "a JSON object")
        variables = self.default_chat_template_kwargs or {}
        for name in filter(variables.__contains__, NOT_TEMPLATE_VARIABLES):
            raise StartError(f"--default-chat-template-kwargs cannot set {name}")
        if not isinstance(variables.get("enable_thinking", True), bool):
            raise StartError("--default-chat-template-kwargs: enable_thinking is true or false")

    def _refuse(self, name: str, wanted: str) -> None:
        raise StartError(f"--{name.replace('_', '-')} must be {wanted}, not {getattr(self, name)}")


@dataclass(frozen=True)
class Limits:
    """What the engine holds at once, with every automatic choice made."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    num_pages: int
    max_drafts: int = 0  # in a chain
    num_chains: int = 1
    num_states: int = 0  # of a hybrid model: one for each slot, and then the snapshots
    sliding_window: int = 0  # the widest, if sliding-window layers have a separate page pool
    num_window_pages: int = 0
    max_short_tokens: int = 0  # LongRoPE's threshold. Past it, all of a sequence's KV differs.
    has_adapters: bool = False
    # Where an image's tokens see one another, a chunk of a prompt runs on to its image's end.
    # `max_num_batched_tokens` includes so many tokens for that.
    image_overshoot: int = 0

    @property
    def max_nodes(self) -> int:
        """The most positions in a step whose logits are computed."""
        wanted = self.max_num_seqs * (1 + self.num_chains * self.max_drafts)
        return max(min(wanted, self.max_num_batched_tokens, MAX_NODES), self.max_num_seqs)

    @property
    def window_span(self) -> int:
        """The most sliding-window pages that one row needs."""
        span = pages_for(self.sliding_window + self.max_num_batched_tokens) + 2
        return min(span, pages_for(self.max_model_len))

    @property
    def kv_cache_tokens(self) -> int:
        return self.num_pages * PAGE_TOKENS


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxserve"


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_TOKENS)
