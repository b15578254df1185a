"""A GGUF file's tensors under the names, and in the order, that transformers has them."""

import math
from pathlib import Path
from typing import Any

import gguf
import jax
import numpy as np

from jaxserve.checkpoint.configs.families import read_architecture
from jaxserve.checkpoint.gguf.blocks import unpack_blocks
from jaxserve.checkpoint.gguf.families import FAMILIES
from jaxserve.checkpoint.gguf.header import FLOATS, HEADER_FILE, Entry
from jaxserve.checkpoint.gguf.views import View, views_of
from jaxserve.checkpoint.quantisation.repacking import (
    Reordered,
    describe_rows,
    gather_rows,
    zero_arrays,
)
from jaxserve.checkpoint.source import read_json
from jaxserve.checkpoint.tensors import Shape, check_shape, read_array
from jaxserve.errors import StartError


class GgufTensors:
    def __init__(self, folder: Path) -> None:
        """`folder` is the file's `settings_folder`."""
        config = read_json(folder / "config.json")
        arch, kind = read_architecture(config), config["model_type"]
        is_adjacent = any(f.has_adjacent_pairs for f in FAMILIES.values() if f.model_type == kind)
        self._views: dict[str, tuple[str, Entry, View]] = {}
        for stored, fields in read_json(folder / HEADER_FILE).items():
            entry = Entry(*fields)
            self._path = entry.path
            for name, view in views_of(stored, entry.shape, arch, is_adjacent):
                if view.rows is not None and view.rows.max() >= entry.shape[0]:
                    raise StartError(f"tensor {stored} has fewer rows than the file's keys imply")
                self._views[name] = stored, entry, view

    def names(self) -> set[str]:
        return set(self._views)

    def shape(self, name: str) -> Shape:
        _, entry, view = self._views[name]
        shape = [entry.shape[0] if view.rows is None else len(view.rows), *entry.shape[1:]]
        if view.lost_axis is not None:
            shape.insert(view.lost_axis, 1)
        return tuple(shape)

    def describe(self, name: str, shape: Shape) -> Any:
        _, entry, view = self._checked(name, shape)
        if entry.type in FLOATS:
            dtype = np.float32 if view.change else stored_shape(entry).dtype
            tensor = jax.ShapeDtypeStruct(shape, dtype)
        else:
            raw = zero_arrays(stored_shape(entry))
            tensor = describe_rows(lambda rows: unpack_blocks(entry.type, raw[rows]), shape)
        return (
            tensor
            if view.order is None
            else Reordered(tensor, jax.ShapeDtypeStruct(shape[1:], np.int32))
        )

    def read(self, name: str, shape: Shape) -> Any:
        stored, entry, view = self._checked(name, shape)
        raw = read_array(stored, Path(entry.path), entry.offset, stored_shape(entry))
        raw = raw if view.rows is None else raw[view.rows]
        if entry.type in FLOATS:
            tensor = (view.change(raw.astype(np.float32)) if view.change else raw).reshape(shape)
        else:
            tensor = gather_rows(lambda rows: unpack_blocks(entry.type, raw[rows]), shape)
        return tensor if view.order is None else Reordered(tensor, view.order)

    def _checked(self, name: str, shape: Shape) -> tuple[str, Entry, View]:
        check_shape(name, self.shape(name) if name in self._views else None, shape, self._path)
        stored, entry, view = self._views[name]
        if entry.type not in FLOATS and (len(shape) < 2 or view.lost_axis):
            raise StartError(f"tensor {stored} is {entry.type}, but only a matrix may be")
        return self._views[name]


def stored_shape(entry: Entry) -> jax.ShapeDtypeStruct:
    if entry.type in FLOATS:
        return jax.ShapeDtypeStruct(entry.shape, np.dtype(FLOATS[entry.type]))
    num_values, num_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[entry.type]]
    return jax.ShapeDtypeStruct(
        (math.prod(entry.shape[:-1]), entry.shape[-1] // num_values, num_bytes), np.uint8
    )
