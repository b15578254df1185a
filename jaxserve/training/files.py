"""A trainer's weights, read from a checkpoint and written as one."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from jaxserve.architectures.records import Architecture
from jaxserve.loading.storage import widened
from jaxserve.weights.converted import FORMAT_FILE
from jaxserve.weights.folders import new_folder, small_files
from jaxserve.weights.manifest import MANIFEST_FILE
from jaxserve.weights.source import Source, read_json
from jaxserve.weights.tensors import Shape, Tensors
from jaxserve.weights.tree import published_layout

SHARD_BYTES = 5 * 10**9  # the host holds one shard at a time


def read_floats(
    arch: Architecture, tensors: Tensors, name: str, shape: Shape
) -> dict[str, np.ndarray]:
    """One tensor of the weight map, widened if it is quantised, under its published names."""
    layout = published_layout(name, shape, tensors.names(), arch.names.alternates_gates)
    return layout.cut(np.asarray(widened(tensors.read(name, shape))))


def write_checkpoint(
    output: Path, source: Source, arch: Architecture, dtype: str, arrays: Iterable[tuple[str, Any]]
) -> None:
    """With the source's tokenizer, template and licence, and a config that fits the arrays."""
    files: dict[str, Path | bytes] = {
        name: path
        for name, path in small_files(source).items()
        if name not in (FORMAT_FILE, MANIFEST_FILE)
    }
    config = _described(read_json(source.settings_folder() / "config.json"), arch, dtype)
    files["config.json"] = json.dumps(config, indent=2).encode()
    with new_folder(output, files) as folder:
        weight_map, total = dict[str, str](), 0
        for number, shard in enumerate(_shards(arrays), 1):
            save_file(shard, last := folder / f"model-{number:05}.safetensors", {"format": "pt"})
            weight_map |= dict.fromkeys(shard, last.name)
            total += sum(array.nbytes for array in shard.values())
        if number == 1:
            last.rename(folder / "model.safetensors")
        else:
            index = {"metadata": {"total_size": total}, "weight_map": weight_map}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _described(config: Mapping[str, Any], arch: Architecture, dtype: str) -> dict[str, Any]:
    outdated = "quantization_config", "compression_config", "torch_dtype"
    own = {key: value for key, value in config.items() if key not in outdated}
    if isinstance(own.get("text_config"), dict):
        own["text_config"] = _described(own["text_config"], arch, dtype)
    return own | {"dtype": dtype, "tie_word_embeddings": arch.tied_head}


def _shards(arrays: Iterable[tuple[str, Any]]) -> Iterator[dict[str, np.ndarray]]:
    shard, num_bytes = dict[str, np.ndarray](), 0
    for name, array in arrays:
        if shard and num_bytes + array.nbytes > SHARD_BYTES:
            yield shard
            shard, num_bytes = {}, 0
        shard[name], num_bytes = np.asarray(array, order="C"), num_bytes + array.nbytes
    yield shard
