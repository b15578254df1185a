"""A model on the device: its runner, its weights and their warm-up, for each kind of model."""

import abc
import dataclasses
import functools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from jaxserve.checkpoint.checkpoint import Checkpoint
from jaxserve.checkpoint.configs.block import BlockArchitecture
from jaxserve.checkpoint.configs.decision import NUM_CODES, READOUT_FILE
from jaxserve.checkpoint.configs.drafters import DrafterArchitecture
from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.checkpoint.configs.vision import Vision
from jaxserve.checkpoint.tensors import IN_TOWER, Tensors
from jaxserve.config import Limits
from jaxserve.core.kv_store.identity import kv_identity
from jaxserve.core.kv_store.store import KvStore
from jaxserve.core.loading.adapters import AdapterReader, Adapters
from jaxserve.core.loading.capacity import (
    choose_limits,
    choose_pooling_limits,
    free_bytes,
)
from jaxserve.core.loading.draft_source import DraftSource, blamed_on, without_hedges
from jaxserve.core.loading.offloader import Offloader
from jaxserve.core.loading.params import PendingParams
from jaxserve.core.loading.placement import Placement
from jaxserve.core.loading.weight_updates import Change, Updater
from jaxserve.core.runtime.adapter_bank import AdapterBank
from jaxserve.core.runtime.compiling.compiler import startup_threads, types_of
from jaxserve.core.runtime.compiling.warmup import WarmupShape, warm_up
from jaxserve.core.runtime.kv_copies import KvCopies
from jaxserve.core.runtime.model_runner import ModelRunner
from jaxserve.core.runtime.model_state import drafting_limits
from jaxserve.core.runtime.pooling_runner import PoolingRunner
from jaxserve.core.runtime.step_runner import StepRunner
from jaxserve.core.runtime.vision_encoder import VisionEncoder
from jaxserve.core.scheduling.scheduler import Scheduler
from jaxserve.core.speculation.block import BlockDrafter
from jaxserve.core.speculation.chain import ChainDrafter
from jaxserve.core.speculation.drafter import Drafter
from jaxserve.core.speculation.ngram import NgramDrafter
from jaxserve.core.speculation.small_model import SmallModelDrafter
from jaxserve.core.speculation.speculator import Speculator
from jaxserve.errors import StartError, release_frames
from jaxserve.models.decoder import Decoder
from jaxserve.models.drafters.block import BlockLayers
from jaxserve.models.drafters.chain import ChainLayers
from jaxserve.models.drafters.served import Model
from jaxserve.models.encoders import ENCODERS
from jaxserve.models.readout import Readout
from jaxserve.models.weight_maps.decoder_map import (
    backbone_weights,
    decoder_weights,
    kv_scale_weights,
    settle_tying,
)
from jaxserve.models.weight_maps.drafter_map import drafter_weights
from jaxserve.models.weight_maps.weight import Params, Weight, projection, within
from jaxserve.ops.sharding import bytes_on_a_device
from jaxserve.request import Adapter

logger = logging.getLogger(__name__)


class ModelWorker(abc.ABC):
    """Builds a model's runners, loads their weights and warms them up.

    It holds shapes in place of arrays until it is started.
    """

    offloader: Offloader
    vision: Vision | None
    room: int  # the bytes of a device that its weights leave
    limits_within: Callable[[int], Limits]  # what it would hold with so much room
    _pending: list[PendingParams]

    def __init__(self, placement: Placement) -> None:
        self._config, self._placement = placement.config, placement
        self.hosts = placement.compiler.hosts

    def load_adapters(self) -> list[Adapter]:
        """Load the LoRA adapters that the flags name."""
        return []

    def start(self) -> None:
        """Compile the programs while other threads read the weights, unless the flags forbid it."""
        pending, self._pending = self._pending, []
        num_threads = startup_threads(self._config)
        with ThreadPoolExecutor(1, "weights") as thread:
            loading = thread.submit(lambda: [part.load(num_threads) for part in pending])
            try:
                if not self._config.parallel_startup:  # as it never is on several hosts
                    self.hosts.adopt(loading.result())
                self._warm_up(lambda: self._set_weights(*loading.result()))
                self._placement.compiler.wait_for_kernels()
            finally:
                for part in pending:
                    part.cancel()

    @abc.abstractmethod
    def _set_weights(self, *parts: Params) -> None:
        """Give the runners their weights. There is one part for each of `_pending`."""

    @abc.abstractmethod
    def _warm_up(self, have_weights: Callable[[], None]) -> None:
        """Compile every program, call `have_weights`, and run each program once."""

    def _check_window(self, longest: int) -> None:
        if (asked := self._config.max_model_len or 0) > longest:
            raise StartError(f"--max-model-len {asked} is over the model's {longest}")


class GenerationWorker(ModelWorker):
    """A model that generates, with its drafter, its scheduler and its adapters."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        draft: DraftSource | None,
        limits: Limits | None,
        placement: Placement,
    ) -> None:
        super().__init__(placement)
        config, compiler = placement.config, placement.compiler
        source, arch, vision = checkpoint.source, checkpoint.arch, checkpoint.vision
        self._check_window(arch.max_positions)
        stored = placement.tensors(source)
        if vision and stored.names() and not any(map(IN_TOWER.search, stored.names())):
            logger.info("This checkpoint was saved without its vision tower, so it reads only text")
            vision = None
        self.vision = vision
        arch = self._arch = settle_tying(arch, stored)
        target, weights = self._decoder(stored, arch)
        if draft and target.ops.has_invariant_kernels:
            draft = without_hedges(draft, config)
        model = Model(target, self._drafter_layers(draft))
        self._updater = Updater(placement, model.arch, vision, stored)
        self.adapters = bank = None
        if config.enable_lora:
            reader = AdapterReader(config, model.arch, stored, vision)
            bank = AdapterBank(compiler, model.ops, config.max_loras, reader.blank())
            has_digests = bool(config.kv_cache_dir) or config.data_parallel_size > 1
            self.adapters = Adapters(reader, bank, has_digests=has_digests)
        if draft and draft.is_built_in:
            weights += self._built_in_weights(draft, model, stored)
        self._pending, draft_model = [placement.params(weights, stored, arch, vision)], None
        if draft and draft.arch and not draft.is_built_in:
            with blamed_on(draft.source):
                tensors, layers = placement.tensors(draft.source), draft.layers[0]
                if model.drafter:
                    weights = [
                        *within("drafter/", "", drafter_weights(model.drafter.spec, tensors))
                    ]
                else:
                    decoder, weights = self._decoder(tensors, settle_tying(layers, tensors))
                    draft_model = Model(decoder)
                self._pending.append(placement.params(weights, tensors, layers, is_drafter=True))

        shapes = [pending.shapes for pending in self._pending]
        self.room = placement.room_beside([shapes, bank and bank.params])
        self.limits_within = functools.partial(
            choose_limits, config, arch, vision, draft, placement.dtype, placement.mesh
        )
        limits = limits or self.limits_within(self.room)
        encoder = VisionEncoder(compiler, vision, model.ops, limits) if vision else None
        self.scheduler = Scheduler(limits, config.enable_prefix_caching, config.max_loras)
        self.runner = StepRunner(
            compiler, model, limits, self.scheduler, encoder, bank, config.logprobs_mode
        )
        self._draft_runner = None
        if draft_model:
            draft_limits = drafting_limits(limits, draft_model.arch)
            self._draft_runner = ModelRunner(compiler, draft_model, draft_limits)
        self.offloader = Offloader(
            [*filter(None, [self.runner, encoder, self._draft_runner, bank])], compiler.hosts
        )
        self._assign_params(*shapes)
        self.speculator = None
        if draft:
            self.speculator = Speculator(config, self._drafter(draft), self.runner, self.scheduler)
        self.kv_store = None
        if config.offloads_kv:
            self.kv_store = KvStore(config, self.scheduler, KvCopies(self.runner))
        has_own_kv = draft and model.drafter and not draft.is_built_in
        self._kv_sources = [source, draft.source] if draft and has_own_kv else [source]

    def start(self) -> None:
        if not (self.kv_store and self._config.kv_cache_dir):
            return super().start()
        with ThreadPoolExecutor(1, "fingerprint") as thread:  # it reads all of a local checkpoint
            parts = self._config, self._kv_sources, self.runner, self.kv_store.copies
            identity = thread.submit(kv_identity, *parts)
            super().start()
        self.kv_store.identity = identity.result()

    def warmup_shapes(self) -> list[WarmupShape]:
        drafting = self.speculator.drafter.warmup_shapes() if self.speculator else ()
        copying = self.kv_store.copies.warmup_shapes() if self.kv_store else ()
        return [*self.runner.warmup_shapes(), *drafting, *copying]

    def load_adapters(self) -> list[Adapter]:
        if not self.adapters:
            return []
        named = self._config.lora_modules
        return [Adapter(name, self.adapters.load(name, path), path) for name, path in named]

    def prepare_updates(self) -> None:
        self._updater.prepare(self._target_params)

    def read_weights(self, folder: Path) -> dict[str, Any]:
        """Read a checkpoint of this model to the host, for `replace_weights`. Any thread may."""
        return self._updater.read_folder(folder, self._arch)

    def replace_weights(self, tree: Any) -> None:
        """Update the weights between steps. A tree that does not fit raises a ValueError."""
        changes, was_offloaded = self._updater.read(tree), not self.offloader.has_weights
        try:
            self._apply_changes(changes)
        finally:
            if was_offloaded:
                self.offloader.offload()

    def _apply_changes(self, changes: list[Change]) -> None:
        """Put the new weights in place, and compile again if their types have changed."""
        runner, offloader = self.runner, self.offloader
        old_types, is_awake = types_of(runner.params), offloader.has_pools
        offloader.restore_weights()
        try:
            # Old and new weights coexist until all are checked, and one is held three times.
            sizes = [sum(array.nbytes for array in change.arrays.values()) for change in changes]
            needed = min(sum(sizes), 2 * bytes_on_a_device(runner.params)) + 3 * max(sizes)
            if needed > free_bytes(runner.ops.mesh.local_devices[0]):
                self.scheduler.evict_all()
                offloader.free_pools()
            updated = self._updater.updated(self._target_params, changes)
            if self.hosts.count > 1 and types_of(updated) != types_of(self._target_params):
                raise ValueError("on several hosts, an update cannot change a matrix's type")
            self._assign_params(updated)
            self.scheduler.clear_cache()
            if self.kv_store:
                self.kv_store.forget()
        except Exception as error:
            release_frames(error)
            raise
        finally:
            if is_awake:
                offloader.restore()
        if types_of(runner.params) != old_types:
            for program in runner.compiler.programs:
                program.forget()
            self.scheduler.evict_all()
            offloader.free_pools()
            self._warm_up(lambda: None)
            self.prepare_updates()
            offloader.has_pools = is_awake
            if not is_awake:
                offloader.free_pools()

    @property
    def _target_params(self) -> Params:
        """The target model's weights, with the tower's under "vision" and without a drafter's."""
        runner = self.runner
        tower = {"vision": runner.encoder.params} if runner.encoder else {}
        return {name: part for name, part in runner.params.items() if name != "drafter"} | tower

    def _warm_up(self, have_weights: Callable[[], None]) -> None:
        def have_arrays() -> None:
            have_weights()
            self.runner.allocate()
            if self._draft_runner:
                self._draft_runner.allocate()

        timed = self.speculator is not None
        warm_up(self.runner.compiler, self.warmup_shapes(), have_arrays, timed=timed)

    def _set_weights(self, *parts: Params) -> None:
        self._assign_params(*parts)
        if self.runner.bank:
            self.runner.bank.allocate()

    def _assign_params(self, target: Params, drafter: Params | None = None) -> None:
        """Give each runner its weights. One that gets no new ones keeps those that it has."""
        runner, target = self.runner, dict(target)
        if runner.encoder and "vision" in target:
            runner.encoder.params = target.pop("vision")
        if self._draft_runner and drafter:
            self._draft_runner.params, drafter = drafter, None
        runner.params = runner.params | target | (drafter or {})

    def _decoder(self, tensors: Tensors, arch: Architecture) -> tuple[Decoder, list[Weight]]:
        placement = self._placement
        decoder = Decoder(placement.replicate_kv_heads(arch), placement.operations(arch))
        weights = [*decoder_weights(decoder.arch, tensors)]
        if decoder.ops.has_fp8_pool:
            weights += kv_scale_weights(decoder.arch, tensors)
        return decoder, weights

    def _drafter_layers(self, draft: DraftSource | None) -> BlockLayers | ChainLayers | None:
        """The drafter's layers, if they follow each step of the target."""
        if not (draft and isinstance(draft.arch, DrafterArchitecture)):
            return None
        with blamed_on(draft.source):
            layers = self._placement.replicate_kv_heads(draft.arch.layers)
            spec, ops = (
                dataclasses.replace(draft.arch, layers=layers),
                self._placement.operations(layers),
            )
        return (
            BlockLayers(spec, ops)
            if isinstance(spec, BlockArchitecture)
            else ChainLayers(spec, ops)
        )

    def _built_in_weights(self, draft: DraftSource, model: Model, stored: Tensors) -> list[Weight]:
        assert model.drafter
        with blamed_on(draft.source):
            return [*within("drafter/", "", drafter_weights(model.drafter.spec, stored))]

    def _drafter(self, draft: DraftSource) -> Drafter:
        runner, limits = self.runner, self.runner.limits
        if any(each.max_positions < limits.max_model_len for each in draft.layers):
            logger.warning("The drafter's context is shorter than ours; it drafts poorly past it")
        if self._draft_runner:
            return SmallModelDrafter(self._draft_runner, runner, self.scheduler)
        if isinstance(layers := runner.model.drafter, BlockLayers):
            return BlockDrafter(runner, layers)
        slots = self.scheduler.slots
        return ChainDrafter(runner, layers, slots) if layers else NgramDrafter(limits, slots)


class PoolingWorker(ModelWorker):
    """A decision or retrieval model, which reads whole prompts and has no KV cache."""

    def __init__(self, checkpoint: Checkpoint, limits: Limits | None, placement: Placement) -> None:
        super().__init__(placement)
        config, compiler = placement.config, placement.compiler
        stored, vision = checkpoint.arch, checkpoint.vision
        self.vision = vision
        head = checkpoint.decision or checkpoint.retrieval
        assert head
        longest = min(head.max_length or stored.max_positions, stored.max_positions)
        if checkpoint.retrieval and config.max_model_len:  # its published limit is only advice
            longest = stored.max_positions
        self._check_window(longest)
        _check_needs_no_cache(stored)
        arch, ops = placement.replicate_kv_heads(stored), placement.operations(stored)
        self._pending = [*self._readout(checkpoint), self._backbone(checkpoint, arch)]
        shapes = [pending.shapes for pending in self._pending]
        self.room = placement.room_beside(shapes)
        self.limits_within = functools.partial(
            choose_pooling_limits, config, arch, vision, longest, ops.mesh
        )
        if not limits or limits.max_model_len > longest:
            limits = self.limits_within(self.room)
        readout = Readout(arch, ops)
        if checkpoint.retrieval:
            readout = readout.clone(
                pooling=checkpoint.retrieval.pooling, dense=checkpoint.retrieval.dense
            )
        elif checkpoint.decision:
            readout = readout.clone(dtype=checkpoint.decision.readout_dtype)
        encoder = VisionEncoder(compiler, vision, ops, limits) if vision else None
        self.runner = PoolingRunner(
            compiler, arch, ops, limits, encoder, readout, is_causal=head.is_causal
        )
        self.offloader = Offloader([*filter(None, [self.runner, encoder])], compiler.hosts)
        self._set_weights(*shapes)

    def _set_weights(self, *parts: Params) -> None:
        runner = self.runner
        runner.params = {name: params for part in parts for name, params in part.items()}
        if runner.encoder:
            runner.encoder.params = runner.params.pop("vision")

    def _warm_up(self, have_weights: Callable[[], None]) -> None:
        warm_up(self._placement.compiler, [*self.runner.warmup_shapes()], have_weights, timed=False)

    def _readout(self, checkpoint: Checkpoint) -> list[PendingParams]:
        """An embedder's Dense modules or a decision model's head, which have files of their own."""
        placement, source, pending = self._placement, checkpoint.source, []
        for at, dense in enumerate(checkpoint.retrieval.dense if checkpoint.retrieval else ()):
            source.folder_with([dense.file_name])
            widths = {"linear": dense.out_width}
            weights = projection(f"dense_{at}", dense.in_width, widths, None, dense.has_bias)
            tensors = placement.tensors(source, dense.file_name)
            pending.append(PendingParams(weights, tensors, placement.storage(checkpoint.arch)))
        if not checkpoint.decision:
            return pending
        readout = Weight("readout/weight", {"weight": (NUM_CODES, checkpoint.arch.hidden_size)})
        dtype = jnp.dtype(checkpoint.decision.readout_dtype)
        storage = placement.storage(checkpoint.arch)._replace(dtype=dtype, is_compact=False)
        return [PendingParams([readout], placement.tensors(source, READOUT_FILE), storage)]

    def _backbone(self, checkpoint: Checkpoint, arch: Architecture) -> PendingParams:
        tensors = self._placement.tensors(checkpoint.source)
        has_head = bool(checkpoint.retrieval and checkpoint.retrieval.kind == "scorer")
        if arch.bert:
            weights = [*ENCODERS[arch.bert.kind].weights(arch, tensors, has_head=has_head)]
        else:
            weights = [*backbone_weights(arch, tensors, has_embedding=True)]
            if has_head:
                weights.append(Weight("readout/weight", {"score.weight": (1, arch.hidden_size)}))
        return self._placement.params(weights, tensors, checkpoint.arch, checkpoint.vision)


def _check_needs_no_cache(arch: Architecture) -> None:
    """Refuse the features that work only with a KV cache, which a pooling model lacks."""
    needs_pages = (a.latent or a.has_sinks or a.kv_layer is not None for a in arch.attentions)
    if arch.per_layer_vocab_size or arch.max_short_tokens or any(needs_pages):
        raise StartError(
            "a model for decisions or retrieval cannot have MLA, sinks, shared KV, "
            "per-layer inputs or LongRoPE"
        )
