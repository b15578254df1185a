"""Describe a checkpoint from its small files alone: its architecture, and its kind of model."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from jaxserve.checkpoint.configs.decision import DECISION_FILE, DecisionConfig, read_decision_config
from jaxserve.checkpoint.configs.families import read_architecture
from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.checkpoint.configs.retrieval import Retrieval, is_bidirectional, read_retrieval
from jaxserve.checkpoint.configs.vision import Vision, read_vision
from jaxserve.checkpoint.other_tokenizer import read_vocabulary
from jaxserve.checkpoint.source import Source, read_config, read_json
from jaxserve.config import EngineConfig
from jaxserve.errors import StartError


class Checkpoint(NamedTuple):
    """What a checkpoint's small files say. `folder` holds those files."""

    source: Source
    folder: Path
    arch: Architecture
    vision: Vision | None
    retrieval: Retrieval | None = None
    decision: DecisionConfig | None = None

    @property
    def is_pooling(self) -> bool:
        """Whether it gives one vector for a whole prompt, where other models generate.

        A reranker that answers "yes" or "no" runs as a model that generates.
        """
        return bool(self.decision or (self.retrieval and self.retrieval.kind != "judge"))

    @property
    def task(self) -> str:
        """What it is for: "generate", "embed", "score" or "decide"."""
        if self.retrieval:
            return "embed" if self.retrieval.kind == "embedder" else "score"
        return "decide" if self.decision else "generate"

    @property
    def shape(self) -> tuple[Architecture, Vision | None, Retrieval | None, bool]:
        """Everything that its compiled programs depend on."""
        return self.arch, self.vision, self.retrieval, self.is_pooling


def configured_checkpoint(config: EngineConfig, *, is_swap: bool = False) -> Checkpoint:
    """Read the checkpoint that the flags name.

    A model that is swapped in ignores `--tokenizer` if that has under half of its vocabulary.
    """
    source = Source(config.model, config.revision, tokenizer=config.tokenizer)
    if is_swap and source.tokenizer is not None:
        model_vocabulary, flag_vocabulary = map(
            read_vocabulary, (source.original_settings_folder(), source.settings_folder())
        )
        if len(model_vocabulary.items() & flag_vocabulary.items()) < len(model_vocabulary) / 2:
            source = dataclasses.replace(source, tokenizer=None)
    return read_checkpoint(source, config.task, has_tower=not config.language_model_only)


def read_checkpoint(source: Source, task: str = "auto", *, has_tower: bool = True) -> Checkpoint:
    folder = source.settings_folder()
    config = read_config(folder, required=True)
    arch = read_architecture(config)
    if source.tokenizer is not None and (size := len(read_vocabulary(folder))) > arch.vocab_size:
        raise StartError(
            f"--tokenizer {source.tokenizer} has {size} tokens, and the model {arch.vocab_size}"
        )
    processor = {
        "image_processor": read_json(folder / "preprocessor_config.json"),
        "video_processor": read_json(folder / "video_preprocessor_config.json"),
    } | read_json(folder / "processor_config.json")
    modules = source.modules()
    retrieval = read_retrieval(
        config, arch, modules, lambda name: read_json(folder / name), task, source.model
    )
    decision = None
    if not retrieval and (folder / DECISION_FILE).exists():
        decision = read_decision_config(read_json(folder / DECISION_FILE))
    if not (retrieval or decision) and is_bidirectional(config):
        raise StartError(
            "config.json: with attention that is not causal it cannot generate; use --task embed"
        )
    vision = read_vision(config, processor, arch) if has_tower and not retrieval else None
    return Checkpoint(source, folder, arch, vision, retrieval, decision)
