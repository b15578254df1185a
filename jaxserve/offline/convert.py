"""Convert a hub id, a folder or a GGUF file to a self-contained Orbax checkpoint."""

import json
from pathlib import Path
from typing import Any

from tqdm import tqdm

from jaxserve.checkpoint.checkpoint import read_checkpoint
from jaxserve.checkpoint.configs.drafters import is_drafter
from jaxserve.checkpoint.converted import FORMAT_FILE, flatten, is_converted, write_folder
from jaxserve.checkpoint.folders import check_unused, small_files
from jaxserve.checkpoint.gguf.header import parts_of
from jaxserve.checkpoint.manifest import sha256_of, verify_files
from jaxserve.checkpoint.opening import open_tensors
from jaxserve.checkpoint.quantisation.rounding import QuantisingTensors, rounds
from jaxserve.checkpoint.source import Source, read_config
from jaxserve.checkpoint.tensors import Tensors, model_files
from jaxserve.errors import StartError


def convert(source: Source, output: Path, quantization: str | None = None) -> int:
    """Write the checkpoint to the new folder `output`, and return its number of tensors."""
    output = output.resolve()
    check_unused(output, "--output")
    folder = source.settings_folder()
    if is_converted(folder):
        raise StartError(f"--model {source.model} is converted already")
    if not is_drafter(read_config(folder, required=True)):
        checkpoint = read_checkpoint(source)  # refuses what could not be served
        quantization = quantization if rounds(quantization, checkpoint.arch.quantisation) else None
        if checkpoint.decision:
            verify_files(source)
    stored, small = open_tensors(source.weights_folder()), small_files(source)
    reader: Tensors = QuantisingTensors(stored, quantization) if quantization else stored
    names = tqdm(
        sorted(name for name in stored.names() if not name.endswith("position_ids")),
        desc="Reading",
        leave=False,
        disable=None,
    )
    tensors = {name: reader.read(name, stored.shape(name)) for name in names}
    arrays, record = flatten(tensors)
    record = _origin(source, folder, small, quantization) | record
    write_folder(output, {**small, FORMAT_FILE: json.dumps(record, indent=2).encode()}, arrays)
    return len(tensors)


def _origin(
    source: Source, folder: Path, small: dict[str, Path], quantization: str | None
) -> dict[str, Any]:
    """The record of where a converted checkpoint came from, and of what was changed."""
    if gguf := source.gguf_file:
        files, root = [gguf.with_name(name) for name in parts_of(gguf.name)], gguf.parent
    else:
        files, root = [folder / name for name in sorted({*small, *model_files(folder)})], folder
    is_local = (path := Path(source.model).expanduser()).exists()
    values = (
        f"matrices of more bits rounded to {quantization}" if quantization else "values unchanged"
    )
    kind = "GGUF" if gguf else "safetensors"
    hashed = tqdm(files, desc="Hashing", leave=False, disable=None)
    return {
        "source": path.resolve().name if is_local else source.model,
        "revision": None
        if is_local
        else next(p.name for p in (root, *root.parents) if p.parent.name == "snapshots"),
        "changes": f"The tensors were copied from {kind} to Orbax, {values}.",
        "source_sha256": {str(file.relative_to(root)): sha256_of(file) for file in hashed},
    }
