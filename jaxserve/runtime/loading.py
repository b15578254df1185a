"""From the user's settings to a warm runner."""

import dataclasses
import logging
import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxserve.architecture import Architecture
from jaxserve.block_architecture import BlockArchitecture
from jaxserve.config import EngineConfig
from jaxserve.errors import StartError
from jaxserve.models.attention import AttentionBackend
from jaxserve.models.block_drafter import BlockLayers, Model, WithBlockDrafter
from jaxserve.models.decoder import Decoder
from jaxserve.models.weight_map import (
    Params,
    block_weights,
    decoder_weights,
    load_params,
    settle_tying,
)
from jaxserve.runtime.capacity import choose_limits
from jaxserve.runtime.drafters.base import Drafter
from jaxserve.runtime.drafters.block import BlockDrafter
from jaxserve.runtime.drafters.ngram import NgramDrafter
from jaxserve.runtime.drafters.small_model import SmallModelDrafter
from jaxserve.runtime.drafters.source import DraftSource, blamed_on
from jaxserve.runtime.placed_model import PlacedModel
from jaxserve.runtime.runner import Runner
from jaxserve.runtime.speculator import Speculator
from jaxserve.runtime.warmup import enable_compile_cache, warm_up
from jaxserve.scheduling.scheduler import Scheduler
from jaxserve.sharding import make_mesh
from jaxserve.weights.source import Source
from jaxserve.weights.tensors import DummyTensors, SafetensorsFolder, Tensors
from pallas_kernels.paged_gpu import MAX_HEAD_DIM

logger = logging.getLogger(__name__)


class Loaded(NamedTuple):
    runner: Runner
    scheduler: Scheduler
    speculator: Speculator | None


def load(
    config: EngineConfig, source: Source, arch: Architecture, draft: DraftSource | None
) -> Loaded:
    if (config.max_model_len or 0) > arch.max_positions:
        raise StartError(
            f"--max-model-len {config.max_model_len} is over the model's {arch.max_positions}"
        )
    enable_compile_cache()
    # JAX reads this when it first touches a GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(config.gpu_memory_utilization))
    loader = _Loader(config, jax.devices()[0])
    model: Model
    model, params = loader.decoder(source, arch)
    small = None
    if draft:
        with blamed_on(draft.source):
            if isinstance(draft.arch, BlockArchitecture):
                model, params = loader.with_block(model, params, draft.source, draft.arch)
            elif draft.arch:
                small = loader.decoder(draft.source, draft.arch)

    limits = choose_limits(config, arch, draft, loader.dtype.itemsize, loader.device)
    runner = Runner(model, params, limits, loader.dtype)
    scheduler = Scheduler(limits, config.enable_prefix_caching)
    if not draft:
        warm_up([*runner.trials()], timed=False)
        return Loaded(runner, scheduler, None)

    if any(layers.max_positions < limits.max_model_len for layers in draft.layers):
        logger.warning(
            "The drafter's context is shorter than ours; its drafts will be poor past it"
        )
    drafter: Drafter
    if small:
        plain = dataclasses.replace(limits, max_drafts=0, num_chains=1)
        drafter = SmallModelDrafter(
            PlacedModel(*small, plain, loader.dtype), runner, scheduler.pool
        )
    else:
        drafter = BlockDrafter(runner) if draft.arch else NgramDrafter(limits)
    warm_up([*runner.trials(), *drafter.trials()], timed=True)
    return Loaded(runner, scheduler, Speculator(config, drafter, runner, scheduler))


class _Loader:
    def __init__(self, config: EngineConfig, device: Any) -> None:
        automatic = "bfloat16" if device.platform == "gpu" else "float32"
        self.dtype = jnp.dtype(automatic if config.dtype == "auto" else config.dtype)
        self.device = device
        self._config = config

    def decoder(self, source: Source, arch: Architecture) -> tuple[Decoder, Params]:
        backend = choose_backend(self._config.attention_backend, arch, self.device)
        tensors = self._tensors(source)
        arch = settle_tying(arch, tensors)
        params = load_params([*decoder_weights(arch)], tensors, self.dtype, backend.mesh)
        return Decoder(arch, backend), params

    def with_block(
        self, target: Decoder, params: Params, source: Source, block: BlockArchitecture
    ) -> tuple[WithBlockDrafter, Params]:
        backend = target.backend
        own = load_params([*block_weights(block)], self._tensors(source), self.dtype, backend.mesh)
        model = WithBlockDrafter(target, BlockLayers(block, backend))
        return model, {"target": params, "drafter": own}

    def _tensors(self, source: Source) -> Tensors:
        if self._config.load_format == "dummy":
            return DummyTensors()
        return SafetensorsFolder(source.weights_folder())


def choose_backend(name: str, arch: Architecture, device: Any) -> AttentionBackend:
    on_gpu = device.platform == "gpu"
    if name == "auto":
        name = "pallas" if on_gpu else "xla"
    if name == "pallas":
        remedy = "use --attention-backend xla"
        if arch.head_dim > MAX_HEAD_DIM:
            raise StartError(f"head_dim {arch.head_dim} is over {MAX_HEAD_DIM}; {remedy}")
        if on_gpu and str(getattr(device, "compute_capability", "")).startswith(("6.", "7.")):
            raise StartError(f"the attention kernel needs an Ampere card or newer; {remedy}")
    return AttentionBackend(name, make_mesh([device]), interpret=name == "pallas" and not on_gpu)
