"""The native kernels as JAX functions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels import PackedRows, PagedRows, packed_attention_xla
from pallas_kernels.matmul.quantised import FACTORS, Quantised
from pallas_kernels.paged.rows import Extras, check_shapes
from pallas_kernels.rope.reference import HeadNorms, Rotation, split_heads

PANEL, PAGE = 32, 16
_CODINGS = {"fp8": 1, "fp4": 1, "iq4": 2}  # `Coding` in quantised.h; other codes are integers


def matmul(x: Array, panels: Array, width: int, sizes: Array | None = None) -> Array:
    """Multiply by a float matrix: f32[T, in] and [panels, in, PANEL] -> f32[T, width].

    Rows of zeros at the end cost nothing. With `sizes`, the panels have a leading axis of
    matrices, as for `grouped_matmul`.
    """
    result = jax.ShapeDtypeStruct((len(x), width), jnp.float32)
    product: Any = jax.ffi.ffi_call("jaxserve_matmul", result)(
        x, _or_empty(sizes, jnp.int32), panels
    )
    return product


def quantised_matmul(
    x: Array, panels: Quantised, width: int, sizes: Array | None = None, *, is_exact: bool
) -> Array:
    """`matmul` for the arrays of `QuantisedPanels`. Inputs are rounded unless `is_exact`."""
    call = jax.ffi.ffi_call(
        "jaxserve_quantised_matmul", jax.ShapeDtypeStruct((len(x), width), "f4")
    )
    product: Any = call(
        x,
        _or_empty(sizes, jnp.int32),
        *jax.tree.leaves([panels.codes, panels.high, *panels.factors.values()]),
        present=np.int32(sum(1 << FACTORS.index(name) for name in panels.factors)),
        bits=np.int32(panels.bits),
        usual_zero=np.int32(panels.usual_zero),
        coding=np.int32(_CODINGS.get(panels.kind, 0)),
        is_exact=is_exact,
    )
    return product


def add_low_rank(out: Array, *inputs: Any) -> Array:
    """Add LoRA products to `out` in place. `inputs` follow the order of `LowRank` in low_rank.h."""
    result = jax.ShapeDtypeStruct(out.shape, out.dtype)
    add: Any = jax.ffi.ffi_call("jaxserve_add_low_rank", result, input_output_aliases={0: 0})
    return add(out, *inputs)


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
    """`rope_store_xla` with a native store, since XLA:CPU compiles a scatter for every layer."""
    queries, keys, values = split_heads(qkv, norms, rotation, group=group, eps=eps)
    return queries, _store(pool, keys, values, write_at)


def _store(pool: Array, keys: Array, values: Array, write_at: Array) -> Array:
    result = jax.ShapeDtypeStruct(pool.shape, pool.dtype)
    store: Any = jax.ffi.ffi_call("jaxserve_store_tokens", result, input_output_aliases={0: 0})
    return store(pool, keys.astype(jnp.float32), values.astype(jnp.float32), write_at)


def supports_head_size(head_dim: int) -> bool:
    """Whether the native attention kernel supports this head size."""
    return head_dim <= 512 and head_dim % 16 == 0


def paged_attention_native(
    queries: Array,
    pool: Array,
    rows: PagedRows,
    *,
    first_seen: Array | None = None,
    sinks: Array | None = None,
    causal: bool = True,
) -> Array:
    """`paged_attention_xla` as a native kernel, for pages of 16 tokens."""
    check_shapes(queries, pool, rows, Extras(first_seen, sinks))
    call = jax.ffi.ffi_call("jaxserve_paged_attention", jax.ShapeDtypeStruct(queries.shape, "f4"))
    mask = jnp.zeros((len(queries), 0), bool) if rows.tail_mask is None else rows.tail_mask
    scaled = queries.astype(jnp.float32) * queries.shape[2] ** -0.5
    extras = _or_empty(first_seen, jnp.int32), _or_empty(sinks, jnp.float32)
    attended: Any = call(scaled, pool, *rows[:4], mask, *extras, is_causal=causal)
    return attended.astype(queries.dtype)


def packed_attention_native(
    queries: Array, keys: Array, values: Array, rows: PackedRows, *, causal: bool = False
) -> Array:
    """`packed_attention_xla` on the native paged kernel, with the rows' KV copied into pages."""
    num_tokens, num_kv_heads, head_dim = keys.shape
    if not supports_head_size(head_dim):  # a vision tower's may be unsupported
        return packed_attention_xla(queries, keys, values, rows, causal=causal)
    max_row_pages, row_pages = -(-num_tokens // PAGE), -(-rows.length // PAGE)
    first_page, num_pages = (
        jnp.cumsum(row_pages) - row_pages,
        max_row_pages + min(len(row_pages), num_tokens),
    )
    offset = jnp.arange(num_tokens)[:, None] - rows.start
    is_in_row = (offset >= 0) & (offset < rows.length)
    write_at = jnp.where(is_in_row, first_page * PAGE + offset, num_pages * PAGE).min(axis=1)
    pool = _store(
        jnp.zeros((2, num_kv_heads, num_pages, PAGE, head_dim), keys.dtype), keys, values, write_at
    )
    paged = PagedRows(
        rows.start, rows.length, rows.length, first_page[:, None] + jnp.arange(max_row_pages)
    )
    return paged_attention_native(queries, pool, paged, causal=causal)


def _or_empty(array: Array | None, dtype: type) -> Array:
    return jnp.zeros(0, dtype) if array is None else array.astype(dtype)
