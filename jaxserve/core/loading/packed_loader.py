"""From the user's settings to a warm runner of whole prompts, for decisions or retrieval."""

import jax.numpy as jnp

from jaxserve.checkpoint.checkpoint import Checkpoint
from jaxserve.checkpoint.configs.decision import NUM_CODES, READOUT_FILE, DecisionConfig
from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.checkpoint.configs.retrieval import Retrieval
from jaxserve.checkpoint.manifest import verify_files
from jaxserve.config import EngineConfig, Limits
from jaxserve.core.loading.capacity import choose_decision_limits
from jaxserve.core.loading.model_worker import check_window, loading_beside
from jaxserve.core.loading.params import PendingParams, Storage
from jaxserve.core.loading.placement import Placement
from jaxserve.core.runtime.compiling.warmup import warm_up
from jaxserve.core.runtime.pooling_runner import PoolingRunner
from jaxserve.core.runtime.vision_encoder import VisionEncoder
from jaxserve.errors import StartError
from jaxserve.models.bert import bert_weights
from jaxserve.models.weight_maps.decoder_map import backbone_weights
from jaxserve.models.weight_maps.weight import Params, Weight
from jaxserve.ops.matrices import Dense


def load_packed(
    config: EngineConfig,
    checkpoint: Checkpoint,
    head: DecisionConfig | Retrieval,
    limits: Limits | None,
    placement: Placement,
) -> PoolingRunner:
    stored, vision = checkpoint.arch, checkpoint.vision
    longest = min(head.max_length or stored.max_positions, stored.max_positions)
    if isinstance(head, Retrieval) and config.max_model_len:  # its own limit is only advice
        longest = stored.max_positions
    check_window(config, longest)
    _check_layers(stored)
    arch, ops = placement.replicate_kv_heads(stored), placement.operations(stored)
    pending = _pending(config, checkpoint, arch, head, placement)
    room = placement.room_beside([each.shapes for each in pending])
    if not limits or limits.max_model_len > longest:
        limits = choose_decision_limits(config, arch, vision, longest, ops.mesh, room)
    compiler, pooling = placement.compiler, head.pooling if isinstance(head, Retrieval) else "last"
    encoder = VisionEncoder(compiler, vision, ops, {}, limits) if vision else None
    runner = PoolingRunner(
        compiler, arch, ops, {}, limits, encoder, is_causal=head.is_causal, pooling=pooling
    )

    def hand_out(parts: list[Params]) -> None:
        runner.params = {name: own for part in parts for name, own in part.items()}
        if encoder:
            encoder.params = runner.params.pop("vision")

    hand_out([each.shapes for each in pending])
    with loading_beside(config, compiler, pending) as loading:
        warm_up(
            compiler, [*runner.warmup_shapes()], lambda: hand_out(loading.result()), timed=False
        )
    return runner


def _check_layers(arch: Architecture) -> None:
    needs_pages = (a.window or a.has_sinks or a.kv_layer is not None for a in arch.attentions)
    if arch.per_layer_vocab_size or arch.max_short_tokens or any(needs_pages):
        raise StartError(
            "a model for decisions or retrieval cannot have windows, sinks, shared KV, "
            "per-layer inputs or LongRoPE"
        )


def _pending(
    config: EngineConfig,
    checkpoint: Checkpoint,
    arch: Architecture,
    head: DecisionConfig | Retrieval,
    placement: Placement,
) -> list[PendingParams]:
    source, pending = checkpoint.source, []
    if isinstance(head, DecisionConfig):
        if config.load_format != "dummy":
            verify_files(source)
        readout = Weight("readout/weight", {"weight": (NUM_CODES, arch.hidden_size)})
        storage = Storage(placement.mesh, jnp.dtype(head.readout_dtype), Dense)
        pending.append(PendingParams([readout], placement.tensors(source, READOUT_FILE), storage))
    tensors, scores = (
        placement.tensors(source),
        isinstance(head, Retrieval) and head.kind == "scorer",
    )
    if arch.bert:
        weights = [*bert_weights(arch, tensors, has_head=scores)]
    else:
        weights = [*backbone_weights(arch, tensors, has_embedding=True)]
        weights += [Weight("readout/weight", {"score.weight": (1, arch.hidden_size)})] * scores
    return [*pending, placement.params(weights, tensors, checkpoint.arch, checkpoint.vision)]
