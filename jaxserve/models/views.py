"""Views of a step for a layer: where its tokens' keys and values go, and which they attend to."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.checkpoint.configs.records import LayerSpec
from jaxserve.config import PAGE_TOKENS
from pallas_kernels import PackedRows, PagedRows


class CacheView(NamedTuple):
    """One layer's view of a step that uses the paged KV cache."""

    write_at: Array  # i32[T], page * P + offset; padding points past the end
    rows: PagedRows
    is_live: Array  # bool[T], false for padding
    recurrent: Any = None  # the RecurrentRows of a hybrid model
    first_seen: Array | None = None  # i32[T], the first key in each token's sliding window


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedView:
    """Whole prompts laid end to end, with no KV cache."""

    rows: PackedRows
    is_causal: bool = field(default=False, metadata={"static": True})


class PaddedView(NamedTuple):
    """B sequences, one after another, each padded at its end to the same length L.

    There is no KV cache, and every operation on this view has a gradient.
    """

    is_real: Array  # bool[B, L]
    is_long: Array | None  # bool[T], for LongRoPE

    @property
    def is_live(self) -> Array:
        return self.is_real.ravel()

    @property
    def positions(self) -> Array:
        num_sequences, padded_len = self.is_real.shape
        return jnp.tile(jnp.arange(padded_len, dtype=jnp.int32), num_sequences)

    def by_sequence(self, array: Array) -> Array:
        """[T, ...] -> [B, L, ...]."""
        return array.reshape(*self.is_real.shape, *array.shape[1:])

    def of(self, layer: LayerSpec) -> "PaddedView":
        return self


LayerView = CacheView | PackedView | PaddedView


class StepView(NamedTuple):
    """A step as all layers see it. `of` derives one layer's CacheView.

    A hedge's token is stored `gap` places after its position in the sequence.
    """

    whole: CacheView
    windowed: CacheView | None  # on the pages of sliding layers, if those have separate pages
    positions: Array  # i32[T]
    fork: Array  # i32[T], the position from which the gap applies
    gap: Array  # i32[T]
    is_long: Array | None  # bool[T], for LongRoPE

    def of(self, layer: LayerSpec) -> CacheView:
        if not (layer.attention and (window := layer.attention.window)):
            return self.whole
        view, first = self.windowed or self.whole, self.positions + 1 - window
        if window >= view.rows.page_table.shape[1] * PAGE_TOKENS:
            return view
        return view._replace(first_seen=first + jnp.where(first < self.fork, 0, self.gap))
