"""Divide a device's memory among the models of one server, before any of them is loaded.

Each model is laid out in shapes alone, to find the least memory that it can work in and the most
that it has a use for. Each gets its least, and an even part of the rest.
"""

import bisect
import contextlib
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jaxserve.checkpoint.checkpoint import Checkpoint, configured_checkpoint
from jaxserve.config import EngineConfig, Limits
from jaxserve.core.loading import capacity
from jaxserve.core.loading.capacity import GIB, free_bytes
from jaxserve.core.loading.devices import choose_devices, jax_fraction, memory_share
from jaxserve.core.loading.loader import GENERATION_FLAGS, build_worker, served_name
from jaxserve.core.loading.placement import Placement
from jaxserve.errors import StartError
from jaxserve.link.messages import ModelPlan, ModelSet
from jaxserve.ops.cpu.library import NativeKernelsError

MIB = 2**20
PROCESS_BYTES = 512 * MIB  # of a core beside its arrays: XLA's runtime, or a CUDA context
SHORTEST_WINDOW = 4096  # that a model is left with, unless its own or its flag's is shorter

_FOR_GENERATING = (
    *GENERATION_FLAGS,
    *("chat_template", "generation_config", "logprobs_mode", "enable_return_routed_experts"),
    *("num_speculative_tokens", "hedge", "adaptive_speculation", "lora_modules"),
    "kv_cache_dir_size",
)


class Needs(NamedTuple):
    """The bytes of one device that a model can work in, and that it has a use for."""

    least: int
    most: int
    beside: int  # what its process takes that its arrays cannot have


def plan_models(models: ModelSet) -> list[ModelPlan]:
    """Give each model the shared flags that apply to it, and its part of the memory."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    capacity.logger.setLevel(logging.ERROR)  # each core warns for itself
    whole = EngineConfig(
        gpu_memory_utilization=models.shared["gpu_memory_utilization"],
        tensor_parallel_size=max(config.tensor_parallel_size for config in models.configs),
    )
    device = choose_devices(whole)[0]
    total = free_bytes(device, memory_share(whole))
    card_bytes = total / memory_share(whole) / jax_fraction()
    measured = [_measure(config, models.shared, device) for config in models.configs]
    plans, needs, limits_within = zip(*measured, strict=True)
    parts = divide(total, needs, models.max_loaded, [plan.name for plan in plans])
    return [
        plan._replace(
            config=replace(
                plan.config, memory_bytes=part, gpu_memory_utilization=part / card_bytes
            ),
            max_model_len=limits(part).max_model_len,
        )
        for plan, part, limits in zip(plans, parts, limits_within, strict=True)
    ]


def divide(total: int, needs: Sequence[Needs], max_loaded: int, names: Sequence[str]) -> list[int]:
    """Each model's bytes, such that any `max_loaded` of them fit in `total` together."""

    def parts(extra: int) -> list[int]:
        return [min(each.least + extra, each.most) for each in needs]

    def taken(extra: int) -> int:
        sizes = (part + each.beside for part, each in zip(parts(extra), needs, strict=True))
        return sum(sorted(sizes, reverse=True)[:max_loaded])

    if taken(0) > total:
        sizes = (
            f"{name} {(each.least + each.beside) / GIB:.1f}"
            for name, each in zip(names, needs, strict=True)
        )
        raise StartError(
            f"{max_loaded} loaded models need {taken(0) / GIB:.1f} GiB of memory, and there is "
            f"{total / GIB:.1f} (in GiB: {', '.join(sizes)}); use --max-loaded-models, "
            "--quantization or a lower --max-model-len"
        )
    extras = range(0, total + 1, MIB)
    return parts(extras[bisect.bisect_right(extras, total, key=taken) - 1])


def _measure(
    config: EngineConfig, shared: Mapping[str, Any], device: Any
) -> tuple[ModelPlan, Needs, Callable[[int], Limits]]:
    """A model's plan and its needs, and the limits that it would have within so many bytes."""
    try:
        checkpoint = configured_checkpoint(config)
        config = _fitted(config, shared, checkpoint)
        free = free_bytes(device, memory_share(config))
        worker = build_worker(Placement(replace(config, data_parallel_size=1)), checkpoint)[2]
    except StartError as error:
        raise StartError(f"cannot load {config.model_names[0]}: {error}") from None
    with contextlib.suppress(NativeKernelsError):  # once, so that each core finds them compiled
        worker.runner.compiler.wait_for_kernels()
    num_copies = config.data_parallel_size if device.platform == "cpu" else 1  # on this device
    weight_bytes, best = free - worker.room, worker.runner.limits

    def limits_within(size: int) -> Limits:
        return worker.limits_within(size - weight_bytes)

    def smallest_size(is_enough: Callable[[Limits], bool]) -> int:
        def suffices(size: int) -> bool:
            try:
                return is_enough(limits_within(size))
            except StartError:
                return False

        sizes = [*range(weight_bytes, free, 16 * MIB), free]
        found = bisect.bisect_left(sizes, True, key=suffices)
        return sizes[min(found + 1, len(sizes) - 1)]  # with a margin, since JAX rounds its share

    window = min(best.max_model_len, SHORTEST_WINDOW)
    least = smallest_size(lambda limits: limits.max_model_len >= window)
    offloaded = int(GIB * (config.kv_offloading_size or 0)) if device.platform == "cpu" else 0
    sizes = least, max(smallest_size(best.__eq__), least), PROCESS_BYTES + offloaded
    needs = Needs._make(num_copies * size for size in sizes)
    plan = ModelPlan(config, served_name(config, checkpoint), checkpoint.task)
    plan = plan._replace(reads_images=bool(worker.vision))
    return plan, needs, lambda size: limits_within(size // num_copies)


def _fitted(
    config: EngineConfig, shared: Mapping[str, Any], checkpoint: Checkpoint
) -> EngineConfig:
    """The config without the shared flags that are meant for other kinds of model.

    A shared --max-model-len is a ceiling, which a model with a shorter window stays below.
    """
    unfit = [*_FOR_GENERATING] if checkpoint.task != "generate" else []
    unfit += [] if checkpoint.retrieval else ["auto_truncate"]
    unfit += [] if checkpoint.decision else ["permutation_average"]
    head, longest = checkpoint.decision or checkpoint.retrieval, checkpoint.arch.max_positions
    if (config.max_model_len or 0) > min((head and head.max_length) or longest, longest):
        unfit.append("max_model_len")
    defaults = EngineConfig()
    given_to_all = (name for name in unfit if getattr(config, name) == shared[name])
    return replace(config, **{name: getattr(defaults, name) for name in given_to_all})
