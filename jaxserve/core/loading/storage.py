"""Choose how a parameter is held, from the tensors that it is made of."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.checkpoint.quantisation.repacking import Reordered
from jaxserve.models.weight_maps.weight import Arrange, Weight
from jaxserve.ops.cpu import library
from jaxserve.ops.expert_weights import GroupedMultiply, Stack, multiply_natively
from jaxserve.ops.matrices import FloatMatrix, Matrix, Panels
from jaxserve.ops.quantised_matrix import Joined, Multiply, Packed, PackedPanels
from jaxserve.ops.sharding import shape_on
from pallas_kernels.matmul.quantised import Quantised, dequantise
from pallas_kernels.matmul.reference import grouped_matmul_xla, quantised_matmul_xla


class Storage(NamedTuple):
    """Its methods run on the device, and take tensors as `Tensors` gives them."""

    mesh: Any  # None in a caller's own program, which has no quantised matrices
    dtype: np.dtype
    matrix: type[FloatMatrix]
    is_compact: bool = False
    multiply: Multiply = quantised_matmul_xla
    multiply_groups: GroupedMultiply = grouped_matmul_xla
    rounds_inputs: bool = False  # the native kernel may, for integer dot products

    def maker(self, weight: Weight) -> "Maker":
        kinds: dict[str, Callable[..., Any]] = {
            "weight": Storage.as_matrix,
            "head": Storage.as_matrix,
            "embedding": Storage.as_table,
            "stack": Storage.as_stack,
        }
        storage = self._replace(dtype=np.dtype(np.float32)) if weight.is_exact else self
        method = kinds.get(weight.path.rpartition("/")[2], Storage.as_array)
        return Maker(method, storage, weight.arrange, weight.split_axis)

    def as_array(self, tensors: tuple[Any, ...], arrange: Arrange, _: int | None) -> Array:
        return arrange(*map(widened, tensors)).astype(self.dtype)

    def as_table(self, tensors: tuple[Any, ...], arrange: Arrange, axis: int | None) -> Any:
        """Only its rows are read, so it keeps the checkpoint's layout."""
        if isinstance(table := tensors[0], Quantised):
            return Packed.of(table, self.dtype, self.multiply, self.mesh, axis)
        return self.as_array(tensors, arrange, axis)

    def as_matrix(self, tensors: tuple[Any, ...], arrange: Arrange, axis: int | None) -> Matrix:
        if all(isinstance(tensor, Array) for tensor in tensors):
            return self.matrix.of(arrange(*tensors), self.dtype, is_compact=self.is_compact)
        if isinstance(tensors[0], Quantised) and all(
            _form(t) == _form(tensors[0]) for t in tensors
        ):
            joined = jax.tree.map(arrange, *tensors)  # whole rows move, so they stay packed
            if issubclass(self.matrix, Panels) and library.load_quantised():
                return PackedPanels.of(joined, self.dtype, is_exact=not self.rounds_inputs)
            return Packed.of(joined, self.dtype, self.multiply, self.mesh, axis)
        pairs = [t if isinstance(t, Reordered) else (t, None) for t in tensors]
        parts = [self.as_matrix((part,), jnp.asarray, axis and min(axis, 0)) for part, _ in pairs]
        return Joined(parts, [order for _, order in pairs], arrange)

    def as_stack(self, tensors: tuple[Any, ...], arrange: Arrange, _: int | None) -> Stack:
        """If there are several tensors, `arrange` only joins their outputs."""
        pairs = [t if isinstance(t, Reordered) else (t, None) for t in tensors]
        parts, orders = map(list, zip(*pairs, strict=True))
        is_alike = all(_form(t) == _form(parts[0]) for t in tensors)
        if is_alike or len(parts) == 1:
            parts, orders = [jax.tree.map(arrange, *parts)], orders[:1]
        is_packed = any(isinstance(part, Quantised) for part in parts)
        if issubclass(self.matrix, Panels) and (not is_packed or library.load_quantised()):
            each = jax.vmap(lambda one: self.as_matrix((one,), jnp.asarray, None))
            return Stack([*map(each, parts)], orders, multiply_natively, jnp.float32)
        parts = [part if isinstance(part, Quantised) else part.astype(self.dtype) for part in parts]
        return Stack(parts, orders, self.multiply_groups, self.dtype)


class Maker(NamedTuple):
    """Makes a parameter from its tensors. Weights that are alike have equal makers."""

    method: Callable[..., Any]
    storage: Storage
    arrange: Arrange
    split_axis: int | None

    def __call__(self, *tensors: Any) -> Any:
        return self.method(self.storage, tensors, self.arrange, self.split_axis)

    def placed(self, shapes: Any) -> Any:
        """The shapes of a parameter -> the same, with their shardings."""
        mesh, axis = self.storage.mesh, self.split_axis
        if isinstance(shapes, Matrix):
            return shapes.on_mesh(mesh, axis)
        return jax.tree.map(lambda x: shape_on(mesh, x.shape, x.dtype, axis), shapes)


def _form(tensor: Any) -> Any:
    return jax.tree.structure(tensor), [(x.shape[1:], x.dtype) for x in jax.tree.leaves(tensor)]


def widened(tensor: Any) -> Array:
    if isinstance(tensor, Reordered):
        return widened(tensor.matrix)[:, jnp.argsort(tensor.order)]
    return dequantise(tensor) if isinstance(tensor, Quantised) else tensor
