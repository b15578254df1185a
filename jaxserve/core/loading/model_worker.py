"""From the user's settings to a warm runner."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from jaxserve.checkpoint.checkpoint import Checkpoint
from jaxserve.checkpoint.configs.block import BlockArchitecture
from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.checkpoint.configs.vision import Vision
from jaxserve.checkpoint.tensors import Tensors
from jaxserve.config import EngineConfig, Limits
from jaxserve.core.loading.adapter_reader import AdapterReader
from jaxserve.core.loading.capacity import (
    choose_limits,
    free_bytes,
)
from jaxserve.core.loading.draft_source import DraftSource, blamed_on
from jaxserve.core.loading.offloader import Offloader
from jaxserve.core.loading.params import PendingParams
from jaxserve.core.loading.placement import Placement
from jaxserve.core.loading.weight_updates import Change, Updater
from jaxserve.core.runtime.adapter_bank import AdapterBank
from jaxserve.core.runtime.compiling.compiler import Compiler, startup_threads, types_of
from jaxserve.core.runtime.compiling.warmup import WarmupShape, warm_up
from jaxserve.core.runtime.model_runner import ModelRunner
from jaxserve.core.runtime.model_state import drafting_limits
from jaxserve.core.runtime.step_runner import StepRunner
from jaxserve.core.runtime.vision_encoder import VisionEncoder
from jaxserve.core.scheduling.scheduler import Scheduler
from jaxserve.core.speculation.block import BlockDrafter
from jaxserve.core.speculation.drafter import Drafter
from jaxserve.core.speculation.ngram import NgramDrafter
from jaxserve.core.speculation.small_model import SmallModelDrafter
from jaxserve.core.speculation.speculator import Speculator
from jaxserve.errors import StartError, release_frames
from jaxserve.models.block_drafter import BlockLayers, Model, WithBlockDrafter
from jaxserve.models.decoder import Decoder
from jaxserve.models.weight_maps.decoder_map import (
    block_weights,
    decoder_weights,
    kv_scale_weights,
    settle_tying,
)
from jaxserve.models.weight_maps.weight import Params
from jaxserve.ops.sharding import bytes_on_a_device

logger = logging.getLogger(__name__)


class GenerationWorker:
    """A generation model and its drafter. `limits` are those of a model of the same shape.

    It holds shapes in place of arrays until it is started.
    """

    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        draft: DraftSource | None,
        limits: Limits | None,
        placement: Placement,
    ) -> None:
        source, _, arch, vision, _ = checkpoint
        check_window(config, arch.max_positions)
        self._config, self._placement, compiler = config, placement, placement.compiler
        model: Model
        stored = placement.tensors(source)
        model, pending = self._decoder(stored, arch, vision)
        self._updater = Updater(placement, model.arch, vision, stored)
        self.adapter_reader = bank = None
        if config.enable_lora:
            self.adapter_reader = reader = AdapterReader(config, model.arch, stored, vision)
            bank = AdapterBank(compiler, model.ops, config.max_loras, reader.blank())
        self._pending, small = [pending], None
        if draft and draft.arch:
            with blamed_on(draft.source):
                tensors = placement.tensors(draft.source)
                if isinstance(draft.arch, BlockArchitecture):
                    model, pending = self._with_block(model, tensors, draft.arch)
                else:
                    small, pending = self._decoder(tensors, draft.arch, None, is_drafter=True)
            self._pending.append(pending)

        shapes = [pending.shapes for pending in self._pending]
        room = placement.room_beside([shapes, bank and bank.params])
        limits = limits or choose_limits(
            config, arch, vision, draft, placement.dtype, placement.mesh, room
        )
        encoder = VisionEncoder(compiler, vision, model.ops, {}, limits) if vision else None
        self.scheduler = Scheduler(limits, config.enable_prefix_caching, config.max_loras)
        self.runner = StepRunner(compiler, model, limits, self.scheduler, encoder, bank)
        self._small = small and ModelRunner(compiler, small, drafting_limits(limits, small.arch))
        self.offloader = Offloader([*filter(None, [self.runner, encoder, self._small, bank])])
        self._hand_out(*shapes)
        self.speculator = None
        if draft:
            self.speculator = Speculator(config, self._drafter(draft), self.runner, self.scheduler)

    def warmup_shapes(self) -> list[WarmupShape]:
        drafting = self.speculator.drafter.warmup_shapes() if self.speculator else ()
        return [*self.runner.warmup_shapes(), *drafting]

    def start(self) -> None:
        """Read the weights and compile the programs, side by side."""
        pending, self._pending = self._pending, []
        with loading_beside(self._config, self.runner.compiler, pending) as loading:

            def have_weights() -> None:
                self._hand_out(*loading.result())
                if self.runner.bank:
                    self.runner.bank.allocate()

            self._warm_up(have_weights)

    def prepare_updates(self) -> None:
        self._updater.prepare(self._target_params)

    def replace_weights(self, tree: Any) -> None:
        """Nothing may be running. A tree that does not fit raises a ValueError and changes none."""
        changes, was_offloaded = self._updater.read(tree), not self.offloader.has_weights
        try:
            self._change(changes)
        finally:
            if was_offloaded:
                self.offloader.offload()

    def _change(self, changes: list[Change]) -> None:
        runner, offloader = self.runner, self.offloader
        before, is_awake = types_of(runner.params), offloader.has_pools
        offloader.restore_weights()
        try:
            # Old and new lie side by side until all is checked, and one is held three times.
            sizes = [sum(array.nbytes for array in each.arrays.values()) for each in changes]
            needed = min(sum(sizes), 2 * bytes_on_a_device(runner.params)) + 3 * max(sizes)
            if needed > free_bytes(runner.ops.mesh.devices.flat[0]):
                self.scheduler.clear_cache()
                offloader.free_pools()
            self._hand_out(self._updater.updated(self._target_params, changes))
            self.scheduler.clear_cache()
        except Exception as error:
            release_frames(error)
            raise
        finally:
            if is_awake:
                offloader.restore()
        if types_of(runner.params) != before:
            for program in runner.compiler.programs:
                program.forget()
            offloader.free_pools()
            self._warm_up(lambda: None)
            self.prepare_updates()
            offloader.has_pools = is_awake
            if not is_awake:
                offloader.free_pools()

    @property
    def _target_params(self) -> Params:
        runner = self.runner
        tower = {"vision": runner.encoder.params} if runner.encoder else {}
        return runner.params.get("target", runner.params) | tower

    def _warm_up(self, have_weights: Callable[[], None]) -> None:
        def have_arrays() -> None:
            have_weights()
            for model in filter(None, [self.runner, self._small]):
                model.allocate()

        timed = self.speculator is not None
        warm_up(self.runner.compiler, self.warmup_shapes(), have_arrays, timed=timed)

    def _hand_out(self, target: Params, drafter: Params | None = None) -> None:
        """Whoever gets no new weights keeps its old ones."""
        runner, target = self.runner, dict(target)
        if runner.encoder and "vision" in target:
            runner.encoder.params = target.pop("vision")
        if isinstance(runner.model, WithBlockDrafter):
            target = {"target": target, "drafter": drafter or runner.params["drafter"]}
        elif self._small and drafter:
            self._small.params = drafter
        runner.params = target

    def _decoder(
        self,
        tensors: Tensors,
        arch: Architecture,
        vision: Vision | None,
        *,
        is_drafter: bool = False,
    ) -> tuple[Decoder, PendingParams]:
        placement, arch = self._placement, settle_tying(arch, tensors)
        model = Decoder(placement.replicate_kv_heads(arch), placement.operations(arch))
        weights = [*decoder_weights(model.arch, tensors)]
        if model.ops.has_fp8_pool:
            weights += kv_scale_weights(model.arch, tensors)
        return model, placement.params(weights, tensors, arch, vision, is_drafter=is_drafter)

    def _with_block(
        self, target: Decoder, tensors: Tensors, stored: BlockArchitecture
    ) -> tuple[WithBlockDrafter, PendingParams]:
        placement = self._placement
        block = dataclasses.replace(stored, layers=placement.replicate_kv_heads(stored.layers))
        model = WithBlockDrafter(target, BlockLayers(block, placement.operations(block.layers)))
        return model, placement.params(
            block_weights(block, tensors), tensors, stored.layers, is_drafter=True
        )

    def _drafter(self, draft: DraftSource) -> Drafter:
        runner, limits = self.runner, self.runner.limits
        if any(layers.max_positions < limits.max_model_len for layers in draft.layers):
            logger.warning("The drafter's context is shorter than ours; it drafts poorly past it")
        if self._small:
            return SmallModelDrafter(self._small, runner, self.scheduler)
        return BlockDrafter(runner) if draft.arch else NgramDrafter(limits, self.scheduler.slots)


@contextlib.contextmanager
def loading_beside(
    config: EngineConfig, compiler: Compiler, pending: list[PendingParams]
) -> Iterator[Future[list[Params]]]:
    """Weights are read on other threads, unless the flags say to do one thing at a time."""
    with ThreadPoolExecutor(1, "weights") as thread:
        future = thread.submit(lambda: [each.load(startup_threads(config)) for each in pending])
        try:
            if not config.parallel_startup:
                future.result()
            yield future
            compiler.wait_for_kernels()
        finally:
            for each in pending:
                each.cancel()


def check_window(config: EngineConfig, longest: int) -> None:
    if (config.max_model_len or 0) > longest:
        raise StartError(f"--max-model-len {config.max_model_len} is over the model's {longest}")
