"""What a checkpoint is, from its small files alone."""

from pathlib import Path
from typing import NamedTuple

from jaxserve.architectures.families import read_architecture
from jaxserve.architectures.records import Architecture
from jaxserve.architectures.retrieval import Retrieval, read_retrieval
from jaxserve.architectures.vision import Vision, read_vision
from jaxserve.weights.source import Source, read_json


class Checkpoint(NamedTuple):
    source: Source
    folder: Path
    arch: Architecture
    vision: Vision | None
    retrieval: Retrieval | None = None

    @property
    def shape(self) -> tuple[Architecture, Vision | None, Retrieval | None]:
        """All that its programs depend on."""
        return self.arch, self.vision, self.retrieval


def read_checkpoint(source: Source, task: str = "auto") -> Checkpoint:
    folder = source.settings_folder()
    config = read_json(folder / "config.json", required=True)
    arch = read_architecture(config)
    processor = {
        "image_processor": read_json(folder / "preprocessor_config.json"),
        "video_processor": read_json(folder / "video_preprocessor_config.json"),
    } | read_json(folder / "processor_config.json")
    modules = source.modules()
    retrieval = read_retrieval(
        config, arch, modules, lambda name: read_json(folder / name), task, source.model
    )
    vision = None if retrieval else read_vision(config, processor, arch)
    return Checkpoint(source, folder, arch, vision, retrieval)
