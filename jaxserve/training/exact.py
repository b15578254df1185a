"""Give `Model` the engine's own bits on one CPU device, and keep it differentiable.

Values come from the native kernels, which the engine runs too. Derivatives come from the kernels'
jax.numpy references.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike

from jaxserve.ops.cpu.calls import padded_attention_native
from jaxserve.ops.cpu.delta import delta_padded_native
from jaxserve.ops.differentiable import grouped_matmul
from jaxserve.ops.lora import add_low_rank_native
from jaxserve.ops.matrices import Dense, native_matrix, rounded
from jaxserve.ops.operations import NATIVE_ROWWISE, Operations


def _batched(pair: Any, axes: Any) -> tuple[Array, int]:
    return _exact_p.bind(*map(jnp.moveaxis, pair, axes, (0, 0))), 0


# (exact, near) -> `exact`, with the derivatives of `near`, whose own values XLA then drops.
# A `jax.custom_jvp` would be lost inside a loop, and second derivatives with it.
_exact_p = Primitive("exact")
_exact_p.def_impl(lambda exact, near: exact)
_exact_p.def_abstract_eval(lambda exact, near: near)
mlir.register_lowering(_exact_p, lambda context, exact, near: [exact])
ad.defjvp(_exact_p, None, lambda tangent, exact, near: tangent)
batching.primitive_batchers[_exact_p] = _batched


def with_derivative_of(reference: Callable[..., Any], kernel: Callable[..., Any]) -> Any:
    """A function with the values of `kernel`. Arrays are positional, and keywords are static."""

    def call(*arrays: Any, **settings: Any) -> Any:
        exact = kernel(*lax.stop_gradient(arrays), **settings)
        return jax.tree.map(_exact_p.bind, exact, reference(*arrays, **settings))

    return call


def _multiply_natively(x: Array, matrix: Array) -> Array:
    return native_matrix(matrix.dtype).of(matrix, matrix.dtype).product(x)


_multiply = with_derivative_of(
    lambda x, matrix: Dense(matrix).product(x, jnp.float32), _multiply_natively
)


def _multiply_groups_natively(x: Array, matrices: Array, sizes: Array) -> Array:
    lay_out = functools.partial(native_matrix(matrices.dtype).of, dtype=matrices.dtype)
    return jax.vmap(lay_out)(matrices).product(x, sizes=sizes)


_multiply_groups = with_derivative_of(
    lambda x, matrices, sizes: grouped_matmul(x.astype(matrices.dtype), matrices, sizes),
    _multiply_groups_natively,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ExactDense(Dense):
    """A trainer's matrix, which is laid out as the engine's panels for each product."""

    @classmethod
    def of(cls, matrix: Array, dtype: DTypeLike, *, is_compact: bool = False) -> Self:
        return cls(rounded(matrix, dtype))

    def product(self, x: Array, dtype: DTypeLike | None = None) -> Array:
        return _multiply(x.astype(jnp.float32), self.array)

    @staticmethod
    def activation_dtype(dtype: DTypeLike) -> DTypeLike:
        return jnp.float32


@functools.cache
def exact_operations(dtype: np.dtype) -> Operations:
    """The table of operations whose results are those of an engine with this dtype."""
    references = Operations(None, dtype, ExactDense, grouped_matmul=_multiply_groups)
    kernels: dict[str, Any] = NATIVE_ROWWISE | {
        "attend_padded": functools.partial(padded_attention_native, pool_dtype=dtype),
        "delta_padded": delta_padded_native,
        "add_low_rank": add_low_rank_native,
    }
    table = {name: with_derivative_of(getattr(references, name), kernels[name]) for name in kernels}
    return dataclasses.replace(references, **table)
