"""Pack a plan into two uploads: the model's batch, and the verifier's nodes.

Neither grows with the context window or the vocabulary, since lengths and page tables are on the
device.
"""

import enum
from typing import Any, NamedTuple

import numpy as np

from jaxserve.config import NO_ADAPTER, NO_STATE, Limits
from jaxserve.core.runtime.compiling.transfers import NO_TOKEN, split, zeros_for
from jaxserve.core.sampling.verifier import Chains
from jaxserve.core.scheduling.drafts import NO_DRAFT
from jaxserve.core.scheduling.plan import Plan, StateUse

FROM_SLOT = -1  # stands for a slot's newest token or its position, which the host may not know yet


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
    states: Any  # i32[R, 4] for a hybrid model: the row's StateUse
    is_long: Any  # i32[R] under LongRoPE: 1 for a prefill of a long sequence
    adapter: Any  # i32[R] with LoRA: the LoRA slot of the row's adapter, or NO_ADAPTER


class BatchShape(NamedTuple):
    """The layout of a Batch. It depends only on the token bucket, so each has one program."""

    num_tokens: int
    limits: Limits

    @property
    def field_shapes(self) -> list[tuple[int, ...]]:
        rows = min(self.num_tokens, self.limits.max_num_seqs)
        states = (rows, len(StateUse._fields) if self.limits.num_states else 0)
        is_long = (rows if self.limits.max_short_tokens else 0,)
        adapter = (rows if self.limits.has_adapters else 0,)
        return [*[(self.num_tokens,)] * 3, *[(rows,)] * 3, states, is_long, adapter]

    def views(self, packed: Any) -> Batch:
        return Batch(*split(packed, self.field_shapes))

    def blank(self) -> np.ndarray:
        """An upload that is all padding."""
        batch = self.views(packed := zeros_for(self.field_shapes))
        batch.token_ids[:], batch.start[:] = NO_TOKEN, FROM_SLOT
        batch.slot[:], batch.adapter[:] = self.limits.max_num_seqs, NO_ADAPTER
        return packed

    def pack(
        self, plan: Plan, scratch: "Scratch", lora_slots: np.ndarray | None = None
    ) -> np.ndarray:
        """The plan as an upload. `lora_slots` has the LoRA slot of each slot's adapter.

        A plan with no rows is for warm-up. Its tokens are real ids, not padding, so that it takes a
        real step's time.
        """
        batch = scratch.cleared(self)
        count, at = len(plan.decodes), plan.num_decode_tokens
        batch.token_ids[: at if plan else None] = FROM_SLOT if plan else 0
        batch.slot[:count], batch.query_len[:count] = plan.decodes, 1
        if plan.decode_states is not None:
            batch.states[:count] = plan.decode_states
        if drafts := plan.drafts:
            batch.query_len[:count] = drafts.num_tokens
            row, chain, depth = placed = np.nonzero(drafts.is_placed)
            offset, fork = drafts.offsets[placed], drafts.fork[row, chain]
            token = plan.first_nodes(count)[row] + offset
            batch.token_ids[token] = drafts.token_ids[placed]
            batch.gap_start[token], batch.gap_end[token] = fork + 1, offset - (depth - fork)
        for index, (sequence, start, length, _, _, states) in enumerate(plan.prefills, count):
            batch.token_ids[at : at + length] = sequence.token_ids[start : start + length]
            batch.start[index], batch.query_len[index] = start, length
            batch.slot[index], at = sequence.slot, at + length
            if self.limits.num_states:
                batch.states[index] = states
            if sequence.is_long:
                batch.is_long[index] = 1
        if lora_slots is not None and self.limits.has_adapters:
            count += len(plan.prefills)
            batch.adapter[:count] = lora_slots[batch.slot[:count]]
        return scratch.copy()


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
    snapshot: Any  # i32[R], the recurrent state that a row with drafts keeps at a page boundary
    wanting: Any  # i32[kinds, N], the nodes that want each kind of Work, and then NO_TOKEN


class NodesShape(NamedTuple):
    """The layout of Nodes. It is the same in every step, and a program reads only its bucket."""

    limits: Limits

    @property
    def field_shapes(self) -> list[tuple[int, ...]]:
        nodes, rows = self.limits.max_nodes, self.limits.max_num_seqs
        chains, drafts = self.limits.num_chains, self.limits.max_drafts
        by_row = [(rows,), (rows, chains, drafts), (rows, chains, drafts + 1)]
        return [(nodes,), *by_row, (nodes,), (nodes,), (rows,), (len(Work), nodes)]

    def views(self, packed: Any, count: int | None = None) -> Nodes:
        """Views of the first `count` nodes, and of as many rows."""
        *fields, wanting = split(packed, self.field_shapes)
        token, *chains, snapshot = (field[:count] for field in fields)
        return Nodes(token, Chains(*chains), snapshot, wanting)

    def blank(self) -> np.ndarray:
        token, chains, snapshot, wanting = self.views(packed := zeros_for(self.field_shapes))
        token[:], snapshot[:], wanting[:], chains.drafts[:] = NO_TOKEN, NO_STATE, NO_TOKEN, NO_DRAFT
        chains.slot[:], chains.chain[:] = len(snapshot), len(snapshot) * self.limits.num_chains
        return packed

    def pack(
        self, plan: Plan, scratch: "Scratch", wants: np.ndarray | None
    ) -> tuple[np.ndarray, list[int]]:
        """The plan's nodes as an upload, and how many of them want each kind of Work.

        wants: bool[S, kinds of Work]. Nodes lie in the order of their tokens, and rows that do not
        sample are left out.
        """
        token, chains, snapshot, wanting = scratch.cleared(self)
        sampling, num_nodes = plan.sampling, plan.num_nodes
        num_chains, count, num_decodes = self.limits.num_chains, len(sampling), len(plan.decodes)
        first = plan.first_nodes(count)
        token[: num_nodes if plan else None] = _node_tokens(plan) if plan else 0
        chains.slot[:count], chains.node[:count] = sampling, first[:, None, None]
        chains.chain[first] = np.arange(0, count * num_chains, num_chains)
        if drafts := plan.drafts:
            most = drafts.offsets.shape[2]
            chains.drafts[:num_decodes, :, :most] = drafts.token_ids
            chains.node[:num_decodes, :, 1 : most + 1] += drafts.offsets
            row, chain, depth = placed = np.nonzero(drafts.is_placed)
            node = first[row] + drafts.offsets[placed]
            chains.chain[node], chains.depth[node] = row * num_chains + chain, depth + 1
            if plan.decode_states is not None:
                snapshot[:num_decodes] = StateUse._make(plan.decode_states.T).snapshot
        counts = [0] * len(Work)
        if wants is not None and (by_row := wants[sampling]).any():
            for kind, column in enumerate(by_row[chains.chain[:num_nodes] // num_chains].T):
                (nodes,) = column.nonzero()
                wanting[kind, : len(nodes)], counts[kind] = nodes, len(nodes)
        return scratch.copy(), counts


class Scratch:
    """One host buffer for each shape, since cutting one into views is slower than filling it."""

    def __init__(self) -> None:
        self._buffers: dict[Any, tuple[np.ndarray, np.ndarray, Any]] = {}

    def cleared(self, shape: BatchShape | NodesShape) -> Any:
        """Reset the shape's buffer to padding, and return its views."""
        if not (buffers := self._buffers.get(shape)):
            packed = shape.blank()
            buffers = self._buffers[shape] = packed, shape.blank(), shape.views(packed)
        self._packed, blank, views = buffers
        self._packed[:] = blank
        return views

    def copy(self) -> np.ndarray:
        """Copy the buffer last cleared. The device may read an upload long after it is sent."""
        return self._packed.copy()


def _node_tokens(plan: Plan) -> np.ndarray:
    """Each node's index among the step's tokens.

    Every token of a decode is a node, and so is the last of a prefill that samples.
    """
    tokens, end = np.arange(plan.num_nodes), plan.num_decode_tokens
    node = end
    for prefill in plan.prefills:
        end += prefill.num_tokens
        if prefill.samples:
            tokens[node], node = end - 1, node + 1
    return tokens
