"""From the user's settings to a warm runner."""

import dataclasses
import logging
from typing import Any

import jax
import jax.numpy as jnp

from jaxserve.architectures.block import BlockArchitecture
from jaxserve.architectures.decision import NUM_CODES, READOUT_FILE, DecisionConfig
from jaxserve.architectures.records import Architecture
from jaxserve.architectures.vision import Vision
from jaxserve.config import EngineConfig, Limits
from jaxserve.errors import StartError, release_frames
from jaxserve.loading.capacity import choose_decision_limits, choose_limits, drafting_limits
from jaxserve.loading.draft_source import DraftSource, blamed_on
from jaxserve.loading.placement import Placement
from jaxserve.models.block_drafter import BlockLayers, Model, WithBlockDrafter
from jaxserve.models.decoder import Decoder
from jaxserve.models.weight_map import (
    Params,
    backbone_weights,
    block_weights,
    decoder_weights,
    settle_tying,
    text_prefix,
)
from jaxserve.runtime.decider import Decider
from jaxserve.runtime.pictures import PictureEncoder
from jaxserve.runtime.placed_model import PlacedModel
from jaxserve.runtime.runner import Runner
from jaxserve.runtime.warmup import warm_up
from jaxserve.scheduling.scheduler import Scheduler
from jaxserve.sharding import place
from jaxserve.speculation.block import BlockDrafter
from jaxserve.speculation.drafter import Drafter
from jaxserve.speculation.ngram import NgramDrafter
from jaxserve.speculation.small_model import SmallModelDrafter
from jaxserve.speculation.speculator import Speculator
from jaxserve.weights.checkpoint import Checkpoint
from jaxserve.weights.manifest import verify_files
from jaxserve.weights.tensors import Tensors

logger = logging.getLogger(__name__)


class Loaded:
    """A generation model and its drafter, warm. `limits` are those of a model of the same shape."""

    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        draft: DraftSource | None,
        limits: Limits | None,
    ) -> None:
        source, _, arch, vision = self._checkpoint = checkpoint
        _check_window(config, arch.max_positions)
        self._placement = placement = Placement(config)
        model: Model
        model, params = self._decoder(placement.tensors(source), arch, vision)
        tower, small = params.pop("vision", None), None
        if draft:
            with blamed_on(draft.source):
                if isinstance(draft.arch, BlockArchitecture):
                    model, params = self._with_block(model, params, draft, draft.arch)
                elif draft.arch:
                    small = self._decoder(placement.tensors(draft.source), draft.arch, None)

        dtype = placement.dtype
        limits = limits or choose_limits(config, arch, vision, draft, dtype, placement.mesh)
        encoder = PictureEncoder(vision, model.backend, tower, limits, dtype) if vision else None
        self.runner = Runner(model, params, limits, dtype, encoder)
        self.scheduler = Scheduler(limits, config.enable_prefix_caching)
        self.holders: list[Any] = [self.runner, *filter(None, [encoder])]  # of weights
        self.speculator = None
        if draft:
            drafter = self._drafter(draft, small)
            self.speculator = Speculator(config, drafter, self.runner, self.scheduler)
        self.warm_up()

    def warm_up(self) -> None:
        drafting = self.speculator.drafter.trials() if self.speculator else ()
        warm_up([*self.runner.trials(), *drafting], timed=self.speculator is not None)

    def replace_weights(self, tensors: Tensors) -> None:
        """Nothing may be running. The pools make room for the second copy, and start empty."""
        runner, (_, _, arch, vision) = self.runner, self._checkpoint
        has_tower = any("visual." in name for name in tensors.names())
        before = jax.tree.map(jax.typeof, runner.params)
        self.scheduler.clear_cache()
        runner.release_pools()
        try:
            arch = dataclasses.replace(arch, tied_head=runner.model.arch.tied_head)
            if settle_tying(arch, tensors) != arch:
                raise StartError("lm_head.weight differs from the embedding, to which it is tied")
            _, params = self._decoder(tensors, arch, vision if has_tower else None)
            if tower := params.pop("vision", None):
                assert runner.encoder
                runner.encoder.params = tower
            has_block = isinstance(runner.model, WithBlockDrafter)
            runner.params = {**runner.params, "target": params} if has_block else params
        except Exception as error:
            release_frames(error)
            raise
        finally:
            runner.allocate_pools()
        if jax.tree.map(jax.typeof, runner.params) != before:
            self.warm_up()

    def _decoder(
        self, tensors: Tensors, arch: Architecture, vision: Vision | None
    ) -> tuple[Decoder, Params]:
        placement, arch = self._placement, settle_tying(arch, tensors)
        model = Decoder(placement.replicate_kv_heads(arch), placement.backend(arch))
        weights = decoder_weights(model.arch, text_prefix(tensors))
        return model, placement.params(weights, tensors, arch, vision)

    def _with_block(
        self, target: Decoder, params: Params, draft: DraftSource, stored: BlockArchitecture
    ) -> tuple[WithBlockDrafter, Params]:
        placement = self._placement
        block = dataclasses.replace(stored, layers=placement.replicate_kv_heads(stored.layers))
        own = placement.params(block_weights(block), placement.tensors(draft.source), stored.layers)
        model = WithBlockDrafter(target, BlockLayers(block, placement.backend(block.layers)))
        return model, {"target": params, "drafter": own}

    def _drafter(self, draft: DraftSource, small: tuple[Decoder, Params] | None) -> Drafter:
        runner, limits = self.runner, self.runner.limits
        if any(layers.max_positions < limits.max_model_len for layers in draft.layers):
            logger.warning("The drafter's context is shorter than ours; it drafts poorly past it")
        if not small:
            return BlockDrafter(runner) if draft.arch else NgramDrafter(limits)
        placed = PlacedModel(*small, drafting_limits(limits, small[0].arch), runner.dtype)
        self.holders.append(placed)
        return SmallModelDrafter(placed, runner, self.scheduler.pool)


def load_decider(
    config: EngineConfig, checkpoint: Checkpoint, decision: DecisionConfig, limits: Limits | None
) -> Decider:
    source, _, stored, vision = checkpoint
    longest = min(decision.max_length or stored.max_positions, stored.max_positions)
    _check_window(config, longest)
    placement = Placement(config)
    arch, backend, dtype = (
        placement.replicate_kv_heads(stored),
        placement.backend(stored),
        placement.dtype,
    )
    if config.load_format != "dummy":
        verify_files(source)
    readout = placement.tensors(source, READOUT_FILE).read("weight", (NUM_CODES, arch.hidden_size))
    readout = readout.T.astype(jnp.dtype(decision.readout_dtype), order="C")
    tensors = placement.tensors(source)
    weights = backbone_weights(arch, text_prefix(tensors), has_embedding=True)
    params = placement.params(weights, tensors, stored, vision)
    params["readout"] = place(readout, backend.mesh)
    if not limits or limits.max_model_len > longest:
        limits = choose_decision_limits(config, arch, vision, longest, backend.mesh)
    tower = params.pop("vision", None)
    encoder = PictureEncoder(vision, backend, tower, limits, dtype) if vision else None
    decider = Decider(arch, backend, params, limits, encoder, is_causal=decision.is_causal)
    warm_up([*decider.trials()], timed=False)
    return decider


def _check_window(config: EngineConfig, longest: int) -> None:
    if (config.max_model_len or 0) > longest:
        raise StartError(f"--max-model-len {config.max_model_len} is over the model's {longest}")
