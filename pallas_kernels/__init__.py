"""Pallas GPU kernels. Each operation has a folder, with a file for each backend and a reference.

A reference is plain jax.numpy, runs on any device, and states the operation's contract. The three
kernels here take that reference's arguments, and these:

- `backend` is "triton", "mosaic", or "auto" for the first of them that the installed JAX has.
- `interpret` runs the kernel on the CPU, slowly.

Axes: T tokens, R rows, H query heads, J key-value heads, G = H / J, D head size, N pages in the
pool, P tokens in a page, M pages in a row's table, W width of the tail mask.
"""

from typing import Any

from jax import Array

from pallas_kernels.backends import load_kernel
from pallas_kernels.delta.reference import DeltaTokens, StateRows, delta_step_xla
from pallas_kernels.packed.reference import packed_attention_xla
from pallas_kernels.packed.rows import PackedRows
from pallas_kernels.paged.reference import paged_attention_xla
from pallas_kernels.paged.rows import PagedRows

__all__ = [
    "DeltaTokens",
    "PackedRows",
    "PagedRows",
    "StateRows",
    "delta_step",
    "delta_step_xla",
    "packed_attention",
    "packed_attention_xla",
    "paged_attention",
    "paged_attention_xla",
]


def paged_attention(
    queries: Array, pool: Array, rows: PagedRows, *, backend: str = "auto", **options: Any
) -> Array:
    """`paged_attention_xla` as a GPU kernel. No option changes more than rounding:

    - `block_keys`, a power of two from 16, is how many keys are read at once.
    - `prefill_tile` holds lines, keys, warps and stages for long rows. The default fits every card.
    - `fused_merge=False` leaves the merge of a context's splits to XLA.
    - `split_keys`, a power of two from 128, cuts every context at its multiples and gives all rows
      one shape of tile. A causal query then has the same bits in any step. By default the size of a
      split follows the step's load, and so a row's rounding depends on its neighbours. Room is kept
      for every split that the table's width allows, so memory grows with the step's tokens times
      that width over `split_keys`.
    """
    return load_kernel("paged_attention", backend)(queries, pool, rows, **options)


def packed_attention(
    queries: Array,
    keys: Array,
    values: Array,
    rows: PackedRows,
    *,
    backend: str = "auto",
    **options: Any,
) -> Array:
    """`packed_attention_xla` as a GPU kernel. It takes `block_keys` as `paged_attention` does."""
    return load_kernel("packed_attention", backend)(queries, keys, values, rows, **options)


def delta_step(
    tokens: DeltaTokens, states: Array, rows: StateRows, *, backend: str = "auto", **options: Any
) -> tuple[Array, Array]:
    """`delta_step_xla` as a GPU kernel."""
    return load_kernel("delta_step", backend)(tokens, states, rows, **options)
