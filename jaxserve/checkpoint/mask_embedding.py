"""A block drafter's mask_embedding.pt, read without torch and without running its pickle's code."""

import collections
import io
import math
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from jaxserve.checkpoint.configs.block import MASK_EMBEDDING, MASK_FILE, read_mask_id
from jaxserve.checkpoint.configs.fields import Config
from jaxserve.checkpoint.tensors import AmendedTensors, ShapedTensors
from jaxserve.errors import StartError

MAX_RECORD_BYTES = 2**26
_STORAGES = {"BFloat16Storage": "bfloat16", "HalfStorage": "float16", "FloatStorage": "float32"}


def with_mask_embedding(tensors: ShapedTensors, folder: Path, config: Config) -> ShapedTensors:
    if not (path := folder / MASK_FILE).exists():
        return tensors
    try:
        with zipfile.ZipFile(path) as archive:
            saved = _TensorUnpickler(archive).load()
        saved = saved if isinstance(saved, dict) else {"embedding": saved}
        row = saved["embedding"].astype(np.float32)
    except Exception as error:  # a damaged pickle can raise anything
        raise StartError(f"{path} is not a vector saved by torch: {error!r:.200}") from error
    if saved.get("mask_token_id", mask_id := read_mask_id(config)) != mask_id:
        raise StartError(
            f"{MASK_FILE} is for token {saved['mask_token_id']}, but mask_token_id is {mask_id}"
        )
    return AmendedTensors(tensors, {MASK_EMBEDDING: lambda: row}, row.shape)


class _TensorUnpickler(pickle.Unpickler):
    """An unpickler that allows only the few names that `torch.save` writes for float tensors."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        self._archive, self._root = archive, name.removesuffix("data.pkl")
        super().__init__(io.BytesIO(self._record("data.pkl")))

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "collections.OrderedDict": collections.OrderedDict,
            "torch._utils._rebuild_tensor_v2": _vector,
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            **{f"torch.{storage}": dtype for storage, dtype in _STORAGES.items()},
        }
        if f"{module}.{name}" not in allowed:
            raise pickle.UnpicklingError(f"{module}.{name} is not allowed")
        return allowed[f"{module}.{name}"]

    def persistent_load(self, pid: Any) -> np.ndarray:
        _, dtype, key, *_ = pid
        return np.frombuffer(self._record(f"data/{key}"), dtype)

    def _record(self, name: str) -> bytes:
        if self._archive.getinfo(self._root + name).file_size > MAX_RECORD_BYTES:
            raise pickle.UnpicklingError(f"{name} is over {MAX_RECORD_BYTES} bytes")
        return self._archive.read(self._root + name)


def _vector(storage: np.ndarray, offset: int, shape: Any, strides: Any, *_: Any) -> np.ndarray:
    """Rebuild a vector from torch's storage, dropping axes of length 1."""
    (stride,) = (stride for length, stride in zip(shape, strides, strict=True) if length != 1)
    return storage[offset::stride][: math.prod(shape)]
