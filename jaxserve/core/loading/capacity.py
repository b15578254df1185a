"""Choose how much the engine holds at once, from the flags or else from the device's memory."""

import contextlib
import logging
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxserve.checkpoint.configs.records import Architecture, Attention, DeltaNet, LayerSpec
from jaxserve.checkpoint.configs.vision import Vision
from jaxserve.config import PAGE_TOKENS, EngineConfig, Limits, pages_for
from jaxserve.core.loading.devices import free_and_total_bytes, jax_fraction
from jaxserve.core.loading.draft_source import DraftSource
from jaxserve.core.loading.kv_replication import replicate_kv_heads
from jaxserve.core.runtime.kv_copies import MAX_COPIED_BYTES
from jaxserve.core.runtime.model_state import drafting_limits, pool_shapes
from jaxserve.errors import StartError
from jaxserve.ops.invariant import split_keys_for
from jaxserve.ops.operations import choose_gpu_kernels
from jaxserve.ops.sharding import bytes_on_a_device
from pallas_kernels.limits import TRITON_SAFE_ELEMENTS, triton_can_address

logger = logging.getLogger(__name__)

GIB = 2**30
MAX_CPU_POOL_BYTES = 2 * GIB  # on a CPU, the engine is one program among others
# (requests, tokens) in a step. A CPU is as efficient at 256 tokens as at more, and a longer step
# would only stall the streams that share it.
CPU_STEP, GPU_STEP = (32, 256), (256, 2048)
CPU_PASS, GPU_PASS = (64, 2048), (256, 16_384)  # likewise, in a pooling model's pass
DECISION_WINDOW = 32_768  # holds the most video that a request may bring, and as much text
# Sliding windows that the pool holds if there is room, even beyond a CPU's usual share.
FEWEST_WINDOWS = 4
MAX_TILE_LINES = 64  # of paged attention. Each row's last tile may be nearly empty.
SNAPSHOTS_FOR_A_SLOT = WINDOWS_FOR_A_SLOT = 4  # those that no slot holds are the prefix cache


def choose_limits(
    config: EngineConfig,
    arch: Architecture,
    vision: Vision | None,
    draft: DraftSource | None,
    dtype: np.dtype,
    mesh: Mesh,
    room: int,
) -> Limits:
    """Choose a generating model's step size, context window and pool sizes.

    `room` is the bytes of a device's memory that the weights leave.
    """
    device = mesh.devices.flat[0]
    on_cpu, is_fp8 = device.platform == "cpu", config.kv_cache_dtype == "fp8"
    window = config.max_model_len or arch.max_positions
    limits = _step_limits(config, window, CPU_STEP if on_cpu else GPU_STEP)
    limits = replace(limits, has_adapters=config.enable_lora)
    if vision and any(attention.sees_whole_images for attention in arch.attentions):
        overshoot = min(vision.max_tokens, window) - 1
        step_tokens = limits.max_num_batched_tokens + overshoot
        limits = replace(limits, max_num_batched_tokens=step_tokens, image_overshoot=overshoot)
    if draft:
        limits = replace(limits, max_drafts=draft.max_drafts, num_chains=draft.num_chains)
    if (widest := max([0, *(each.window or 0 for each in arch.attentions)])) < window:
        limits = replace(limits, sliding_window=widest)

    def pools_with(**changes: Any) -> list[Any]:
        changed = replace(limits, **changes)
        pools = pool_shapes(replicate_kv_heads(arch, mesh.size), changed, dtype, is_fp8)
        for layers in draft.layers if draft else []:
            pools += pool_shapes(
                replicate_kv_heads(layers, mesh.size),
                drafting_limits(changed, layers),
                dtype,
                is_fp8,
            )
        return jax.tree.leaves(pools)

    def pool_bytes(**changes: Any) -> int:
        """The bytes of every pool on one device. Virtual CPU devices share their memory."""
        total = sum(math.prod(x.shape) * x.dtype.itemsize for x in pools_with(**changes))
        state_bytes = changes.get("num_pages", 0) * 4 * (draft.state_width if draft else 0)
        return total + mesh.size * state_bytes if on_cpu else total // mesh.size + state_bytes

    def budget(room: int) -> int:
        return min(room // 2, MAX_CPU_POOL_BYTES) if on_cpu else room

    room -= working_bytes(arch, limits) + _vision_bytes(vision, window)
    room -= MAX_COPIED_BYTES * (config.offloads_kv and not on_cpu)
    if config.batch_invariant and choose_gpu_kernels(config, mesh):
        room -= _fixed_splits_bytes(arch, limits, dtype) // mesh.size
    if arch.is_recurrent:
        state_bytes = pool_bytes(num_states=1) - pool_bytes()
        num_seqs = limits.max_num_seqs
        if not config.max_num_seqs:
            num_seqs = min(num_seqs, max(room // 3 // state_bytes, 1))
        num_snapshots = min(
            max(budget(room) // 4 // state_bytes, 1), SNAPSHOTS_FOR_A_SLOT * num_seqs
        )
        num_states = num_seqs + num_snapshots * config.enable_prefix_caching
        limits = replace(limits, max_num_seqs=num_seqs, num_states=num_states)
    room -= pool_bytes()
    sizes = (
        max(pool_bytes(**{kind: 1}) - pool_bytes(), 1) for kind in ("num_pages", "num_window_pages")
    )
    num_pages, num_window_pages = count_pages(config, limits, budget(room), room, *sizes)
    if choose_gpu_kernels(config, mesh) == "triton":
        num_pages, num_window_pages = (
            _addressable_pages(config, count, pools_with(**{kind: count}), mesh.size)
            for kind, count in [("num_pages", num_pages), ("num_window_pages", num_window_pages)]
        )
    needed = pool_bytes(num_pages=num_pages, num_window_pages=num_window_pages) - pool_bytes()
    if needed > room:
        raise StartError(
            f"a KV cache of {num_pages * PAGE_TOKENS} tokens needs "
            f"{needed / GIB:.2f} GiB, but {max(room, 0) / GIB:.2f} GiB is left; "
            "lower --kv-cache-tokens, --max-model-len or --max-num-seqs"
        )
    window = _fit_window(config, window, num_pages)
    return replace(
        limits,
        max_model_len=window,
        num_pages=num_pages,
        num_window_pages=num_window_pages,
        max_short_tokens=arch.max_short_tokens if arch.max_short_tokens < window else 0,
    )


def count_pages(
    config: EngineConfig, limits: Limits, budget: int, room: int, page_bytes: int, window_bytes: int
) -> tuple[int, int]:
    """How many whole pages and window pages to allocate.

    They aim to take `budget` bytes, and may take all the `room`. A short request takes as many of
    one kind as of the other, so the counts start even. Window pages give way where the slots cannot
    use them, and where that lets in a request of the greatest length.
    """
    longest, asked = pages_for(limits.max_model_len), pages_for(config.kv_cache_tokens or 0)
    most, count = limits.max_num_seqs * longest, 0
    promised = asked or pages_for(config.max_model_len or 0)
    if limits.sliding_window:
        pages_per_window, span = pages_for(limits.sliding_window) + 2, limits.window_span
        even = asked or min(budget // (page_bytes + window_bytes), most)
        beside_longest = (budget - (asked or longest) * page_bytes) // window_bytes
        count = max(min(even, beside_longest), even // 2, FEWEST_WINDOWS * pages_per_window + span)
        spare = (room - promised * page_bytes if promised else room * 3 // 4) // window_bytes
        useful = WINDOWS_FOR_A_SLOT * (limits.max_num_seqs * pages_per_window + span)
        count = min(max(min(count, spare, useful), span), asked or most)
    taken = count * window_bytes
    left = min(max(budget - taken, budget // 2), room - taken) // page_bytes
    return asked or max(min(left, most), promised, 1), count


def _addressable_pages(
    config: EngineConfig, num_pages: int, pools: list[Any], num_devices: int
) -> int:
    """The most pages, up to `num_pages`, at which Triton can address each device's fp8 pools."""
    page_sizes = {
        pool.size // num_pages // num_devices
        for pool in pools
        if pool.dtype == np.uint8 and pool.size
    }
    count = num_pages
    for size in sorted(page_sizes):  # a cut for one pool can only bring a larger one into the range
        if not triton_can_address(jax.ShapeDtypeStruct((count, size), np.uint8)):
            count = TRITON_SAFE_ELEMENTS // size
    promised = pages_for(config.kv_cache_tokens or config.max_model_len or 0)
    if count < min(num_pages, promised):
        flag = "--kv-cache-tokens" if config.kv_cache_tokens else "--max-model-len"
        raise StartError(
            "the Triton kernels cannot address an fp8 KV pool of 2 to 4 GiB a layer; "
            f"lower {flag} to {count * PAGE_TOKENS}, or use --gpu-kernels mosaic on jax 0.12.1"
        )
    if count < num_pages:
        logger.info(
            "The fp8 KV cache is held to %d tokens; --gpu-kernels mosaic has no such limit",
            count * PAGE_TOKENS,
        )
    return count


def choose_pooling_limits(
    config: EngineConfig,
    arch: Architecture,
    vision: Vision | None,
    longest: int,
    mesh: Mesh,
    room: int,
) -> Limits:
    """Choose a pooling model's pass size and context window.

    A prompt cannot be cut into chunks, so the window is what one pass has memory for.
    """
    device = mesh.devices.flat[0]
    window = config.max_model_len or min(longest, DECISION_WINDOW)
    limits = _step_limits(config, window, CPU_PASS if device.platform == "cpu" else GPU_PASS)
    room -= _vision_bytes(vision, window) + GIB // 4
    fits = room // token_bytes(arch)
    if fits < max(config.max_model_len or 2, config.max_num_batched_tokens or 0):
        raise StartError(
            f"there is memory for a pass of {max(fits, 0)} tokens; "
            "lower --max-model-len or --max-num-batched-tokens"
        )
    if fits < window:
        logger.warning("Prompts are limited to %d tokens, which is what memory holds", fits)
    budget = min(limits.max_num_batched_tokens, fits)
    return replace(limits, max_model_len=min(window, fits), max_num_batched_tokens=budget)


def working_bytes(arch: Architecture, limits: Limits) -> int:
    """A generous bound on all but weights and pools: slots, logits, one layer's activations."""
    vocabulary_bytes = 4 * 12 * max(limits.max_nodes, 64) * arch.vocab_size
    return vocabulary_bytes + limits.max_num_batched_tokens * token_bytes(arch) + GIB // 4


def _fixed_splits_bytes(arch: Architecture, limits: Limits, dtype: np.dtype) -> int:
    """A bound on the results of one layer's attention splits, under --batch-invariant."""
    num_splits = -(-limits.max_model_len // split_keys_for(arch.max_positions))

    def num_values(attention: Attention) -> int:
        spare_lines = limits.max_num_seqs * attention.num_kv_heads * MAX_TILE_LINES
        lines = limits.max_num_batched_tokens * attention.num_heads + spare_lines
        return lines * (attention.head_dim + 2)

    return num_splits * dtype.itemsize * max(map(num_values, arch.attentions))


def token_bytes(arch: Architecture) -> int:
    """A bound on one token's activations, in the layer that has most."""

    def num_values(layer: LayerSpec) -> int:
        mixer, experts = layer.mixer, layer.experts
        count = 4 * layer.mlp.width if layer.mlp else 0
        if experts:
            count += experts.num_chosen * (
                4 * experts.mlp.width + 3 * arch.hidden_size + experts.count
            )
        if isinstance(mixer, Attention):
            return count + 8 * mixer.num_heads * mixer.head_dim
        if isinstance(mixer, DeltaNet):
            return count + 4 * mixer.num_key_heads * mixer.conv_width
        return count + (6 + mixer.conv_tokens) * mixer.width

    return 4 * max(
        num_values(spec) + 3 * spec.per_layer_width * arch.num_layers for spec in arch.layers
    )


def _vision_bytes(vision: Vision | None, window: int) -> int:
    """A bound on the vision tower's activations."""
    if vision is None:
        return 0
    num_patches = min(vision.max_tokens, window) * vision.merge**2
    return 4 * num_patches * (3 * vision.mlp_width + 8 * vision.width + vision.patch_values)


def _step_limits(config: EngineConfig, window: int, defaults: tuple[int, int]) -> Limits:
    default_seqs, default_tokens = defaults
    step_tokens = config.max_num_batched_tokens or max(default_tokens, config.max_num_seqs or 0)
    num_seqs = min(config.max_num_seqs or default_seqs, step_tokens)
    if num_seqs < (config.max_num_seqs or 0):
        logger.warning("--max-num-seqs is lowered to --max-num-batched-tokens, %d", num_seqs)
    return Limits(window, num_seqs, step_tokens, num_pages=0)


def _fit_window(config: EngineConfig, window: int, num_pages: int) -> int:
    """The context window, shrunk to what the KV cache holds unless the user set it."""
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
    return min(window, capacity)


def room_beside(weights: Any, mesh: Mesh, share: float = 1, most: int | None = None) -> int:
    """The bytes that a device will have left once it holds its part of `weights` (shapes).

    The engine may take `share` of what JAX holds on a card, and no more than `most` bytes.
    Weights that do not fit raise a StartError, since an operating system that ran out of memory
    would kill the process without a message.
    """
    needed, free = weight_bytes(weights, mesh), free_bytes(mesh.local_devices[0], share)
    if needed > (free := min(free, most or free)):
        sizes = f"{needed / GIB:.1f} GiB of memory, and there is {free / GIB:.1f}"
        raise StartError(f"the weights need {sizes}")
    return free - needed


def weight_bytes(weights: Any, mesh: Mesh) -> int:
    """What `weights` take of a device's memory. Virtual CPU devices share theirs."""
    local = mesh.local_devices
    return bytes_on_a_device(weights) * (len(local) if local[0].platform == "cpu" else 1)


def free_bytes(device: Any, share: float = 1) -> int:
    """The device's free memory. On a card, it is at most `share` of what JAX holds."""
    if stats := device.memory_stats():
        return min(stats["bytes_limit"] - stats["bytes_in_use"], int(share * stats["bytes_limit"]))
    if device.platform == "gpu":  # an allocator such as `vmm`
        free, total = free_and_total_bytes(device.local_hardware_id)
        limit = int(jax_fraction() * total)
        return min(limit - (total - free), int(share * limit))
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):  # a container's limit, if there is one
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total - sum(array.nbytes for array in device.client.live_arrays())
