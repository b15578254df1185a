"""The native kernels as JAX functions, and the layout that the matmul wants."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels import PagedRows
from pallas_kernels.paged_rows import check_shapes

PANEL = 32


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Panels:
    """Stands for a kernel [in, *out] of `dtype`. Its columns are cut into panels.

    Panels of bfloat16 hold columns in the order 0, 16, 1, 17, …, so that a shift and a mask widen
    them.
    """

    panels: Any  # [panels, in, PANEL], bfloat16 or float32
    shape: tuple[int, ...] = field(metadata={"static": True})
    dtype: np.dtype = field(metadata={"static": True})

    @classmethod
    def of(cls, kernel: np.ndarray, dtype: np.dtype) -> "Panels":
        flat = kernel.reshape(len(kernel), -1)
        if missing := -flat.shape[1] % PANEL:
            flat = np.concatenate([flat, np.zeros((len(flat), missing), flat.dtype)], axis=1)
        panels = flat.reshape(len(flat), -1, PANEL).swapaxes(0, 1)
        if kernel.dtype != np.float32:  # as integers, which numpy moves many times as fast
            low, high = np.split(np.ascontiguousarray(panels.view(np.uint16)), 2, axis=2)
            panels = (high.astype(np.uint32) << 16 | low).view(kernel.dtype)
        return cls(np.ascontiguousarray(panels), kernel.shape, dtype)

    def columns(self, indices: Array) -> Array:
        """i32[T] -> [T, in], with zeros for a column that is not there."""
        panel, lane = jnp.divmod(indices, PANEL)
        if self.panels.dtype != jnp.float32:
            lane = lane % (PANEL // 2) * 2 + lane // (PANEL // 2)
        return self.panels.at[panel, :, lane].get(mode="fill", fill_value=0)


def matmul(x: Array, kernel: Panels) -> Array:
    """[T, in] -> f32[T, *out]. Rows of zeros at the end cost nothing."""
    result = jax.ShapeDtypeStruct((len(x), math.prod(kernel.shape[1:])), jnp.float32)
    product: Any = jax.ffi.ffi_call("jaxserve_matmul", result)(x.astype(jnp.float32), kernel.panels)
    return product.reshape(len(x), *kernel.shape[1:])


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
