"""A plan as one flat int32 upload, and a step's results as one download."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxserve.config import Limits, pages_for
from jaxserve.scheduling.scheduler import Row

NEWEST_TOKEN = -1  # stands for the slot's last token, which the host may not have seen yet


class Batch(NamedTuple):
    """Views into the upload: numpy on the host, traced arrays on the device.

    Padding rows have no tokens, and a slot past the end. Positions are not here: the device derives
    them from each slot's length.
    """

    token_ids: Any  # i32[T]
    query_len: Any  # i32[R]
    slot: Any  # i32[R]
    page_table: Any  # i32[R, M]
    picks: Any  # i32[2, S]: for each row that samples, the index of its last token, and its slot


class BatchShape(NamedTuple):
    """Follows from the token bucket alone, so the model has one program for each bucket."""

    num_tokens: int
    num_slots: int
    table_width: int

    @classmethod
    def of(cls, num_tokens: int, limits: Limits) -> "BatchShape":
        return cls(num_tokens, limits.max_num_seqs, pages_for(limits.max_model_len))

    @property
    def field_shapes(self) -> Batch:
        rows = min(self.num_tokens, self.num_slots)
        table = (rows, self.table_width)
        return Batch((self.num_tokens,), (rows,), (rows,), table, (2, self.num_slots))

    @property
    def num_words(self) -> int:
        return sum(map(math.prod, self.field_shapes))

    def views(self, packed: Any) -> Batch:
        return Batch(*_split(packed, self.field_shapes))

    def pack(self, rows: Sequence[Row]) -> np.ndarray:
        packed = np.zeros(self.num_words, np.int32)
        batch = self.views(packed)
        batch.slot[:] = batch.picks[1] = self.num_slots
        end = num_picks = 0
        for index, (sequence, start, num_tokens, is_decode, samples, _) in enumerate(rows):
            end += num_tokens
            if is_decode:
                batch.token_ids[end - 1] = NEWEST_TOKEN
            else:
                chunk = sequence.token_ids[start : start + num_tokens]
                batch.token_ids[end - num_tokens : end] = chunk
            batch.query_len[index] = num_tokens
            batch.slot[index] = sequence.slot
            batch.page_table[index, : len(sequence.pages)] = sequence.pages
            if samples:
                batch.picks[0, num_picks], batch.picks[1, num_picks] = end - 1, sequence.slot
                num_picks += 1
        return packed


def _split(packed: Any, shapes: Sequence[tuple[int, ...]]) -> list[Any]:
    views, start = [], 0
    for shape in shapes:
        views.append(packed[start : start + math.prod(shape)].reshape(shape))
        start += math.prod(shape)
    return views


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Download:
    """A tree of int32 and float32 arrays that crosses to the host in one transfer."""

    words: Array
    structure: Any = field(metadata={"static": True})
    leaves: tuple[jax.ShapeDtypeStruct, ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any) -> "Download":
        leaves, structure = jax.tree.flatten(tree)
        words = [lax.bitcast_convert_type(leaf, jnp.int32).ravel() for leaf in leaves]
        kinds = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
        return cls(jnp.concatenate(words), structure, kinds)

    def wait(self) -> Any:
        """The same tree, as numpy arrays."""
        views = _split(np.asarray(self.words), [leaf.shape for leaf in self.leaves])
        typed = [view.view(leaf.dtype) for view, leaf in zip(views, self.leaves, strict=True)]
        return jax.tree.unflatten(self.structure, typed)
