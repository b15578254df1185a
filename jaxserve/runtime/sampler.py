"""The sampler on the device: the requests' slots, and the programs that a step's nodes want."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.config import Limits
from jaxserve.models.operations import Operations
from jaxserve.request import Request
from jaxserve.runtime import sampler_programs as programs
from jaxserve.runtime.batch import NO_TOKEN, Download, NodesShape, Work
from jaxserve.runtime.compiler import Compiler, Program
from jaxserve.runtime.state import allocate, slot_contents, slot_shapes
from jaxserve.scheduling.buckets import Buckets
from jaxserve.sharding import shape_on

SMALLEST_BUCKET = 8


class Uploaded(NamedTuple):
    """A step's nodes on the device."""

    packed: Any
    num_nodes: int  # padded
    num_wanting: Sequence[int]  # for each kind of Work


class Sampled(NamedTuple):
    verified: Download
    scores: Download | None


class Sampler:
    def __init__(
        self, compiler: Compiler, ops: Operations, limits: Limits, vocab_size: int
    ) -> None:
        self._vocab_size = vocab_size
        self._shape = shape = NodesShape(limits)
        most = limits.max_nodes
        self.buckets = Buckets(most, most if ops.is_row_by_row else SMALLEST_BUCKET, elastic=True)
        self._wants = np.zeros((limits.max_num_seqs, len(Work)), bool)  # by slot
        by_node = shape_on(ops.mesh, (most,), jnp.int32)
        raw = shape_on(ops.mesh, (most, vocab_size), jnp.float32)
        self._shapes = slot_shapes(vocab_size, limits, ops.mesh), raw, by_node, by_node
        self.slots, self._raw, self._cutoffs, self._token_ids = self._shapes

        in_place = functools.partial(Program, compiler, donate=(0,))
        self._admit = in_place(programs.admit)
        self._apply_masks = in_place(programs.apply_masks, ops)
        self._keep_raw = in_place(programs.keep_raw, ops, shape)
        self._apply_penalties = in_place(programs.apply_penalties, ops, shape)
        self._find_cutoffs = in_place(programs.find_cutoffs, ops, shape)
        self._sample = in_place(programs.sample, ops, shape)
        self._verify = Program(compiler, programs.verify, ops, shape, donate=(0, 1))
        self._logprobs = Program(compiler, programs.logprobs, ops, shape)

    def allocate(self) -> None:
        self.slots, self._raw, self._cutoffs, self._token_ids = allocate(self._shapes)

    def release(self) -> None:
        self.slots, self._raw, self._cutoffs, self._token_ids = self._shapes

    def admit(self, slot: int, request: Request, output_ids: list[int]) -> None:
        params, contents = request.params, slot_contents(request, output_ids, self._vocab_size)
        penalties = params.repetition_penalty - 1, params.frequency_penalty, params.presence_penalty
        wants = self._wants[slot]
        wants[Work.PENALTIES] = any([params.logit_bias, params.min_tokens, *penalties])
        wants[Work.SMALL_TOP_K] = contents.has_small_top_k
        wants[Work.WIDE_CUT] = contents.has_wide_cut
        wants[Work.NOISE] = contents.is_sampled
        wants[Work.LOGPROBS] = params.logprobs is not None
        self.slots = self._admit(None, self.slots, np.int32(slot), contents)

    def list_work(self, packed: np.ndarray, num_nodes: int) -> list[int]:
        """Write into the upload which nodes want what -> how many want each kind of Work."""
        _, chains, wanting = self._shape.views(packed)
        wants = self._wants[chains.slot[chains.chain[:num_nodes] // self._shape.limits.num_chains]]
        counts = wants.sum(axis=0).tolist()
        for kind, count in enumerate(counts):
            if count:
                wanting[kind, :count] = np.flatnonzero(wants[:, kind])
        return counts

    def apply_masks(
        self, logits: Array, masks: Mapping[int, np.ndarray], at_least: int = 0
    ) -> Array:
        """`logits` is donated. masks: u32[V/32] by node."""
        count = self.buckets.pad(max(len(masks), at_least))
        nodes = np.full(count, NO_TOKEN, np.int32)
        bits = np.zeros((count, -(-self._vocab_size // 32)), np.uint32)
        for index, (node, mask) in enumerate(masks.items()):
            nodes[index], bits[index] = node, mask
        return self._apply_masks(count, logits, nodes, bits)

    def run(self, logits: Array, nodes: Uploaded) -> tuple[Array, Sampled]:
        """Choose each node's token and verify the drafts. `logits` is donated, and comes back."""
        packed, slots, scores = nodes.packed, self.slots, None
        counts = [count and self.buckets.pad(count) for count in nodes.num_wanting]
        if count := counts[Work.LOGPROBS]:
            self._raw = self._keep_raw(count, self._raw, logits, packed)
        if count := counts[Work.PENALTIES]:
            logits = self._apply_penalties(count, logits, slots, packed)
        for kind in (Work.SMALL_TOP_K, Work.WIDE_CUT):
            if count := counts[kind]:
                self._cutoffs = self._find_cutoffs(
                    (kind, count), self._cutoffs, logits, slots, packed
                )
        if count := counts[Work.NOISE]:
            self._token_ids = self._sample(
                count, self._token_ids, self._cutoffs, logits, slots, packed
            )
        self.slots, self._token_ids, verified = self._verify(
            self.buckets.pad(nodes.num_nodes), slots, self._token_ids, logits, packed
        )
        if count := counts[Work.LOGPROBS]:
            scores = self._logprobs(count, self._raw, self._token_ids, packed).start()
        return logits, Sampled(verified.start(), scores)
