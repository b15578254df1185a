"""One weight matrix for each of N experts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxserve.ops.references import token_rows

GroupedMultiply = Callable[[Array, Any, Array], Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ExpertWeights:
    """The experts' matrices, [N, out, in]. Each array's first axis is N, which a mesh may split."""

    parts: list[Any]  # as `multiply` takes them; several if the outputs differ in quantisation
    orders: list[Any]  # for each part None, or i32[N, in]: the input that each column stands for
    multiply: GroupedMultiply = field(metadata={"static": True})
    input_dtype: DTypeLike = field(metadata={"static": True})

    def product(self, x: Array, sizes: Array) -> Array:
        """Multiply each group of rows by its expert's matrix, as `grouped_matmul` does.

        x: [M, in]; sizes: i32[N], the rows in each group -> f32[M, out].
        """
        x, products = x.astype(self.input_dtype), []
        for part, order in zip(self.parts, self.orders, strict=True):
            inputs = (
                x if order is None else jnp.take_along_axis(x, order[groups_of(sizes, len(x))], 1)
            )
            products.append(self.multiply(inputs, part, sizes))
        return jnp.concatenate(products, axis=1)


def multiply_natively(x: Array, panels: Any, sizes: Array) -> Array:
    """The grouped matmul on the native kernels. The arrays of `panels` have a leading axis N."""
    return panels.product(x, jnp.float32, sizes)


def groups_of(sizes: Array, num_rows: int) -> Array:
    """The group of each row, i32[num_rows]. Rows past the end count as the last group's."""
    return token_rows(sizes[:-1], num_rows)
