"""The native kernels as JAX functions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels import PagedRows
from pallas_kernels.paged_rows import Extras, check_shapes
from pallas_kernels.quantised import FACTORS, Quantised
from pallas_kernels.rope_xla import HeadNorms, Rotation, split_heads

PANEL = 32


def matmul(x: Array, panels: Array, width: int, sizes: Array | None = None) -> Array:
    """f32[T, in] and [panels, in, PANEL] -> f32[T, width]. Rows of zeros at the end are free.

    With `sizes`, the panels have a leading axis of matrices, as for `grouped_matmul`.
    """
    result = jax.ShapeDtypeStruct((len(x), width), jnp.float32)
    product: Any = jax.ffi.ffi_call("jaxserve_matmul", result)(
        x, _or_empty(sizes, jnp.int32), panels
    )
    return product


def packed_matmul(
    x: Array, panels: Quantised, width: int, sizes: Array | None = None, *, is_exact: bool
) -> Array:
    """The same for the arrays of `PackedPanels`. Inputs are rounded unless `is_exact`."""
    call = jax.ffi.ffi_call("jaxserve_packed_matmul", jax.ShapeDtypeStruct((len(x), width), "f4"))
    product: Any = call(
        x,
        _or_empty(sizes, jnp.int32),
        *jax.tree.leaves([panels.codes, panels.high, *panels.factors.values()]),
        present=np.int32(sum(1 << FACTORS.index(name) for name in panels.factors)),
        bits=np.int32(panels.bits),
        usual_zero=np.int32(panels.usual_zero),
        is_float=panels.is_float,
        is_exact=is_exact,
    )
    return product


def rope_store_native(
    qkv: Array,
    norms: HeadNorms,
    rotation: Rotation,
    write_at: Array,
    pool: Array,
    *,
    group: int,
    eps: float,
) -> tuple[Array, Array]:
    """The contract of `rope_store`. XLA:CPU would compile its scatter anew for every layer."""
    queries, keys, values = split_heads(qkv, norms, rotation, group=group, eps=eps)
    result = jax.ShapeDtypeStruct(pool.shape, pool.dtype)
    store: Any = jax.ffi.ffi_call("jaxserve_store_tokens", result, input_output_aliases={0: 0})
    return queries, store(pool, keys.astype(jnp.float32), values.astype(jnp.float32), write_at)


def has_head_size(head_dim: int) -> bool:
    return head_dim <= 512 and head_dim % 16 == 0


def paged_attention_native(
    queries: Array,
    pool: Array,
    rows: PagedRows,
    *,
    first_seen: Array | None = None,
    sinks: Array | None = None,
) -> Array:
    """The contract of `paged_attention`, for pages of 16 tokens."""
    check_shapes(queries, pool, rows, Extras(first_seen, sinks))
    call = jax.ffi.ffi_call("jaxserve_paged_attention", jax.ShapeDtypeStruct(queries.shape, "f4"))
    mask = jnp.zeros((len(queries), 0), bool) if rows.tail_mask is None else rows.tail_mask
    scaled = queries.astype(jnp.float32) * queries.shape[2] ** -0.5
    extras = _or_empty(first_seen, jnp.int32), _or_empty(sinks, jnp.float32)
    attended: Any = call(scaled, pool, *rows[:4], mask, *extras)
    return attended.astype(queries.dtype)


def _or_empty(array: Array | None, dtype: type) -> Array:
    return jnp.zeros(0, dtype) if array is None else array.astype(dtype)
