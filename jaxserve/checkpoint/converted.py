"""Our own checkpoint format: the source's small files, and its tensors in Orbax.

Tensors keep their published names, shapes and dtypes. The engine's own layouts depend on the device
and the mesh, and stay free to change. Format 2 adds quantised tensors: the record gives the kind of
each, and its arrays are stored as NAME.codes, NAME.scale and so on. Without any, it is format 1.
"""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxserve.checkpoint.configs.records import Quantisation
from jaxserve.checkpoint.folders import new_folder
from jaxserve.checkpoint.quantisation.repacking import Reordered
from jaxserve.checkpoint.source import read_json
from jaxserve.checkpoint.tensors import Shape, StoredTensors, check_shape
from jaxserve.errors import StartError
from pallas_kernels.matmul.quantised import BITS, FACTORS, Quantised

FORMAT_FILE, WEIGHTS_FOLDER = "jaxserve.json", "weights"
FORMAT_VERSION, QUANTISED_VERSION = 1, 2
_PARTS = ("codes", "high", *FACTORS, "floats", "order")


def is_converted(folder: Path) -> bool:
    return (folder / FORMAT_FILE).exists()


def _orbax() -> Any:
    import orbax.checkpoint  # takes a second, which other checkpoints should not pay

    return orbax.checkpoint


class OrbaxFolder(StoredTensors):
    """The tensors of a checkpoint in our own format."""

    def __init__(self, folder: Path, scheme: Quantisation | None = None) -> None:
        """`scheme` is the quantisation that the source checkpoint was published with."""
        self._scheme = scheme
        record = read_json(folder / FORMAT_FILE)
        version, quantised = record.get("format_version"), record.get("quantised", {})
        if version not in (FORMAT_VERSION, QUANTISED_VERSION):
            raise StartError(
                f"{folder / FORMAT_FILE} has format_version {version}; "
                f"this release reads {FORMAT_VERSION} and {QUANTISED_VERSION}"
            )
        if not isinstance(quantised, dict) or bool(quantised) != (version == QUANTISED_VERSION):
            raise StartError(
                f"{folder / FORMAT_FILE}: quantised does not fit format_version {version}"
            )
        for kind in {*map(str, quantised.values())} - {*BITS, "float"}:
            raise StartError(f"{folder / FORMAT_FILE} has {kind} codes, which this release lacks")
        self._folder = (folder / WEIGHTS_FOLDER).resolve()
        self._checkpointer = _orbax().PyTreeCheckpointer()
        try:
            stored = self._checkpointer.metadata(self._folder).item_metadata.tree
            self._arrays = {
                name: jax.ShapeDtypeStruct(entry.shape, entry.dtype)
                for name, entry in stored.items()
            }
            self.shapes = {name: array.shape for name, array in self._arrays.items()}
            self._parts = {name: self._assemble(name, kind) for name, kind in quantised.items()}
        except Exception as error:  # Orbax passes on whatever its storage raises
            raise StartError(f"{self._folder} is missing or damaged: {error!s:.200}") from error

    def describe(self, name: str, shape: Shape) -> Any:
        if name not in self._parts:
            return super().describe(name, shape)
        check_shape(name, self.shapes[name], shape, self._folder)
        return jax.tree.map(self.raw_shape, self._parts[name])

    def read(self, name: str, shape: Shape) -> Any:
        self.describe(name, shape)
        tensor = jax.tree.map(self.read_raw, self._parts.get(name, name))
        if self._scheme and self._scheme.rule_for(name.removesuffix(".weight")).is_symmetric:
            return _centred(tensor)
        return tensor

    def raw_shape(self, name: str) -> jax.ShapeDtypeStruct:
        return self._arrays[name]

    def read_raw(self, name: str) -> np.ndarray:
        orbax = _orbax()
        wanted = {name: orbax.RestoreArgs(restore_type=np.ndarray)}
        args = orbax.args.PyTreeRestore({name: 0}, restore_args=wanted, partial_restore=True)
        try:
            return self._checkpointer.restore(self._folder, args)[name]
        except Exception as error:
            raise StartError(
                f"tensor {name} in {self._folder} is damaged: {error!s:.200}"
            ) from error

    def _assemble(self, name: str, kind: str) -> Any:
        """A quantised tensor with its arrays' names as leaves. It replaces them in `shapes`."""
        parts = {
            part: f"{name}.{part}" for part in _PARTS if self.shapes.pop(f"{name}.{part}", None)
        }
        order, floats = parts.pop("order", None), parts.pop("floats", None)
        matrix: Any = floats or Quantised(kind, **parts)
        self.shapes[name] = jax.tree.map(self.raw_shape, matrix).shape
        return Reordered(matrix, order) if order else matrix


def _centred(tensor: Any) -> Any:
    """Set the zeros of a symmetric GPTQ matrix to the middle code.

    Release 0.1.0 stored them as published, where they may all be off by one. Those of a matrix that
    `--quantization` rounded differ from each other, and are right.
    """
    if isinstance(tensor, Reordered):
        return tensor._replace(matrix=_centred(tensor.matrix))
    if isinstance(tensor, Quantised) and tensor.zero is not None and not np.ptp(tensor.zero):
        return dataclasses.replace(tensor, zero=np.full_like(tensor.zero, tensor.usual_zero))
    return tensor


def flatten(tensors: dict[str, Any]) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays to store, by name, and the fields that describe them in FORMAT_FILE."""
    arrays, kinds = {}, {}
    for name, tensor in tensors.items():
        if isinstance(tensor, np.ndarray):
            arrays[name] = tensor
            continue
        matrix, order = tensor if isinstance(tensor, Reordered) else (tensor, None)
        parts: dict[str, Any] = (
            {"kind": "float", "floats": matrix} if isinstance(matrix, np.ndarray) else vars(matrix)
        )
        kinds[name], parts = parts["kind"], parts | {"order": order}
        arrays |= {f"{name}.{part}": parts[part] for part in _PARTS if parts.get(part) is not None}
    if kinds:
        return arrays, {"format_version": QUANTISED_VERSION, "quantised": kinds}
    return arrays, {"format_version": FORMAT_VERSION}


def write_folder(output: Path, files: dict[str, Path | bytes], tensors: dict[str, Any]) -> None:
    with new_folder(output, files) as folder:
        _orbax().PyTreeCheckpointer().save(folder / WEIGHTS_FOLDER, tensors)
        for marker in folder.glob("*/commit_success.txt"):
            marker.write_bytes(b"")  # it names the scratch folder
