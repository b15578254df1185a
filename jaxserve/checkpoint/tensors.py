"""Named tensors, read one at a time: from safetensors files, or made up."""

import abc
import json
import math
import re
import zlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxserve.checkpoint import own_rows
from jaxserve.checkpoint.quantisation.repacking import E4M3
from jaxserve.checkpoint.source import INDEX_FILE, read_json
from jaxserve.errors import StartError
from pallas_kernels.matmul.quantised import Quantised

Shape = tuple[int, ...]
MAX_HEADER_BYTES = 10**8  # the format's own limit
_FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_CODES = {
    "F8_E4M3": "float8_e4m3fn",
    "I8": "int8",
    "I32": "int32",
    "I64": "int64",
    "U8": "uint8",
    "BOOL": "bool",
}
# The modules that bring images and sound to a text model, as a pattern.
TOWERS = (
    "visual|vision_tower|vision_embedder|audio_tower|embed_vision|embed_audio|multi_modal_projector"
    "|vision_model|connector|mm_projector"
)
IN_TOWER = re.compile(rf"(^|\.)({TOWERS})(\.|$)")
_TOKEN_MAPS = "d2t", "t2d", "masked_embedding.token_ordering"  # a drafter's, of token ids


class Named(Protocol):
    def names(self) -> set[str]: ...


class Tensors(Named, Protocol):
    """Tensors that any thread may read. One that is missing or of another shape is refused.

    A tensor is an array of floats or a `Quantised`, and either may be `Reordered`.
    """

    def describe(self, name: str, shape: Shape) -> Any:
        """What `read` would give, with shapes in place of its arrays."""

    def read(self, name: str, shape: Shape) -> Any: ...


class ShapedTensors(Tensors, Protocol):
    def shape(self, name: str) -> Shape: ...


def check_shape(name: str, stored: Shape | None, wanted: Shape, where: object) -> None:
    if stored is None:
        raise StartError(f"tensor {name} is missing from {where}")
    if stored != wanted:
        raise StartError(
            f"tensor {name} has shape {list(stored)}, but config.json implies {list(wanted)}"
        )


class StoredTensors(abc.ABC):
    """Arrays in files. Only floats are tensors; the others are the raw parts of quantised ones."""

    shapes: dict[str, Shape]
    _folder: Path

    def names(self) -> set[str]:
        return set(self.shapes)

    def shape(self, name: str) -> Shape:
        check_shape(name, self.shapes.get(name), self.shapes.get(name, ()), self._folder)
        return self.shapes[name]

    def describe(self, name: str, shape: Shape) -> Any:
        check_shape(name, self.shapes.get(name), shape, self._folder)
        stored = self.raw_shape(name)
        if stored.dtype.name not in _FLOATS.values() and name not in _TOKEN_MAPS:
            kind = {v: k for k, v in _CODES.items()}.get(stored.dtype.name, stored.dtype)
            raise StartError(
                f"tensor {name} is {kind}, which is not supported "
                "without its scales and a quantization_config"
            )
        return stored

    def read(self, name: str, shape: Shape) -> Any:
        self.describe(name, shape)
        return self.read_raw(name)

    @abc.abstractmethod
    def raw_shape(self, name: str) -> jax.ShapeDtypeStruct: ...

    @abc.abstractmethod
    def read_raw(self, name: str) -> np.ndarray: ...


def read_array(name: str, path: Path, offset: int, like: jax.ShapeDtypeStruct) -> np.ndarray:
    """Read an array straight into one buffer.

    The libraries would map the file and then copy it, under the GIL.
    """
    try:
        size = like.size * like.dtype.itemsize
        if own_rows.is_partial():
            raw = np.asarray(np.memmap(path, np.uint8, "r", offset, size))
        else:
            raw = np.fromfile(path, np.uint8, size, offset=offset)
        return raw.view(like.dtype).reshape(like.shape)
    except (OSError, ValueError) as error:  # the file has changed since it was opened
        raise StartError(f"cannot read tensor {name} from {path}: {error}") from error


class _Stored(NamedTuple):
    path: Path
    offset: int
    dtype: str


class SafetensorsFolder(StoredTensors):
    def __init__(self, folder: Path, file_name: str | None = None) -> None:
        """Reads the model's files, or else the one that is named."""
        self._folder = folder
        self._stored: dict[str, _Stored] = {}
        self.shapes = {}
        for path in sorted(
            folder / name for name in ([file_name] if file_name else model_files(folder))
        ):
            if not path.is_file():
                raise StartError(f"the weights file {path} is missing")
            try:
                with safe_open(path, "numpy"):  # it checks the header against the file
                    start, header = _read_header(path)
            except (SafetensorError, OSError) as error:
                raise StartError(f"{path} {_damage(path, error)}") from error
            for name, entry in header.items():
                self._stored[name] = _Stored(path, start + entry["data_offsets"][0], entry["dtype"])
                self.shapes[name] = tuple(entry["shape"])

    def raw_shape(self, name: str) -> jax.ShapeDtypeStruct:
        shape, kind = self.shape(name), self._stored[name].dtype
        if not (dtype := (_FLOATS | _CODES).get(kind)):
            raise StartError(f"tensor {name} is {kind}, which is not supported")
        return jax.ShapeDtypeStruct(shape, np.dtype(dtype))

    def read_raw(self, name: str) -> np.ndarray:
        like, (path, offset, _) = self.raw_shape(name), self._stored[name]
        return read_array(name, path, offset, like)


def _read_header(path: Path) -> tuple[int, dict[str, Any]]:
    """The offset at which a safetensors file's data starts, and each tensor's entry."""
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(header_bytes, MAX_HEADER_BYTES)))
    header.pop("__metadata__", None)
    return 8 + header_bytes, header


def model_files(folder: Path) -> set[str]:
    """The names of the model's safetensors files.

    As in transformers, a single file wins over an index, which may be left from an old save.
    """
    index = folder / INDEX_FILE
    if (folder / "model.safetensors").exists() or not index.exists():
        return {"model.safetensors"}
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict):
        raise StartError(f"{index} has no weight_map")
    return set(map(str, files.values()))


def _damage(path: Path, error: Exception) -> str:
    """Say what is wrong with a file, naming the tensor that was cut, which the library does not."""
    try:
        start, header = _read_header(path)
        data_bytes = path.stat().st_size - start
        ends = [(entry["data_offsets"][1], name) for name, entry in header.items()]
        _, name = min(end for end in ends if end[0] > data_bytes)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return f"is truncated or is not a safetensors file ({error})"
    return f"is truncated in tensor {name}; download or copy it again"


class AmendedTensors:
    """Wraps tensors, to leave some out and to add float32 arrays of one shape."""

    def __init__(
        self,
        tensors: ShapedTensors,
        added: Mapping[str, Callable[[], np.ndarray]],
        shape: Shape,
        left_out: Collection[str] = (),
    ) -> None:
        self._tensors, self._added, self._shape = tensors, added, shape
        self._names = tensors.names().difference(left_out).union(added)

    def names(self) -> set[str]:
        return set(self._names)

    def shape(self, name: str) -> Shape:
        return self._shape if name in self._added else self._tensors.shape(name)

    def describe(self, name: str, shape: Shape) -> Any:
        if name not in self._added:
            return self._tensors.describe(name, shape)
        check_shape(name, self._shape, shape, "")
        return jax.ShapeDtypeStruct(shape, np.float32)

    def read(self, name: str, shape: Shape) -> Any:
        if name not in self._added:
            return self._tensors.read(name, shape)
        self.describe(name, shape)
        return self._added[name]()


class FiniteTensors:
    """Wraps tensors, to refuse one that holds a NaN or an infinity when it is read."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors

    def names(self) -> set[str]:
        return self._tensors.names()

    def describe(self, name: str, shape: Shape) -> Any:
        return self._tensors.describe(name, shape)

    def read(self, name: str, shape: Shape) -> Any:
        tensor = self._tensors.read(name, shape)
        arrays = jax.tree.leaves(tensor)
        if isinstance(tensor, Quantised) and tensor.kind == "fp8":
            arrays.append(tensor.codes.view(E4M3))
        with np.errstate(invalid="ignore"):
            if not all(np.isfinite(array).all() for array in arrays):
                raise StartError(f"tensor {name} holds a NaN or an infinity")
        return tensor


class DummyTensors:
    """Made-up weights: small repeatable noise, and ones for norms, as fast as a memory copy."""

    def names(self) -> set[str]:
        return set()

    def describe(self, name: str, shape: Shape) -> Any:
        return jax.ShapeDtypeStruct(shape, jax.numpy.bfloat16)

    def read(self, name: str, shape: Shape) -> np.ndarray:
        dtype = self.describe(name, shape).dtype
        if name in _TOKEN_MAPS:
            return np.zeros(shape, dtype)
        if re.search(r"norm(_\d)?\.weight$|scale$|scalar$", name):
            return np.ones(shape, dtype)
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        period = min(math.prod(shape), 262_147)  # a prime, so that no two rows are alike
        noise = (0.02 * rng.standard_normal(period, np.float32)).astype(dtype)
        return np.resize(noise.view(np.uint16), shape).view(dtype)  # integers copy without the GIL
