"""What a layer is told of a step's tokens: where their keys and values go, and what they read."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.checkpoint.configs.records import LayerSpec
from jaxserve.config import PAGE_TOKENS
from pallas_kernels import PackedRows, PagedRows


class CacheView(NamedTuple):
    """One layer's view."""

    write_at: Array  # i32[T], page * P + offset; padding points past the end
    rows: PagedRows
    is_live: Array  # bool[T], false for padding
    recurrent: Any = None  # the RecurrentRows of a hybrid model
    first_seen: Array | None = None  # i32[T], under a window


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedView:
    """Whole prompts, of which nothing is kept."""

    rows: PackedRows
    is_causal: bool = field(default=False, metadata={"static": True})


class PaddedView(NamedTuple):
    """B sequences of equal room, one after another, each with its padding at its end.

    Nothing is kept, and every operation on it has a gradient.
    """

    is_real: Array  # bool[B, room]
    is_long: Array | None  # bool[T], for LongRoPE

    @property
    def is_live(self) -> Array:
        return self.is_real.ravel()

    @property
    def positions(self) -> Array:
        count, room = self.is_real.shape
        return jnp.tile(jnp.arange(room, dtype=jnp.int32), count)

    def by_sequence(self, array: Array) -> Array:
        """[T, ...] -> [B, room, ...]."""
        return array.reshape(*self.is_real.shape, *array.shape[1:])

    def of(self, layer: LayerSpec) -> "PaddedView":
        return self


LayerView = CacheView | PackedView | PaddedView


class StepView(NamedTuple):
    """That of all layers. A hedge's token lies `gap` places after its position in the sequence."""

    whole: CacheView
    windowed: CacheView | None  # on the pages of sliding layers, if those have their own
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
