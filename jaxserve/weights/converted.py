"""Our own checkpoint format: the source's small files, and its tensors in Orbax.

Tensors keep their published names, shapes and dtypes. The engine's own layouts depend on the device
and the mesh, and stay free to change.
"""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from jaxserve.errors import StartError
from jaxserve.weights.source import read_json
from jaxserve.weights.tensors import Shape, check_shape

FORMAT_FILE, WEIGHTS_FOLDER = "jaxserve.json", "weights"
FORMAT_VERSION = 1


def is_converted(folder: Path) -> bool:
    return (folder / FORMAT_FILE).exists()


def _orbax() -> Any:
    import orbax.checkpoint  # takes a second, which other checkpoints should not pay

    return orbax.checkpoint


class OrbaxFolder:
    def __init__(self, folder: Path) -> None:
        version = read_json(folder / FORMAT_FILE).get("format_version")
        if version != FORMAT_VERSION:
            raise StartError(
                f"{folder / FORMAT_FILE} has format_version {version}; "
                f"this release reads {FORMAT_VERSION}"
            )
        self._path = (folder / WEIGHTS_FOLDER).resolve()
        self._checkpointer = _orbax().PyTreeCheckpointer()
        try:
            stored = self._checkpointer.metadata(self._path).item_metadata.tree
            self.shapes = {name: tuple(entry.shape) for name, entry in stored.items()}
            self._dtypes = {name: np.dtype(entry.dtype) for name, entry in stored.items()}
        except Exception as error:  # Orbax passes on whatever its storage raises
            raise StartError(f"{self._path} is missing or damaged: {error!s:.200}") from error

    def names(self) -> set[str]:
        return set(self.shapes)

    def dtype(self, name: str, shape: Shape) -> np.dtype:
        check_shape(name, self.shapes.get(name), shape, self._path)
        return self._dtypes[name]

    def read(self, name: str, shape: Shape) -> np.ndarray:
        check_shape(name, self.shapes.get(name), shape, self._path)
        orbax = _orbax()
        wanted = {name: orbax.RestoreArgs(restore_type=np.ndarray)}
        args = orbax.args.PyTreeRestore({name: 0}, restore_args=wanted, partial_restore=True)
        try:
            return self._checkpointer.restore(self._path, args)[name]
        except Exception as error:
            raise StartError(f"tensor {name} in {self._path} is damaged: {error!s:.200}") from error


def write_folder(output: Path, files: dict[str, Path | bytes], tensors: dict[str, Any]) -> None:
    """The folder appears whole, or not at all."""
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", f".{output.name}.", output.parent) as scratch:
            folder = Path(scratch).resolve() / "checkpoint"
            folder.mkdir()
            for name, content in files.items():
                if isinstance(content, Path):
                    shutil.copyfile(content, folder / name)
                else:
                    (folder / name).write_bytes(content)
            _orbax().PyTreeCheckpointer().save(folder / WEIGHTS_FOLDER, tensors)
            for marker in folder.glob("*/commit_success.txt"):
                marker.write_bytes(b"")  # it names this scratch folder
            for path in filter(Path.is_file, folder.rglob("*")):
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            folder.rename(output)
    except (OSError, ValueError) as error:  # Orbax's storage reports a full disk as a ValueError
        raise StartError(f"cannot write {output}: {error!s:.300}") from error
