"""How much the engine holds at once: the flags, or else what the device has room for."""

import contextlib
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxserve.architecture import Architecture
from jaxserve.config import PAGE_TOKENS, EngineConfig, Limits, pages_for
from jaxserve.errors import StartError
from jaxserve.runtime.drafters.source import DraftSource

logger = logging.getLogger(__name__)

GIB = 2**30
MAX_CPU_POOL_BYTES = 2 * GIB  # on a CPU, the engine is one program among others
# (requests, tokens) in a step. A CPU is as efficient at 256 tokens as at more, and a longer step
# would only stall the streams that share it.
CPU_STEP, GPU_STEP = (32, 256), (256, 2048)


def choose_limits(
    config: EngineConfig, arch: Architecture, draft: DraftSource | None, itemsize: int, device: Any
) -> Limits:
    """Call this once the weights are on the device."""
    on_cpu = device.platform == "cpu"
    default_seqs, default_tokens = CPU_STEP if on_cpu else GPU_STEP
    step_tokens = config.max_num_batched_tokens or max(default_tokens, config.max_num_seqs or 0)
    num_seqs = min(config.max_num_seqs or default_seqs, step_tokens)
    if num_seqs < (config.max_num_seqs or 0):
        logger.warning("--max-num-seqs is lowered to --max-num-batched-tokens, %d", num_seqs)
    window = config.max_model_len or arch.max_positions
    limits, stacks = Limits(window, num_seqs, step_tokens, num_pages=0), [arch]
    if draft:
        limits = replace(limits, max_drafts=draft.max_drafts, num_chains=draft.num_chains)
        stacks += draft.layers

    token_values = sum(2 * heads * width for stack in stacks for heads, width in stack.pool_heads)
    page_bytes = token_values * itemsize * PAGE_TOKENS
    room = _free_bytes(device) - working_bytes(arch, limits)
    if config.kv_cache_tokens:
        num_pages = pages_for(config.kv_cache_tokens)
    else:
        budget = min(room // 2, MAX_CPU_POOL_BYTES) if on_cpu else room
        num_pages = min(budget // page_bytes, num_seqs * pages_for(window))
        num_pages = max(num_pages, pages_for(config.max_model_len or 1))
    if num_pages * page_bytes > room:
        raise StartError(
            f"a KV cache of {num_pages * PAGE_TOKENS} tokens needs "
            f"{num_pages * page_bytes / GIB:.2f} GiB, but {max(room, 0) / GIB:.2f} GiB is left; "
            "lower --kv-cache-tokens, --max-model-len or --max-num-seqs"
        )

    capacity = num_pages * PAGE_TOKENS
    if capacity < window:
        if config.max_model_len:
            raise StartError(
                f"--max-model-len {window} is over --kv-cache-tokens {config.kv_cache_tokens}"
            )
        logger.warning(
            "The context window shrinks from %d to %d tokens, which is what the KV cache holds; "
            "raise --kv-cache-tokens for more",
            window,
            capacity,
        )
    return replace(limits, max_model_len=min(window, capacity), num_pages=num_pages)


def working_bytes(arch: Architecture, limits: Limits) -> int:
    """A generous bound on all but weights and KV: slots, logits, one layer's activations."""
    vocabulary_arrays = 12 * max(limits.max_nodes, 64) * arch.vocab_size
    layer_width = 4 * arch.intermediate_size + 8 * arch.num_heads * arch.head_dim
    return 4 * (vocabulary_arrays + limits.max_num_batched_tokens * layer_width) + GIB // 4


def _free_bytes(device: Any) -> int:
    if stats := device.memory_stats():
        return stats["bytes_limit"] - stats["bytes_in_use"]
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):  # a container's limit, if there is one
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total - sum(array.nbytes for array in device.client.live_arrays())
