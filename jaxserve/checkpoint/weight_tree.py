"""Tensors in memory, under a checkpoint's names. They stay where they are, and may be traced."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jaxserve.checkpoint.expert_tensors import one_expert, stacked_name
from jaxserve.checkpoint.tensors import Shape

Form = Literal["whole", "apart", "turned"]
_EXPERT_TENSOR = re.compile(r"(.*\.experts\.)(\w+_proj|w[123])\.(weight|bias)")
_FLOATS = ("bfloat16", "float16", "float32", "float64")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pieces:
    """The arrays that make one tensor of the weight map."""

    arrays: list[Any]
    form: Form = field(metadata={"static": True})

    def whole(self) -> Array:
        array = jnp.stack(self.arrays) if self.form == "apart" else jnp.asarray(self.arrays[0])
        return array.swapaxes(1, 2) if self.form == "turned" else array


class Layout(NamedTuple):
    """The names and shapes of a tensor's pieces. Only experts differ from the weight map.

    Theirs may be "apart", with an array for each expert, or "turned", as [N, in, out].
    """

    shapes: dict[str, Shape]
    form: Form = "whole"

    def cut(self, tensor: np.ndarray) -> dict[str, np.ndarray]:
        tensor = tensor.swapaxes(1, 2) if self.form == "turned" else tensor
        return dict(zip(self.shapes, tensor if self.form == "apart" else [tensor], strict=True))


def published_layout(name: str, shape: Shape, names: Collection[str], inputs_first: bool) -> Layout:
    """How transformers saves the tensor `name`, in a checkpoint whose tensors are `names`.

    `inputs_first` is true of gpt-oss's experts.
    """
    if not (match := _EXPERT_TENSOR.fullmatch(name)):
        return Layout({name: shape})
    return (
        _bare(match, shape, inputs_first)
        if f"{match[1]}gate_up_proj.weight" in names
        else _apart(name, shape)
    )


def _apart(name: str, shape: Shape) -> Layout:
    return Layout({one_expert(name, index): shape[1:] for index in range(shape[0])}, "apart")


def _bare(match: re.Match[str], shape: Shape, inputs_first: bool) -> Layout:
    name = match[1] + match[2]
    if match[3] == "bias":
        return Layout({f"{name}_bias": shape})
    return (
        Layout({name: (shape[0], shape[2], shape[1])}, "turned")
        if inputs_first
        else Layout({name: shape})
    )


def named_arrays(tree: Any) -> dict[str, Any]:
    """A pytree's arrays by dotted name, without Flax's "params" and its variables' boxes."""
    arrays = {}
    for path, array in jax.tree.leaves_with_path(tree):
        if not path:
            raise ValueError(f"weights must be a tree of named arrays, not a {type(tree).__name__}")
        is_boxed = path[-1:] == (jax.tree_util.GetAttrKey("value"),)
        name = jax.tree_util.keystr(path[: len(path) - is_boxed], simple=True, separator=".")
        if (name := name.removeprefix("params.")) in arrays:
            raise ValueError(f"tensor {name} is in the tree twice")
        if isinstance(array, Array) and not isinstance(array, Tracer) and array.is_deleted():
            raise ValueError(f"tensor {name} has been deleted, or donated to a jitted function")
        arrays[name] = array
    return arrays


def checked_floats(name: str, array: Any, shape: Shape) -> Any:
    array = array if isinstance(array, Array) else np.asarray(array)
    if array.shape != shape:
        raise ValueError(
            f"tensor {name} has shape {list(array.shape)}, but config.json implies {list(shape)}"
        )
    if array.dtype.name not in _FLOATS:
        raise ValueError(f"tensor {name} is {array.dtype}, which is not supported")
    return array


class WeightTree:
    """A caller's pytree of weights. What does not fit raises a ValueError."""

    def __init__(self, tree: Any, inputs_first: bool) -> None:
        self.arrays, self._inputs_first = named_arrays(tree), inputs_first
        self._names = set(map(stacked_name, self.arrays))

    def names(self) -> set[str]:
        """The tensors' names as the weight map has them, with the experts stacked."""
        return self._names

    def layout(self, name: str, shape: Shape) -> Layout:
        if name in self.arrays or not (match := _EXPERT_TENSOR.fullmatch(name)):
            return Layout({name: shape})
        bare = _bare(match, shape, self._inputs_first)
        return bare if bare.shapes.keys() <= self.arrays.keys() else _apart(name, shape)

    def pieces(self, name: str, shape: Shape) -> Pieces:
        shapes, form = self.layout(name, shape)
        if missing := shapes.keys() - self.arrays.keys():
            raise ValueError(f"tensor {min(missing)} is missing from the tree")
        return Pieces(
            [checked_floats(piece, self.arrays[piece], shapes[piece]) for piece in shapes], form
        )
