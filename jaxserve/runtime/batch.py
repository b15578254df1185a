"""Rows as flat int32 uploads, and a step's results as one download."""

import enum
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxserve.config import Limits, pages_for
from jaxserve.sampling.verifier import Chains
from jaxserve.scheduling.chains import NO_DRAFT
from jaxserve.scheduling.scheduler import Row
from jaxserve.scheduling.snapshots import StateUse

NEWEST_TOKEN = -1  # stands for the slot's last token, which the host may not have seen yet
NO_TOKEN = 2**30  # padding, as an id or an index. It reads as zeros, which a native matmul skips.


class Batch(NamedTuple):
    """Views into the model's upload: numpy on the host, traced arrays on the device.

    Padding rows have no tokens, and a slot past the end. A hedge's token has a *gap*: the part of
    its row that belongs to other chains, which it does not see and which takes no positions.
    """

    token_ids: Any  # i32[T]
    gap_start: Any  # i32[T], as an offset in the row
    gap_end: Any  # i32[T]
    start: Any  # i32[R], the position of the row's first token
    query_len: Any  # i32[R]
    slot: Any  # i32[R]
    page_table: Any  # i32[R, M]
    states: Any  # i32[R, 5] for a hybrid model: the row's StateUse, and its place in `pending`


class BatchShape(NamedTuple):
    """Follows from the token bucket alone, so the model has one program for each bucket."""

    num_tokens: int
    limits: Limits

    @property
    def field_shapes(self) -> list[tuple[int, ...]]:
        rows = min(self.num_tokens, self.limits.max_num_seqs)
        table = (rows, pages_for(self.limits.max_model_len))
        states = (rows, len(StateUse._fields) + 1 if self.limits.num_states else 0)
        return [*[(self.num_tokens,)] * 3, *[(rows,)] * 3, table, states]

    def views(self, packed: Any) -> Batch:
        return Batch(*_split(packed, self.field_shapes))

    def pack(self, rows: Sequence[Row]) -> np.ndarray:
        """With no rows it is a trial, whose tokens are real so that it takes a real step's time."""
        packed = _zeros(self.field_shapes)
        batch = self.views(packed)
        batch.token_ids[:] = NO_TOKEN if rows else 0
        batch.slot[:] = self.limits.max_num_seqs
        at = 0
        for index, row in enumerate(rows):
            sequence = row.sequence
            if row.is_decode:
                batch.token_ids[at] = NEWEST_TOKEN
            else:
                chunk = sequence.token_ids[row.start : row.start + row.num_tokens]
                batch.token_ids[at : at + row.num_tokens] = chunk
            for chain in row.chains:
                own = slice(at + chain.first, at + chain.end)
                batch.token_ids[own] = chain.own_ids
                batch.gap_start[own], batch.gap_end[own] = chain.fork + 1, chain.first
            batch.page_table[index, : len(sequence.pages)] = sequence.pages
            at += row.num_tokens
        batch.start[: len(rows)] = [row.start for row in rows]
        batch.query_len[: len(rows)] = [row.num_tokens for row in rows]
        batch.slot[: len(rows)] = [row.sequence.slot for row in rows]
        if rows and self.limits.num_states:
            starts = zip(rows, pending_starts(rows), strict=True)
            batch.states[: len(rows)] = [(*row.states, start) for row, start in starts]
        return packed


def pending_starts(rows: Sequence[Row]) -> list[int]:
    """Where each row with drafts leaves its updates to a recurrent state."""
    lengths = (row.num_tokens if row.chains else 0 for row in rows)
    return list(itertools.accumulate(lengths, initial=0))[:-1]


class Work(enum.IntEnum):
    """The sampler's work that only some nodes want."""

    PENALTIES = 0
    SMALL_TOP_K = 1
    WIDE_CUT = 2
    NOISE = 3
    LOGPROBS = 4


class Nodes(NamedTuple):
    """Views into the verifier's upload, which is packed while the model runs."""

    token: Any  # i32[N], each node's index into the step's tokens
    chains: Any
    wanting: Any  # i32[kinds, N], the nodes that want each kind of Work, and then NO_TOKEN


class NodesShape(NamedTuple):
    """One shape serves every step, and a program reads as much of it as its bucket holds."""

    limits: Limits

    @property
    def field_shapes(self) -> list[tuple[int, ...]]:
        nodes, rows = self.limits.max_nodes, self.limits.max_num_seqs
        chains, drafts = self.limits.num_chains, self.limits.max_drafts
        by_row = [(rows,), (rows, chains, drafts), (rows, chains, drafts + 1)]
        return [(nodes,), *by_row, (nodes,), (nodes,), (len(Work), nodes)]

    def views(self, packed: Any, count: int | None = None) -> Nodes:
        """Of the first `count` nodes, and as many rows."""
        *fields, wanting = _split(packed, self.field_shapes)
        token, *chains = (field[:count] for field in fields)
        return Nodes(token, Chains(*chains), wanting)

    def pack(self, rows: Sequence[Row]) -> np.ndarray:
        """Nodes lie in the order of their tokens, and rows that do not sample are left out."""
        packed = _zeros(self.field_shapes)
        token, chains, wanting = self.views(packed)
        num_chains = self.limits.num_chains
        token[:], wanting[:] = NO_TOKEN if rows else 0, NO_TOKEN
        chains.slot[:] = self.limits.max_num_seqs
        chains.drafts[:] = NO_DRAFT
        chains.chain[:] = len(chains.slot) * num_chains
        tokens: list[int] = []
        slots: list[int] = []
        end, firsts = 0, []
        for row in rows:
            end += row.num_tokens
            if not row.samples:
                continue
            index, node = len(slots), len(tokens)
            tokens += range(end - row.num_nodes, end)
            slots.append(row.sequence.slot)
            firsts.append(node)
            for rank, chain in enumerate(row.chains):
                length, own = len(chain.token_ids), slice(node + chain.first, node + chain.end)
                chains.drafts[index, rank, :length] = chain.token_ids
                chains.node[index, rank, : length + 1] = chain.offsets
                chains.chain[own] = index * num_chains + rank
                chains.depth[own] = range(chain.fork + 1, length + 1)
        token[: len(tokens)], chains.slot[: len(slots)] = tokens, slots
        chains.node[: len(slots)] += np.array(firsts, np.int32)[:, None, None]
        chains.chain[firsts] = np.arange(len(slots)) * num_chains
        return packed


def _zeros(shapes: Sequence[tuple[int, ...]]) -> np.ndarray:
    return np.zeros(sum(map(math.prod, shapes)), np.int32)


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

    def start(self) -> "Download":
        """Have it cross as soon as it is computed. While compiling ahead there is only a shape."""
        if isinstance(self.words, Array):
            self.words.copy_to_host_async()
        return self

    def wait(self) -> Any:
        """The same tree, as numpy arrays."""
        views = _split(np.asarray(self.words), [leaf.shape for leaf in self.leaves])
        typed = [view.view(leaf.dtype) for view, leaf in zip(views, self.leaves, strict=True)]
        return jax.tree.unflatten(self.structure, typed)
