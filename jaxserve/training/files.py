"""A trainer's weights, read from a checkpoint and written as one."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import save_file

from jaxserve.checkpoint.configs.quantisation import SIDE_FILES
from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.checkpoint.converted import FORMAT_FILE
from jaxserve.checkpoint.expert_tensors import ExpertTensors
from jaxserve.checkpoint.folders import new_folder, small_files
from jaxserve.checkpoint.manifest import MANIFEST_FILE
from jaxserve.checkpoint.quantisation.kv_scales import KV_SCALE
from jaxserve.checkpoint.source import Source, read_json
from jaxserve.core.loading.params import read_floats
from jaxserve.models.weight_maps.decoder_map import decoder_weights, head_name

SHARD_BYTES = 5 * 10**9  # the host holds one shard at a time


class Remainder(NamedTuple):
    """What a checkpoint has besides its trained tensors.

    It is read when the model loads, since a trainer may delete the checkpoint that it resumed from.
    """

    config: Mapping[str, Any]
    files: dict[str, bytes]  # the tokenizer, the template and the licence
    arrays: dict[str, np.ndarray]  # such as a vision tower


def read_remainder(source: Source, arch: Architecture, tensors: ExpertTensors) -> Remainder:
    paths, arrays = small_files(source), dict[str, np.ndarray]()
    outdated = {FORMAT_FILE, MANIFEST_FILE, *SIDE_FILES}
    files = {name: paths[name].read_bytes() for name in paths.keys() - outdated}
    trained = (weight.sources for weight in decoder_weights(arch, tensors))
    for name in sorted(tensors.names().difference([head_name(tensors)], *trained)):
        if not (name.endswith("position_ids") or KV_SCALE.search(name)):
            arrays |= read_floats(arch, tensors, name, tensors.shape(name))
    return Remainder(read_json(paths["config.json"]), files, arrays)


def write_checkpoint(
    remainder: Remainder,
    arch: Architecture,
    dtype: str,
    output: Path,
    trained: Iterable[tuple[str, np.ndarray]],
) -> None:
    config = _config_to_save(remainder.config, arch, dtype)
    files = remainder.files | {"config.json": json.dumps(config, indent=2).encode()}
    arrays = itertools.chain(trained, remainder.arrays.items())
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


def _config_to_save(config: Mapping[str, Any], arch: Architecture, dtype: str) -> dict[str, Any]:
    outdated = "quantization_config", "compression_config", "torch_dtype"
    kept = {key: value for key, value in config.items() if key not in outdated}
    if isinstance(kept.get("text_config"), dict):
        kept["text_config"] = _config_to_save(kept["text_config"], arch, dtype)
    return kept | {"dtype": dtype, "tie_word_embeddings": arch.tied_head}


def _shards(arrays: Iterable[tuple[str, Any]]) -> Iterator[dict[str, np.ndarray]]:
    shard, num_bytes = dict[str, np.ndarray](), 0
    for name, array in arrays:
        if shard and num_bytes + array.nbytes > SHARD_BYTES:
            yield shard
            shard, num_bytes = {}, 0
        shard[name], num_bytes = np.asarray(array, order="C"), num_bytes + array.nbytes
    yield shard
