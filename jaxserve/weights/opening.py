"""Choose the reader of a checkpoint's tensors."""

from pathlib import Path

from jaxserve.architectures.fields import with_defaults
from jaxserve.architectures.quantisation import read_quantisation
from jaxserve.weights.converted import OrbaxFolder, is_converted
from jaxserve.weights.experts import ExpertStacks
from jaxserve.weights.gguf.header import HEADER_FILE
from jaxserve.weights.gguf.tensors import GgufTensors
from jaxserve.weights.mxfp4 import Mxfp4Tensors
from jaxserve.weights.published import PublishedTensors
from jaxserve.weights.source import read_json
from jaxserve.weights.tensors import SafetensorsFolder, Tensors


def open_tensors(folder: Path) -> ExpertStacks:
    return ExpertStacks(_open(folder))


def _open(folder: Path) -> Tensors:
    if is_converted(folder):
        return OrbaxFolder(folder)
    if (folder / HEADER_FILE).exists():
        return GgufTensors(folder)
    config, stored = read_json(folder / "config.json"), SafetensorsFolder(folder)
    if not (scheme := read_quantisation(with_defaults(config))):
        return stored
    return Mxfp4Tensors(stored) if scheme.layout == "mxfp4" else PublishedTensors(stored, scheme)
