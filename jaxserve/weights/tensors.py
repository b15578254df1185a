"""Named tensors, read one at a time: from safetensors files, from memory, or made up."""

import json
import math
import zlib
from pathlib import Path
from typing import Any, Protocol

import jax  # also teaches numpy the bfloat16 that safetensors asks it for
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxserve.errors import StartError
from jaxserve.weights.source import read_json

Shape = tuple[int, ...]


class Tensors(Protocol):
    def names(self) -> set[str]: ...

    def read(self, name: str, shape: Shape) -> np.ndarray: ...


def check_shape(name: str, stored: Shape | None, wanted: Shape, where: object) -> None:
    if stored is None:
        raise StartError(f"tensor {name} is missing from {where}")
    if stored != wanted:
        raise StartError(
            f"tensor {name} has shape {list(stored)}, but config.json implies {list(wanted)}"
        )


class SafetensorsFolder:
    def __init__(self, folder: Path, file_name: str | None = None) -> None:
        """Reads the model's files, or else the one that is named."""
        self._folder = folder
        self._paths: dict[str, Path] = {}
        self.shapes: dict[str, Shape] = {}
        for path in sorted(
            folder / name for name in ([file_name] if file_name else model_files(folder))
        ):
            if not path.is_file():
                raise StartError(f"the weights file {path} is missing")
            try:
                with safe_open(path, "numpy") as file:
                    for name in file.keys():  # noqa: SIM118  (it is not a mapping)
                        self._paths[name] = path
                        self.shapes[name] = tuple(file.get_slice(name).get_shape())
            except (SafetensorError, OSError) as error:
                raise StartError(f"{path} {_damage(path, error)}") from error

    def names(self) -> set[str]:
        return set(self._paths)

    def read(self, name: str, shape: Shape) -> np.ndarray:
        check_shape(name, self.shapes.get(name), shape, self._folder)
        # Opened anew each time, so that mapped pages do not pile up beside the placed weights.
        with safe_open(self._paths[name], "numpy") as file:
            header = file.get_slice(name)
            if header.get_dtype() not in ("BF16", "F16", "F32"):
                raise StartError(f"tensor {name} is {header.get_dtype()}, which is not supported")
            return file.get_tensor(name)


def model_files(folder: Path) -> set[str]:
    """As in transformers, a single file wins over an index, which may be left from an old save."""
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists() or not index.exists():
        return {"model.safetensors"}
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict):
        raise StartError(f"{index} has no weight_map")
    return set(map(str, files.values()))


def _damage(path: Path, error: Exception) -> str:
    """The library only says that a file is bad. Its header can tell which tensor was cut."""
    try:
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            data_bytes = path.stat().st_size - 8 - header_bytes
            header = json.loads(file.read(header_bytes if data_bytes >= 0 else 0))
        header.pop("__metadata__", None)
        ends = [(entry["data_offsets"][1], name) for name, entry in header.items()]
        _, name = min(end for end in ends if end[0] > data_bytes)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return f"is truncated or is not a safetensors file ({error})"
    return f"is truncated in tensor {name}; download or copy it again"


class TreeTensors:
    """Arrays in memory, under their published names. Nested keys are joined by dots."""

    def __init__(self, tree: Any) -> None:
        self._arrays = {
            jax.tree_util.keystr(path, simple=True, separator="."): array
            for path, array in jax.tree.leaves_with_path(tree)
        }

    def names(self) -> set[str]:
        return set(self._arrays)

    def read(self, name: str, shape: Shape) -> np.ndarray:
        array = self._arrays.get(name)
        check_shape(name, None if array is None else np.shape(array), shape, "the tree")
        tensor = np.asarray(array)
        if tensor.dtype.name not in ("bfloat16", "float16", "float32", "float64"):
            raise StartError(f"tensor {name} is {tensor.dtype}, which is not supported")
        return tensor


class DummyTensors:
    """Small repeatable noise, and ones for norms, at the speed of a memory copy."""

    def names(self) -> set[str]:
        return set()

    def read(self, name: str, shape: Shape) -> np.ndarray:
        if name.endswith("norm.weight"):
            return np.ones(shape, np.float32)
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        period = min(math.prod(shape), 262_147)  # a prime, so that no two rows are alike
        noise = 0.02 * rng.standard_normal(period, np.float32)
        return np.resize(noise.astype(jax.numpy.bfloat16), shape)
