"""A matrix that is trained in float32 and multiplied in bfloat16, backwards as well as forwards."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxserve.ops.matrices import Dense


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MixedDense(Dense):
    def product(self, x: Array, dtype: DTypeLike | None = None) -> Array:
        *out, depth = self.array.shape
        matrix = self.array.reshape(-1, depth).astype(jnp.float32)
        return _product(x.astype(jnp.float32), matrix).reshape(len(x), *out)


def _dot(left: Array, right: Array) -> Array:
    """The barrier keeps transposes out of the matmul: on a CPU they make it four times slower."""
    halves = lax.optimization_barrier((left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)))
    return jnp.dot(*halves, preferred_element_type=jnp.float32)


@jax.custom_vjp
def _product(x: Array, matrix: Array) -> Array:
    return _dot(x, matrix.T)


def _backward(inputs: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, matrix = inputs
    is_widening = x.shape[1] < cotangent.shape[1]  # the narrower side is the one to transpose
    for_matrix = _dot(x.T, cotangent).T if is_widening else _dot(cotangent.T, x)
    return _dot(cotangent, matrix), for_matrix


_product.defvjp(lambda *inputs: (_product(*inputs), inputs), _backward)
