"""Choose the reader of a checkpoint's tensors."""

from pathlib import Path

from jaxserve.architectures.fields import read_group
from jaxserve.architectures.quantisation import read_quantisation
from jaxserve.weights.converted import OrbaxFolder, is_converted
from jaxserve.weights.gguf.header import HEADER_FILE
from jaxserve.weights.gguf.tensors import GgufTensors
from jaxserve.weights.published import PublishedTensors
from jaxserve.weights.source import read_json
from jaxserve.weights.tensors import SafetensorsFolder, StoredTensors


def open_tensors(folder: Path) -> StoredTensors | PublishedTensors | GgufTensors:
    if is_converted(folder):
        return OrbaxFolder(folder)
    if (folder / HEADER_FILE).exists():
        return GgufTensors(folder)
    config, stored = read_json(folder / "config.json"), SafetensorsFolder(folder)
    scheme = read_quantisation(read_group(config, "text_config") | config)
    return PublishedTensors(stored, scheme) if scheme else stored
