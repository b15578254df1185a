"""From the user's settings to a warm runner."""

import logging
import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxserve.architecture import Architecture
from jaxserve.block_architecture import BlockArchitecture
from jaxserve.config import EngineConfig
from jaxserve.decision_config import NUM_CODES, READOUT_FILE, DecisionConfig
from jaxserve.errors import StartError
from jaxserve.models.attention import AttentionBackend
from jaxserve.models.block_drafter import BlockLayers, Model, WithBlockDrafter
from jaxserve.models.decoder import Decoder
from jaxserve.models.vision import vision_weights
from jaxserve.models.weight_map import (
    Params,
    Weight,
    backbone_weights,
    block_weights,
    decoder_weights,
    find_prefix,
    load_params,
    settle_tying,
    text_prefix,
)
from jaxserve.runtime.capacity import choose_decision_limits, choose_limits, drafting_limits
from jaxserve.runtime.decider import Decider
from jaxserve.runtime.drafters.base import Drafter
from jaxserve.runtime.drafters.block import BlockDrafter
from jaxserve.runtime.drafters.ngram import NgramDrafter
from jaxserve.runtime.drafters.small_model import SmallModelDrafter
from jaxserve.runtime.drafters.source import DraftSource, blamed_on
from jaxserve.runtime.pictures import PictureEncoder
from jaxserve.runtime.placed_model import PlacedModel
from jaxserve.runtime.runner import Runner
from jaxserve.runtime.speculator import Speculator
from jaxserve.runtime.warmup import enable_compile_cache, warm_up
from jaxserve.scheduling.scheduler import Scheduler
from jaxserve.sharding import make_mesh, place
from jaxserve.vision_architecture import Vision
from jaxserve.weights.checkpoint import Checkpoint
from jaxserve.weights.manifest import verify_files
from jaxserve.weights.source import Source
from jaxserve.weights.tensors import DummyTensors, SafetensorsFolder, Tensors
from pallas_kernels.triton_rules import MAX_HEAD_DIM

logger = logging.getLogger(__name__)


class Loaded(NamedTuple):
    runner: Runner
    scheduler: Scheduler
    speculator: Speculator | None


def load(config: EngineConfig, checkpoint: Checkpoint, draft: DraftSource | None) -> Loaded:
    source, _, arch, vision = checkpoint
    loader = _Loader(config, arch.max_positions)
    model: Model
    model, params = loader.decoder(source, arch, vision)
    tower, small = params.pop("vision", None), None
    if draft:
        with blamed_on(draft.source):
            if isinstance(draft.arch, BlockArchitecture):
                model, params = loader.with_block(model, params, draft.source, draft.arch)
            elif draft.arch:
                small = loader.decoder(draft.source, draft.arch, None)

    limits = choose_limits(config, arch, vision, draft, loader.dtype, loader.device)
    encoder = PictureEncoder(vision, model.backend, tower, limits, loader.dtype) if vision else None
    runner = Runner(model, params, limits, loader.dtype, encoder)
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
        plain = drafting_limits(limits, small[0].arch)
        drafter = SmallModelDrafter(
            PlacedModel(*small, plain, loader.dtype), runner, scheduler.pool
        )
    else:
        drafter = BlockDrafter(runner) if draft.arch else NgramDrafter(limits)
    warm_up([*runner.trials(), *drafter.trials()], timed=True)
    return Loaded(runner, scheduler, Speculator(config, drafter, runner, scheduler))


def load_decider(config: EngineConfig, checkpoint: Checkpoint, decision: DecisionConfig) -> Decider:
    source, _, arch, vision = checkpoint
    longest = min(decision.max_length or arch.max_positions, arch.max_positions)
    loader = _Loader(config, longest)
    backend = choose_backend(config.attention_backend, arch, loader.device)
    if config.load_format != "dummy":
        verify_files(source)
    readout = loader.tensors(source, READOUT_FILE).read("weight", (NUM_CODES, arch.hidden_size))
    readout = readout.T.astype(jnp.dtype(decision.readout_dtype), order="C")
    tensors = loader.tensors(source)
    weights = backbone_weights(arch, text_prefix(tensors), has_embedding=True)
    params = load_params([*weights, *_tower(vision, tensors)], tensors, loader.dtype, backend.mesh)
    params["readout"] = place(readout, backend.mesh)
    limits = choose_decision_limits(config, arch, vision, longest, loader.device)
    tower = params.pop("vision", None)
    encoder = PictureEncoder(vision, backend, tower, limits, loader.dtype) if vision else None
    decider = Decider(arch, backend, params, limits, encoder, is_causal=decision.is_causal)
    warm_up([*decider.trials()], timed=False)
    return decider


def _tower(vision: Vision | None, tensors: Tensors) -> list[Weight]:
    prefix = find_prefix(tensors, "visual.", "model.visual.")
    return [*vision_weights(vision, prefix)] if vision else []


class _Loader:
    def __init__(self, config: EngineConfig, longest: int) -> None:
        if (config.max_model_len or 0) > longest:
            raise StartError(
                f"--max-model-len {config.max_model_len} is over the model's {longest}"
            )
        enable_compile_cache()
        # JAX reads this when it first touches a GPU.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(config.gpu_memory_utilization))
        self.device = jax.devices()[0]
        automatic = "bfloat16" if self.device.platform == "gpu" else "float32"
        self.dtype = jnp.dtype(automatic if config.dtype == "auto" else config.dtype)
        self._config = config

    def decoder(
        self, source: Source, arch: Architecture, vision: Vision | None
    ) -> tuple[Decoder, Params]:
        backend = choose_backend(self._config.attention_backend, arch, self.device)
        tensors = self.tensors(source)
        arch = settle_tying(arch, tensors)
        weights = [*decoder_weights(arch, text_prefix(tensors)), *_tower(vision, tensors)]
        return Decoder(arch, backend), load_params(weights, tensors, self.dtype, backend.mesh)

    def with_block(
        self, target: Decoder, params: Params, source: Source, block: BlockArchitecture
    ) -> tuple[WithBlockDrafter, Params]:
        backend = target.backend
        own = load_params([*block_weights(block)], self.tensors(source), self.dtype, backend.mesh)
        model = WithBlockDrafter(target, BlockLayers(block, backend))
        return model, {"target": params, "drafter": own}

    def tensors(self, source: Source, file_name: str | None = None) -> Tensors:
        if self._config.load_format == "dummy":
            return DummyTensors()
        return SafetensorsFolder(source.weights_folder(), file_name)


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
