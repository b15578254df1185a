"""The native kernels as JAX functions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels import PagedRows
from pallas_kernels.paged_rows import check_shapes
from pallas_kernels.quantised import FACTORS, Quantised
from pallas_kernels.rope_xla import HeadNorms, Rotation, split_heads

PANEL = 32


def matmul(x: Array, panels: Array, width: int) -> Array:
    """f32[T, in] and [panels, in, PANEL] -> f32[T, width]. Rows of zeros at the end are free."""
    result = jax.ShapeDtypeStruct((len(x), width), jnp.float32)
    product: Any = jax.ffi.ffi_call("jaxserve_matmul", result)(x, panels)
    return product


def packed_matmul(x: Array, panels: Quantised, width: int, *, is_exact: bool) -> Array:
    """The same for the arrays of `PackedPanels`. Inputs are rounded unless `is_exact`."""
    call = jax.ffi.ffi_call("jaxserve_packed_matmul", jax.ShapeDtypeStruct((len(x), width), "f4"))
    product: Any = call(
        x,
        *jax.tree.leaves([panels.codes, panels.high, *panels.factors.values()]),
        present=np.int32(sum(1 << FACTORS.index(name) for name in panels.factors)),
        bits=np.int32(panels.bits),
        usual_zero=np.int32(panels.usual_zero),
        is_fp8=panels.kind == "fp8",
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
    return head_dim <= 256 and head_dim % 16 == 0


def paged_attention_native(queries: Array, pool: Array, rows: PagedRows) -> Array:
    """The contract of `paged_attention`, for pages of 16 tokens."""
    check_shapes(queries, pool, rows)
    call = jax.ffi.ffi_call("jaxserve_paged_attention", jax.ShapeDtypeStruct(queries.shape, "f4"))
    mask = jnp.zeros((len(queries), 0), bool) if rows.tail_mask is None else rows.tail_mask
    scaled = queries.astype(jnp.float32) * queries.shape[2] ** -0.5
    attended: Any = call(scaled, pool, *rows[:4], mask)
    return attended.astype(queries.dtype)
