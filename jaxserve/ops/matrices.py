"""Weight matrices, and the layer that multiplies by one.

A matrix stands for [*out, in], as checkpoints have it. Each type is a pytree that stores it in its
own way, and defines its product, its row lookup and its sharding. The quantised types are in
quantised_matrix.py.
"""

import abc
import math
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxserve.ops.cpu.calls import PANEL, matmul
from jaxserve.ops.cpu.library import has_fast_bfloat16
from jaxserve.ops.sharding import shape_on


class Matrix(abc.ABC):
    """A weight matrix of shape [*out, in], however it is stored."""

    @abc.abstractmethod
    def product(self, x: Array, dtype: DTypeLike | None = None) -> Array:
        """[T, in] -> [T, *out], in `dtype` or else the matrix's own."""

    @abc.abstractmethod
    def rows(self, indices: Array) -> Array:
        """i32[T] -> [T, in], with zeros for an index past the end."""

    def stored_axis(self, axis: int) -> int | None:
        """The axis of its arrays that a mesh must split, to split `axis` of [*out, in]."""
        return None

    def on_mesh(self, mesh: Mesh, axis: int | None) -> Self:
        """Add shardings to a matrix whose arrays are only shapes, so as to split `axis`."""
        stored = None if axis is None else self.stored_axis(axis)
        return jax.tree.map(lambda x: shape_on(mesh, x.shape, x.dtype, stored), self)


class FloatMatrix(Matrix):
    """A matrix that is not quantised."""

    SKIPS_PADDING: ClassVar[bool] = False  # rows of zeros at the end of the input cost nothing

    @classmethod
    @abc.abstractmethod
    def of(cls, matrix: Array, dtype: DTypeLike, *, is_compact: bool = False) -> Self:
        """[*out, in] -> a matrix that computes in `dtype`.

        `is_compact` lets it keep narrower values as they are, if it can widen them as it goes.
        """

    @staticmethod
    def activation_dtype(dtype: DTypeLike) -> DTypeLike:
        """The dtype of the values that pass into and out of a matrix that was made for `dtype`."""
        return dtype


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dense(FloatMatrix):
    """The checkpoint's layout, which a GPU multiplies by as it is."""

    array: Any  # [*out, in]

    @classmethod
    def of(cls, matrix: Array, dtype: DTypeLike, *, is_compact: bool = False) -> Self:
        return cls(matrix.astype(dtype))

    def product(self, x: Array, dtype: DTypeLike | None = None) -> Array:
        return _contract(x, self.array, self.array.ndim - 1, dtype)

    def rows(self, indices: Array) -> Array:
        return self.array.at[indices].get(mode="fill", fill_value=0)

    def stored_axis(self, axis: int) -> int:
        return axis % self.array.ndim


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Transposed(FloatMatrix):
    """The layout for XLA:CPU, which takes 1.7 times as long for one token with the checkpoint's."""

    array: Any  # [in, *out]

    @classmethod
    def of(cls, matrix: Array, dtype: DTypeLike, *, is_compact: bool = False) -> Self:
        return cls(jnp.moveaxis(matrix, -1, 0).astype(dtype))

    def product(self, x: Array, dtype: DTypeLike | None = None) -> Array:
        return _contract(x, self.array, 0, dtype)

    def rows(self, indices: Array) -> Array:
        return self.array.at[:, indices].get(mode="fill", fill_value=0).T

    def stored_axis(self, axis: int) -> int:
        return (axis + 1) % self.array.ndim


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Panels(FloatMatrix):
    """The layout for the native CPU matmul, on one device: outputs are cut into panels.

    Panels of bfloat16 hold outputs in the order 0, 16, 1, 17, …, so that a shift and a mask widen
    them. That is exact, so the answer is float32's for half of the bytes.

    Its products are always float32. XLA drops some casts to bfloat16 and back, depending on the
    shapes around them, so rounded activations could not have the same bits in every batch.
    """

    SKIPS_PADDING: ClassVar[bool] = True

    panels: Any  # [panels, in, PANEL], bfloat16 or float32
    out_shape: tuple[int, ...] = field(metadata={"static": True})
    dtype: DTypeLike = field(metadata={"static": True})

    @classmethod
    def of(cls, matrix: Array, dtype: DTypeLike, *, is_compact: bool = False) -> Self:
        *out_shape, depth = matrix.shape
        stored = jnp.bfloat16 if is_compact and matrix.dtype == jnp.bfloat16 else dtype
        flat = matrix.astype(stored).reshape(-1, depth)
        is_paired = flat.dtype == jnp.bfloat16
        if is_paired:  # XLA:CPU would move bfloat16 by way of float32
            flat = lax.bitcast_convert_type(flat, jnp.uint16)
        flat = jnp.pad(flat, [(0, -len(flat) % PANEL), (0, 0)])
        panels = flat.reshape(-1, 1 + is_paired, PANEL >> is_paired, depth).transpose(0, 3, 2, 1)
        panels = lax.bitcast_convert_type(panels.reshape(-1, depth, PANEL), stored)
        return cls(panels, tuple(out_shape), jnp.dtype(dtype))

    def product(
        self, x: Array, dtype: DTypeLike | None = None, sizes: Array | None = None
    ) -> Array:
        flat = matmul(x.astype(jnp.float32), self.panels, math.prod(self.out_shape), sizes)
        return flat.reshape(len(x), *self.out_shape)

    def rows(self, indices: Array) -> Array:
        panel, lane = jnp.divmod(indices, PANEL)
        if self.panels.dtype == jnp.bfloat16:
            lane = lane % (PANEL // 2) * 2 + lane // (PANEL // 2)
        return self.panels.at[panel, :, lane].get(mode="fill", fill_value=0)

    @property
    def is_compact(self) -> bool:
        """Whether the panels hold bfloat16 although the matrix computes in float32."""
        return self.panels.dtype == jnp.bfloat16 and self.dtype == jnp.float32

    def widened(self) -> "Panels":
        """Convert compact panels to float32."""
        pairs = self.panels.astype(jnp.float32).reshape(*self.panels.shape[:-1], -1, 2)
        return Panels(pairs.swapaxes(-1, -2).reshape(self.panels.shape), self.out_shape, self.dtype)

    @staticmethod
    def activation_dtype(dtype: DTypeLike) -> DTypeLike:
        return jnp.float32


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CoupledPanels(Panels):
    """Panels for the CPU's bfloat16 dot product. Inputs are rounded, and two share each word."""

    @classmethod
    def of(cls, matrix: Array, dtype: DTypeLike, *, is_compact: bool = False) -> Any:
        if jnp.dtype(dtype) != jnp.bfloat16 or matrix.shape[-1] % 2:
            return Panels.of(matrix, dtype, is_compact=is_compact)
        words = matrix.astype(dtype).view(jnp.uint32)
        return cls(cut_into_panels(words), matrix.shape[:-1], jnp.dtype(dtype))

    def product(
        self, x: Array, dtype: DTypeLike | None = None, sizes: Array | None = None
    ) -> Array:
        return super().product(x.astype(jnp.bfloat16).view(jnp.float32), dtype, sizes)

    def rows(self, indices: Array) -> Array:
        return super().rows(indices).view(jnp.bfloat16)


def native_matrix(dtype: DTypeLike) -> type[Panels]:
    """The type of matrix that the native kernels multiply fastest in this dtype."""
    return CoupledPanels if dtype == jnp.bfloat16 and has_fast_bfloat16() else Panels


def rounded(array: Array, dtype: DTypeLike) -> Array:
    """Cast to `dtype`, with a rounding that XLA cannot drop when the result is widened again."""
    if array.dtype == jnp.float32 and dtype == jnp.bfloat16:
        array = lax.reduce_precision(array, exponent_bits=8, mantissa_bits=7)
    return array.astype(dtype)


def cut_into_panels(array: Array) -> Array:
    """[*out, n] -> [panels, n, PANEL]."""
    flat = array.reshape(-1, array.shape[-1])
    flat = jnp.pad(flat, [(0, -len(flat) % PANEL), (0, 0)])
    return flat.reshape(-1, PANEL, flat.shape[1]).swapaxes(1, 2)


def _contract(x: Array, array: Array, axis: int, dtype: DTypeLike | None) -> Array:
    """Multiply in the weights' dtype. Casting them to the input's instead would copy them."""
    precision = "highest" if array.dtype == jnp.float32 else None  # a GPU's default is TF32
    # Flattening weights that are split on an inner axis would gather them onto every device.
    return lax.dot_general(
        x.astype(array.dtype),
        array,
        (((1,), (axis,)), ((), ())),
        precision=precision,
        preferred_element_type=dtype or array.dtype,
    )


def look_up(table: Matrix | Array, indices: Array) -> Array:
    """Rows of an embedding table: i32[T] -> [T, in], with zeros for an index past the end."""
    return (table if isinstance(table, Matrix) else Dense(table)).rows(indices)


class Linear(nn.Module):
    """[T, in] -> [T, *out]. Its shape, and whether it has a bias, follow from its weights."""

    def __call__(self, x: Array) -> Array:
        weight: Any = self.get_variable("params", "weight")
        bias: Any = self.get_variable("params", "bias")
        return weight.product(x) if bias is None else weight.product(x) + bias
