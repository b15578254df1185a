"""From a hub id or a folder to a self-contained Orbax checkpoint."""

import json
from pathlib import Path

from tqdm import tqdm

from jaxserve.architectures.block import is_block_drafter
from jaxserve.architectures.decision import DECISION_FILE, READOUT_FILE
from jaxserve.errors import StartError
from jaxserve.weights.checkpoint import read_checkpoint
from jaxserve.weights.converted import FORMAT_FILE, FORMAT_VERSION, is_converted, write_folder
from jaxserve.weights.manifest import sha256_of, verify_files
from jaxserve.weights.source import LICENCES, SETTINGS, Source, read_json
from jaxserve.weights.tensors import SafetensorsFolder, model_files


def convert(source: Source, output: Path) -> int:
    """-> the number of tensors."""
    output = output.resolve()
    if output.is_mount():
        raise StartError(f"--output {output} is a mount point; give a folder inside it")
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise StartError(f"--output {output} exists; give a new or empty folder")
    folder = source.settings_folder()
    if is_converted(folder):
        raise StartError(f"--model {source.model} is converted already")
    if not is_block_drafter(read_json(folder / "config.json", required=True)):
        read_checkpoint(source)  # refuses what could not be served
    if (folder / DECISION_FILE).exists():
        verify_files(source)
    source.licence_folder()
    stored = SafetensorsFolder(source.weights_folder())
    patterns = [*SETTINGS, *LICENCES, READOUT_FILE]
    small = {path.name: path for each in patterns for path in folder.glob(each) if path.is_file()}
    hashed = tqdm(sorted({*small, *model_files(folder)}), desc="Hashing", leave=False, disable=None)
    is_local = Path(source.model).expanduser().is_dir()
    record = {
        "format_version": FORMAT_VERSION,
        "source": folder.resolve().name if is_local else source.model,
        "revision": None if is_local else folder.name,
        "changes": "The tensors were copied from safetensors to Orbax, values unchanged.",
        "source_sha256": {name: sha256_of(folder / name) for name in hashed},
    }
    shapes = tqdm(stored.shapes.items(), desc="Reading", leave=False, disable=None)
    tensors = {name: stored.read(name, shape) for name, shape in shapes}
    write_folder(output, {**small, FORMAT_FILE: json.dumps(record, indent=2).encode()}, tensors)
    return len(tensors)
