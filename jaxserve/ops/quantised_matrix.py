"""Weight matrices that stay quantised in memory."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxserve.ops.cpu.calls import PANEL, Field, quantised_matmul
from jaxserve.ops.matrices import Matrix, cut_into_panels
from jaxserve.ops.references import all_reduce_xla
from jaxserve.ops.sharding import TENSOR, shape_on, split_on
from pallas_kernels.matmul.quantised import RUN, Quantised, dequantise
from pallas_kernels.matmul.reference import quantised_matmul_xla

STATIC = {"static": True}


class Multiply(NamedTuple):
    """How a device multiplies by its shard of a matrix, and how the devices add their products."""

    on_device: Callable[[Array, Any], Array] = quantised_matmul_xla
    all_reduce: Callable[[Array], Array] = all_reduce_xla


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KernelMatrix(Matrix):
    """The layout for a Pallas matmul and its reference. Each device multiplies by its shard.

    It holds floats only under --batch-invariant, where cuBLAS cannot be used.
    """

    stored: Quantised | Array
    dtype: DTypeLike = field(metadata=STATIC)
    multiply: Multiply = field(metadata=STATIC)
    mesh: Mesh = field(metadata=STATIC)
    split_axis: int | None = field(metadata=STATIC)

    @classmethod
    def of(
        cls,
        matrix: Quantised | Array,
        dtype: DTypeLike,
        multiply: Multiply,
        mesh: Mesh,
        axis: int | None,
    ) -> Self:
        """Shard along `axis`, or replicate the matrix if that would not cut it evenly.

        Inputs can be cut only between runs.
        """
        *out, depth = matrix.shape
        if axis is None or (*out, depth // RUN)[axis] % mesh.size:
            return cls(matrix, dtype, multiply, mesh, None)
        if axis == -1 and isinstance(matrix, Quantised):  # no group may lie on two devices
            factors: dict[str, Any] = {
                name: jnp.repeat(array, mesh.size // math.gcd(array.shape[-1], mesh.size), axis=-1)
                for name, array in matrix.factors.items()
            }
            matrix = dataclasses.replace(matrix, **factors)
        return cls(matrix, dtype, multiply, mesh, axis % len(matrix.shape))

    def product(self, x: Array, dtype: DTypeLike | None = None) -> Array:
        axis = self.split_axis
        splits_inputs = axis == len(self.stored.shape) - 1

        def on_device(x: Array, shard: Quantised | Array) -> Array:
            flat = jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), shard)
            out = self.multiply.on_device(x, flat).reshape(len(x), *shard.shape[:-1])
            out = out.astype(dtype or self.dtype)
            return self.multiply.all_reduce(out) if splits_inputs else out

        return jax.shard_map(
            on_device,
            mesh=self.mesh,
            in_specs=(split_on(1 if splits_inputs else None), split_on(axis)),
            out_specs=split_on(None if axis is None or splits_inputs else axis + 1),
            check_vma=False,
        )(x.astype(self.dtype), self.stored)

    def rows(self, indices: Array) -> Array:
        def look_up(indices: Array, shard: Quantised | Array) -> Array:
            chosen = jax.tree.map(lambda x: x.at[indices].get(mode="clip"), shard)
            rows = dequantise(chosen) if isinstance(chosen, Quantised) else chosen
            return jnp.where(indices[:, None] < shard.shape[0], rows.astype(self.dtype), 0)

        def on_device(indices: Array, shard: Quantised | Array) -> Array:
            local = indices - lax.axis_index(TENSOR) * (count := shard.shape[0])
            return lax.psum(look_up(jnp.where(local < 0, count, local), shard), TENSOR)

        if self.split_axis != 0 or self.mesh.size == 1:
            return look_up(indices, self.stored)
        return jax.shard_map(  # left to itself, XLA may gather the whole table on every device
            on_device,
            mesh=self.mesh,
            in_specs=(split_on(None), split_on(0)),
            out_specs=split_on(None),
            check_vma=False,
        )(indices, self.stored)

    def stored_axis(self, axis: int) -> int | None:
        return self.split_axis


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class QuantisedPanels(Matrix):
    """The layout for the native CPU matmul: each output's factors and then its codes, as words.

    One array holds them all, so it is read as one stream, and costs a launch only one argument.
    """

    words: Array  # u32[panels, n, PANEL]
    kind: str = field(metadata=STATIC)
    fields: tuple[Field, ...] = field(metadata=STATIC)
    out_shape: tuple[int, ...] = field(metadata=STATIC)
    is_exact: bool = field(metadata=STATIC)

    @classmethod
    def of(cls, matrix: Quantised, *, is_exact: bool) -> Self:
        arrays = matrix.factors | {"high": matrix.high, "codes": matrix.codes}
        parts, fields = list[Array](), list[Field]()
        for name, array in arrays.items():
            if array is not None:
                first_word, num_entries = sum(part.shape[1] for part in parts), array.shape[-1]
                fields.append(Field(name, first_word, num_entries, array.dtype.name))
                parts.append(_as_words(jnp.reshape(array, (-1, num_entries))))
        words = cut_into_panels(jnp.concatenate(parts, axis=1))
        return cls(words, matrix.kind, tuple(fields), matrix.shape[:-1], is_exact)

    def product(
        self, x: Array, dtype: DTypeLike | None = None, sizes: Array | None = None
    ) -> Array:
        stored, width = (self.words, self.kind, self.fields), math.prod(self.out_shape)
        flat = quantised_matmul(
            x.astype(jnp.float32), *stored, width, sizes, is_exact=self.is_exact
        )
        return flat.reshape(len(x), *self.out_shape)

    def rows(self, indices: Array) -> Array:
        panel, lane = jnp.divmod(indices, PANEL)
        words = self.words.at[panel, :, lane].get(mode="clip")
        arrays = {
            name: words[:, first_word:].view(dtype)[:, :num_entries]
            for name, first_word, num_entries, dtype in self.fields
        }
        rows = dequantise(Quantised(self.kind, **arrays))
        return jnp.where(indices[:, None] < math.prod(self.out_shape), rows, 0)


def _as_words(array: Array) -> Array:
    """The bytes of each row, padded to whole words: [n, entries] -> u32[n, words]."""
    row_bytes = array.view(jnp.uint8)
    return jnp.pad(row_bytes, [(0, 0), (0, -row_bytes.shape[1] % 4)]).view(jnp.uint32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class JoinedMatrix(Matrix):
    """A fused projection whose parts cannot be stored as one matrix.

    `arrange`, which would have joined the parts, joins their products instead.
    """

    parts: list[Matrix]  # [out, in] each
    orders: list[Any]  # for each part None, or i32[in]: the input that each column stands for
    arrange: Callable[..., Array] = field(metadata=STATIC)

    def product(self, x: Array, dtype: DTypeLike | None = None) -> Array:
        products = [
            part.product(x if order is None else x[:, order], dtype).T
            for part, order in zip(self.parts, self.orders, strict=True)
        ]
        return jnp.moveaxis(self.arrange(*products), -1, 0)

    def rows(self, indices: Array) -> Array:
        (part,), (order,) = self.parts, self.orders
        return part.rows(indices)[:, jnp.argsort(order)]

    def on_mesh(self, mesh: Mesh, axis: int | None) -> Self:
        parts = [part.on_mesh(mesh, axis and min(axis, 0)) for part in self.parts]
        orders = jax.tree.map(lambda x: shape_on(mesh, x.shape, x.dtype), self.orders)
        return dataclasses.replace(self, parts=parts, orders=orders)
