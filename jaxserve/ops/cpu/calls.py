"""The native matmuls and attention as JAX functions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxserve.ops.cpu.library import as_floats, call_kernel
from jaxserve.ops.cpu.rowwise import split_heads_native
from jaxserve.ops.differentiable import num_seen_before
from pallas_kernels import PackedRows, PagedRows
from pallas_kernels.matmul.quantised import FACTORS, NVFP4, Quantised
from pallas_kernels.packed.rows import as_paged_extras
from pallas_kernels.paged.rows import Extras, check_shapes
from pallas_kernels.rope.reference import HeadNorms, Rotation

PANEL, PAGE = 32, 16
# `Coding` in quantised.h. Other codes are integers.
_CODINGS = {"iq4": 2} | dict.fromkeys(["fp8", "fp4", *NVFP4], 1)
FACTOR_DTYPES = "float32", "float16", "bfloat16", "int8", "uint8", *NVFP4  # the last are its steps


def matmul(x: Array, panels: Array, width: int, sizes: Array | None = None) -> Array:
    """Multiply by a float matrix: f32[T, in] and [panels, in, PANEL] -> f32[T, width].

    Rows of zeros at the end cost nothing. With `sizes`, the panels have a leading axis of
    matrices, as for `grouped_matmul`.
    """
    return call_kernel("matmul", [(len(x), width)], x, _as_ints(sizes), panels)[0]


class Field(NamedTuple):
    """Where one array of a quantised matrix lies among each output's 32-bit words."""

    name: str
    first_word: int = 0
    num_entries: int = 0
    dtype: str = "float32"


def quantised_matmul(
    x: Array,
    words: Array,
    kind: str,
    fields: Sequence[Field],
    width: int,
    sizes: Array | None = None,
    *,
    is_exact: bool,
) -> Array:
    """`matmul` for the words of `QuantisedPanels`. Inputs are rounded unless `is_exact`."""
    present: Any = {field.name: field for field in fields}
    high, codes, *factors = (present.get(name, Field(name)) for name in ("high", "codes", *FACTORS))
    matrix = Quantised(kind, **present)
    form = [matrix.bits, _CODINGS.get(kind, 0), matrix.usual_zero, is_exact]
    form += [high.first_word, codes.first_word]
    for factor in factors:
        dtype = kind if kind in NVFP4 and factor.name == "step" else factor.dtype
        form += [factor.first_word, factor.num_entries, FACTOR_DTYPES.index(dtype)]
    call = jax.ffi.ffi_call(
        "jaxserve_quantised_matmul", jax.ShapeDtypeStruct((len(x), width), "f4")
    )
    product: Any = call(x, _as_ints(sizes), words, form=np.array(form, np.int32))
    return product


def add_low_rank(out: Array, *inputs: Any) -> Array:
    """Add LoRA products to `out` in place. `inputs` follow the order of `LowRank` in low_rank.h."""
    return call_kernel("add_low_rank", [], out, *inputs, in_place=0)[0]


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
    """`rope_store_xla` as native kernels."""
    queries, keys, values = split_heads_native(qkv, norms, rotation, group=group, eps=eps)
    return queries, _store(pool, keys, values, write_at)


def store_latents_native(pool: Array, latents: Array, write_at: Array) -> Array:
    return _store(pool, latents, None, write_at)


def _store(pool: Array, keys: Array, values: Array | None, write_at: Array) -> Array:
    inputs = pool, as_floats(keys), as_floats(values), _as_ints(write_at)
    return call_kernel("store_tokens", [], *inputs, in_place=0)[0]


def paged_attention_native(
    queries: Array,
    pool: Array,
    rows: PagedRows,
    *,
    first_seen: Array | None = None,
    sinks: Array | None = None,
    num_ahead: Array | None = None,
    value_dim: int | None = None,
    bias: Array | None = None,
) -> Array:
    """`paged_attention_xla` as a native kernel, for pages of 16 tokens and queries of any dtype.

    It also takes the `bias` of packed attention.
    """
    as_pool: Any = jax.ShapeDtypeStruct(queries.shape, pool.dtype)
    check_shapes(as_pool, pool, rows, Extras(first_seen, sinks, num_ahead), value_dim)
    if pool.shape[3] != PAGE:
        raise ValueError(f"the native kernel needs pages of {PAGE} tokens, not {pool.shape[3]}")
    mask = jnp.zeros((len(queries), 0), bool) if rows.tail_mask is None else rows.tail_mask
    inputs = (
        as_floats(queries),
        pool,
        *map(_as_ints, rows[:4]),
        mask,
        _as_ints(first_seen),
        _as_ints(num_ahead),
        as_floats(sinks),
        as_floats(bias),
    )
    (attended,) = call_kernel("paged_attention", [queries.shape], *inputs)
    return attended[:, :, :value_dim].astype(queries.dtype)


def packed_attention_native(
    queries: Array,
    keys: Array,
    values: Array,
    rows: PackedRows,
    *,
    causal: bool = False,
    window: int | None = None,
    **extras: Any,
) -> Array:
    """`packed_attention_xla` on the native paged kernel, with the rows' KV copied into pages."""
    num_tokens, num_kv_heads, head_dim = keys.shape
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
    extras = as_paged_extras(rows, num_tokens, causal, window)._asdict() | extras
    return paged_attention_native(queries, pool, paged, **extras)


def padded_attention_native(
    queries: Array,
    keys: Array,
    values: Array,
    sinks: Array | None,
    offsets: Array | None,
    *,
    window: int | None,
    pool_dtype: DTypeLike,
) -> Array:
    """`padded_attention_xla` on the native paged kernel, with KV rounded as a pool holds it."""
    num_sequences, padded_len = queries.shape[:2]
    start = jnp.arange(num_sequences, dtype=jnp.int32) * padded_len
    rows = PackedRows(start, jnp.full_like(start, padded_len))
    first_seen = None
    if window or offsets is not None:
        num_seen = num_seen_before(queries.shape[:2], offsets, window)
        first_seen = (jnp.arange(padded_len) - num_seen).ravel()
    heads = queries, keys.astype(pool_dtype), values.astype(pool_dtype)
    flat_queries, flat_keys, flat_values = (part.reshape(-1, *part.shape[2:]) for part in heads)
    return packed_attention_native(
        flat_queries, flat_keys, flat_values, rows, causal=True, first_seen=first_seen, sinks=sinks
    ).reshape(queries.shape)


def _as_ints(array: Array | None) -> Array:
    return jnp.zeros(0, jnp.int32) if array is None else array.astype(jnp.int32)
