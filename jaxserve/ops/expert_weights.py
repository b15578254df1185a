"""One weight matrix for each of N experts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

GroupedMultiply = Callable[[Array, Any, Array], Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ExpertWeights:
    """It stands for [N, out, in]. Every array has the experts first, which a mesh may split."""

    parts: list[Any]  # as `multiply` takes them; more than one if the outputs are of unlike types
    orders: list[Any]  # for each part None, or i32[N, in]: the input that each column stands for
    multiply: GroupedMultiply = field(metadata={"static": True})
    input_dtype: DTypeLike = field(metadata={"static": True})

    def product(self, x: Array, sizes: Array) -> Array:
        """x: [M, in], in groups of `sizes`, i32[N] -> f32[M, out], as `grouped_matmul` has it."""
        x, products = x.astype(self.input_dtype), []
        for part, order in zip(self.parts, self.orders, strict=True):
            own = x if order is None else jnp.take_along_axis(x, order[groups_of(sizes, len(x))], 1)
            products.append(self.multiply(own, part, sizes))
        return jnp.concatenate(products, axis=1)


def multiply_natively(x: Array, panels: Any, sizes: Array) -> Array:
    """`panels` is a matrix for the native kernels, with a leading axis on its arrays."""
    return panels.product(x, jnp.float32, sizes)


def groups_of(sizes: Array, num_rows: int) -> Array:
    """-> each row's group. Rows after the last group get that one."""
    return (jnp.cumsum(sizes)[:-1] <= jnp.arange(num_rows)[:, None]).sum(axis=1)
