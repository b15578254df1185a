"""What the decode and prefill kernels both read: a tile's queries, and blocks of paged keys."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import triton as plt
from jax.typing import DTypeLike

from pallas_kernels.fp8 import from_pool
from pallas_kernels.paged_rows import Extras, Tiles
from pallas_kernels.triton_rules import padded


class Lines(NamedTuple):
    """A tile's tokens times the query heads that share its KV head, so keys are read once."""

    offset: Array  # i32[lines], of each line's token within the tile
    head: Array  # i32[lines]
    is_used: Array  # bool[lines]
    dim: Array  # i32[1, padded D]
    cells: Array  # bool[lines, padded D]

    @classmethod
    def of(cls, tile: Tiles, kv_head: Array, count: int, group: int, head_dim: int) -> "Lines":
        line, dim = jnp.arange(count), jnp.arange(padded(head_dim))[None]
        offset, head = lax.div(line, group), kv_head * group + lax.rem(line, group)
        is_used = offset < tile.num_tokens
        return cls(offset, head, is_used, dim, is_used[:, None] & (dim < head_dim))

    def within(self, ref: Any, first: Array, *leading: Array) -> Any:
        """Its cells in an array [..., tokens, H, D], where its tokens start at `first`."""
        return ref.at[*leading, (first + self.offset)[:, None], self.head[:, None], self.dim]

    def extras(self, refs: Extras, tile: Tiles) -> Extras:
        """-> each line's own."""
        places = tile.first_token + self.offset, self.head
        return Extras._make(
            None if ref is None else plt.load(ref.at[at], mask=self.is_used, other=0)
            for ref, at in zip(refs, places, strict=True)
        )


def load_block(
    pool_ref: Any,
    table_ref: Any,
    tile: Tiles,
    kv_head: Array,
    positions: Array,
    dtype: DTypeLike,
    *,
    is_whole: bool,
) -> tuple[Array, Array]:
    """-> keys and values, [keys, padded D], with zeros where no query of the tile looks.

    `is_whole` promises that there is no such position, which spares the loads their masks.
    """
    *_, page_tokens, head_dim = pool_ref.shape
    dim = jnp.arange(padded(head_dim))[None]
    live = None if is_whole else positions < tile.reach
    if live is not None and tile.lowest is not None:
        live &= positions >= tile.lowest
    cells = None if head_dim == padded(head_dim) else dim < head_dim
    if live is not None:
        cells = live[:, None] if cells is None else live[:, None] & cells

    def load(ref: Any, mask: Array | None) -> Array:
        if mask is None:
            return plt.load(ref)
        return plt.load(ref, mask=jnp.broadcast_to(mask, ref.shape), other=0)

    page = load(table_ref.at[tile.row, lax.div(positions, page_tokens)], live)
    at = kv_head, page[:, None], lax.rem(positions, page_tokens)[:, None], dim
    keys, values = load(pool_ref.at[0, *at], cells), load(pool_ref.at[1, *at], cells)
    return from_pool(keys, dtype), from_pool(values, dtype, keeps_nan=False)


def visible_keys(
    tile: Tiles, offset: Array, positions: Array, mask_ref: Any, first_seen: Array | None
) -> Array:
    """Which of the keys at `positions` each line sees -> bool[lines, keys]."""
    live = (positions < tile.reach)[None]
    if first_seen is not None:
        live &= positions[None] >= first_seen[:, None]
    causal = positions[None] <= tile.position + offset[:, None]
    if mask_ref is None:
        return live & causal
    in_tail = (positions - tile.tail_start)[None]
    masked = (in_tail >= 0) & (in_tail < mask_ref.shape[1]) & (offset < tile.num_tokens)[:, None]
    at = (tile.first_token + offset)[:, None], in_tail
    return live & jnp.where(masked, plt.load(mask_ref.at[at], mask=masked, other=0) != 0, causal)
