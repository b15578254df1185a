"""Load a model of any kind: check the flags against it, read its weights, and warm it up."""

import dataclasses
from pathlib import Path

from jaxserve.checkpoint.checkpoint import Checkpoint
from jaxserve.checkpoint.configs.decision import MAX_IMAGE_PIXELS, MIN_IMAGE_PIXELS
from jaxserve.checkpoint.configs.vision import Vision
from jaxserve.checkpoint.manifest import read_manifest, verify_files
from jaxserve.config import EngineConfig, Limits
from jaxserve.core.loading.draft_source import read_draft_source
from jaxserve.core.loading.model_worker import GenerationWorker, PoolingWorker
from jaxserve.core.loading.placement import Placement
from jaxserve.core.runtime.compiling.warmup import num_compilations
from jaxserve.errors import StartError
from jaxserve.link.messages import ModelCard
from jaxserve.text.decision_prompt import IMAGE_PAD, VIDEO_PAD
from jaxserve.text.rerank_template import QWEN3_TEMPLATE, with_template
from jaxserve.text.settings import TextSettings, read_model_text, read_text_settings
from jaxserve.text.tokenizer.tokenizer import Tokenizer

CPU_IMAGE_PIXELS = 2**20  # a block of the tower takes time quadratic in the pixels
GENERATION_FLAGS = (
    "draft",
    "kv_cache_tokens",
    "compress_reasoning",
    "max_image_pixels",
    "enable_lora",
    "kv_offloading_size",
    "kv_cache_dir",
    "default_chat_template_kwargs",
    "override_generation_config",
)


def load_model(
    config: EngineConfig, checkpoint: Checkpoint, limits: Limits | None, *, is_swap: bool
) -> tuple[ModelCard, GenerationWorker | PoolingWorker]:
    """Load a model and warm it up.

    `limits` are those of an earlier model of the same shape, if there was one.
    """
    placement = Placement(config, checks_numbers=is_swap)
    checkpoint, text, worker = build_worker(placement, checkpoint, limits)
    if checkpoint.decision and config.load_format != "dummy":
        verify_files(checkpoint.source)
    adapters = worker.load_adapters()  # first, so that a bad one is refused quickly
    worker.start()
    ops, name = worker.runner.ops, served_name(config, checkpoint)
    where = {
        "device": f"{ops.mesh.size} x {ops.mesh.devices.flat[0].device_kind}",
        "dtype": str(ops.dtype),
        "attention": ", ".join(filter(None, [ops.attention_name, ops.gpu_kernels])),
    }
    facts = worker.runner.limits, num_compilations(), where, text, adapters
    return ModelCard(config, name, checkpoint, *facts), worker


def build_worker(
    placement: Placement, checkpoint: Checkpoint, limits: Limits | None = None
) -> tuple[Checkpoint, TextSettings | Tokenizer, GenerationWorker | PoolingWorker]:
    """Check the flags against a model, and lay it out in shapes, with no weights read yet."""
    config = placement.config
    text = read_model_text(checkpoint, config)
    checkpoint = _with_rerank_template(config, checkpoint, text)
    _check_flags(config, checkpoint, text)
    draft = None
    if isinstance(text, TextSettings):
        draft = read_draft_source(config, checkpoint, text.tokenizer)
    if vision := checkpoint.vision:
        checkpoint = checkpoint._replace(vision=_sized_vision(vision, text, placement))
    worker = (
        PoolingWorker(checkpoint, limits, placement)
        if checkpoint.is_pooling
        else GenerationWorker(checkpoint, draft, limits, placement)
    )
    return checkpoint._replace(vision=worker.vision), text, worker


def _with_rerank_template(
    config: EngineConfig, checkpoint: Checkpoint, text: TextSettings | Tokenizer
) -> Checkpoint:
    """Give a decoder that reranks the template that it was trained on."""
    retrieval, arch, folder = checkpoint.retrieval, checkpoint.arch, checkpoint.folder
    if not retrieval or retrieval.kind == "embedder" or arch.bert:
        return checkpoint
    if isinstance(text, Tokenizer):
        text = read_text_settings(folder, config, arch.vocab_size)
    return checkpoint._replace(retrieval=with_template(retrieval, text, folder))


def _check_flags(
    config: EngineConfig, checkpoint: Checkpoint, text: TextSettings | Tokenizer
) -> None:
    """Refuse the flags that do not apply to this kind of model."""
    if config.logprobs_mode != "raw_logprobs" and (checkpoint.retrieval or checkpoint.decision):
        raise StartError("--logprobs-mode applies only to a model that generates")
    if config.enable_return_routed_experts and (
        checkpoint.is_pooling or not checkpoint.arch.expert_layers
    ):
        raise StartError("--enable-return-routed-experts needs a model that generates with experts")
    if config.auto_truncate and not checkpoint.retrieval:
        raise StartError("--auto-truncate applies only to a model that embeds or reranks")
    if isinstance(text, TextSettings):
        if config.permutation_average:
            raise StartError("--permutation-average applies to decision models only")
        if config.compress_reasoning and not (text.chat and text.chat.thoughts):
            raise StartError(
                "--compress-reasoning needs a chat model with tokens like <think> and </think>"
            )
        return
    retrieval = checkpoint.retrieval
    has_template = retrieval and retrieval.template not in (None, QWEN3_TEMPLATE)
    for flag in GENERATION_FLAGS if has_template else (*GENERATION_FLAGS, "chat_template"):
        if getattr(config, flag):
            kind = "retrieval" if retrieval else "decision"
            raise StartError(f"--{flag.replace('_', '-')} does not apply to a {kind} model")


def _sized_vision(vision: Vision, text: TextSettings | Tokenizer, placement: Placement) -> Vision:
    """Set the tower's limits on pixels: a decision model's fixed ones, or else the flag's."""
    if isinstance(text, Tokenizer):
        pad_ids = tuple(map(text.token_id, (IMAGE_PAD, VIDEO_PAD)))
        if pad_ids != (vision.image_id, vision.video_id):
            raise StartError(f"config.json: the image and video token ids must be {pad_ids}")
        return dataclasses.replace(vision, min_pixels=MIN_IMAGE_PIXELS, max_pixels=MAX_IMAGE_PIXELS)
    is_cpu = placement.mesh.devices.flat[0].platform == "cpu"
    max_pixels = placement.config.max_image_pixels
    if not max_pixels and is_cpu and vision.kind == "qwen":  # the others have small images or tiles
        max_pixels = CPU_IMAGE_PIXELS
    return vision.within(max_pixels) if max_pixels else vision


def served_name(config: EngineConfig, checkpoint: Checkpoint) -> str:
    if not checkpoint.decision:
        return config.served_model_name or config.model
    published = read_manifest(checkpoint.folder).get("model_name")
    return config.served_model_name or str(published or Path(config.model).resolve().name)
