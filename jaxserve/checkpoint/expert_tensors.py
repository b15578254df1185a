"""The experts of a layer as one tensor for each projection, however they are stored."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxserve.checkpoint import own_rows
from jaxserve.checkpoint.tensors import Shape, check_shape
from jaxserve.errors import StartError

_ONE_EXPERT = re.compile(r"(?<=\.experts\.)\d+\.")
_BARE = re.compile(r"(.*\.experts\.(?:gate_up|down)_proj)(_bias)?")


class ExpertTensors:
    """Wraps tensors, to offer experts as `experts.PROJECTION.weight`, [N, out, in], and `.bias`.

    A checkpoint stores them one by one, as `experts.7.up_proj.weight`, or stacked under a bare name
    with no `.weight`. Bare tensors may be [N, in, out], as gpt-oss's and Qwen3-VL's are.
    """

    def __init__(self, tensors: Any) -> None:
        self._tensors, names = tensors, tensors.names()
        self._counts = Counter(
            _ONE_EXPERT.sub("", name) for name in names if _ONE_EXPERT.search(name)
        )
        self._bare = {stacked_name(name): name for name in names if _BARE.fullmatch(name)}
        self._transposed = {*self._stored_inputs_first()}
        self._names = set(map(stacked_name, names))

    def names(self) -> set[str]:
        return self._names

    def shape(self, name: str) -> Shape:
        if name in self._counts:
            return self._counts[name], *self._tensors.shape(one_expert(name, 0))
        return self._transpose_shape(name, self._tensors.shape(self._bare.get(name, name)))

    def describe(self, name: str, shape: Shape) -> Any:
        """The tensor's shapes. Of experts stored one by one, it looks only at the first."""
        if name in self._counts:
            check_shape(name, (self._counts[name], *shape[1:]), shape, "")
            first = self._tensors.describe(one_expert(name, 0), shape[1:])
            return jax.tree.map(
                lambda x: jax.ShapeDtypeStruct((shape[0], *x.shape), x.dtype), first
            )
        stored = self._tensors.describe(
            self._bare.get(name, name), self._transpose_shape(name, shape)
        )
        return jax.ShapeDtypeStruct(shape, stored.dtype) if name in self._transposed else stored

    def read(self, name: str, shape: Shape) -> Any:
        if name not in self._counts:
            stored = self._tensors.read(
                self._bare.get(name, name), self._transpose_shape(name, shape)
            )
            if name not in self._transposed:
                return stored
            transposed, at = np.empty(shape, stored.dtype), own_rows.among(shape[0])
            transposed[at.start : at.stop] = stored[at.start : at.stop].swapaxes(1, 2)
            return transposed
        stacked = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), self.describe(name, shape))
        for index in own_rows.among(shape[0]):
            with own_rows.reading(None):
                expert = self._tensors.read(one_expert(name, index), shape[1:])
            if _signature(expert, 0) != _signature(stacked, 1):
                raise StartError(
                    f"tensor {one_expert(name, index)} is not of the same type as expert 0's"
                )
            for array, part in zip(jax.tree.leaves(stacked), jax.tree.leaves(expert), strict=True):
                array[index] = part
        return stacked

    def _stored_inputs_first(self) -> Iterator[str]:
        """Only then is gate_up_proj's middle axis as long as down_proj's last."""
        for up in (name for name in self._bare if name.endswith("gate_up_proj.weight")):
            if (down := up.replace("gate_up_proj", "down_proj")) in self._bare:
                up_shape, down_shape = (self._tensors.shape(self._bare[x]) for x in (up, down))
                if up_shape[1:2] == down_shape[2:]:
                    yield from (up, down)

    def _transpose_shape(self, name: str, shape: Shape) -> Shape:
        return (*shape[:1], *shape[:0:-1]) if name in self._transposed else shape


def stacked_name(name: str) -> str:
    """The name of a stored tensor once the experts are stacked."""
    if bare := _BARE.fullmatch(name):
        return f"{bare[1]}.{'bias' if bare[2] else 'weight'}"
    return _ONE_EXPERT.sub("", name)


def one_expert(name: str, index: int) -> str:
    return name.replace(".experts.", f".experts.{index}.")


def _signature(tensor: Any, first_axis: int) -> Any:
    leaves, structure = jax.tree.flatten(tensor)
    return structure, [(leaf.shape[first_axis:], leaf.dtype) for leaf in leaves]
