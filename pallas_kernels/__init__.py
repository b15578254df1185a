"""Pallas GPU kernels, each beside a jax.numpy twin with the same signature.

Axes: T tokens, R rows, H query heads, J key-value heads, G = H / J, D head size, N pages in the
pool, P tokens in a page, M pages in a row's table, W width of the tail mask.
"""

from pallas_kernels.delta_gpu import delta_step
from pallas_kernels.delta_rule import DeltaTokens, StateRows, delta_step_xla
from pallas_kernels.packed_gpu import packed_attention
from pallas_kernels.packed_rows import PackedRows
from pallas_kernels.packed_xla import packed_attention_xla
from pallas_kernels.paged_gpu import paged_attention
from pallas_kernels.paged_rows import PagedRows
from pallas_kernels.paged_xla import paged_attention_xla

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
