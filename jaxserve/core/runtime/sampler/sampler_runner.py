"""Launch the sampler's programs, and hold each running request's sampling state on the device."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.config import Limits
from jaxserve.core.runtime.compiling.compiler import Compiler, Program
from jaxserve.core.runtime.compiling.transfers import NO_TOKEN, Download
from jaxserve.core.runtime.model_state import allocator, slot_shapes
from jaxserve.core.runtime.sampler import programs
from jaxserve.core.runtime.sampler.slot_init import AdmissionShape, Admitted, admit
from jaxserve.core.runtime.step_inputs import NodesShape, Work
from jaxserve.core.scheduling.buckets import Buckets
from jaxserve.ops.operations import Operations
from jaxserve.ops.sharding import shape_on
from jaxserve.request import SamplingParams

SMALLEST_BUCKET = 8


class UploadedNodes(NamedTuple):
    """A step's nodes on the device."""

    packed: Any
    num_nodes: int  # padded
    num_wanting: Sequence[int]  # for each kind of Work


class Sampled(NamedTuple):
    """The sampler's results for one step, on their way to the host."""

    verified: Download
    logprobs: Download | None


class Sampler:
    """Holds the slots on the device, and launches the programs that a step's nodes need."""

    def __init__(
        self,
        compiler: Compiler,
        ops: Operations,
        limits: Limits,
        vocab_size: int,
        logprobs_mode: str,
    ) -> None:
        self._vocab_size = vocab_size
        self._init_shape, shape = AdmissionShape(limits, vocab_size), NodesShape(limits)
        most = limits.max_nodes
        self.buckets = Buckets(most, most if ops.is_row_by_row else SMALLEST_BUCKET, elastic=True)
        self._mask_buckets = Buckets(most, SMALLEST_BUCKET, elastic=True)
        self.wants = np.zeros((limits.max_num_seqs, len(Work)), bool)  # by slot
        by_node = shape_on(ops.mesh, (most,), jnp.int32)
        is_raw = logprobs_mode.startswith("raw")
        raw = shape_on(ops.mesh, (most, vocab_size), jnp.float32) if is_raw else None
        paths = shape_on(ops.mesh, (limits.max_num_seqs, limits.max_drafts + 1), jnp.int32)
        self._shapes = slot_shapes(vocab_size, limits, ops.mesh), raw, by_node, by_node, paths
        self._zeros = allocator(compiler.hosts, self._shapes)
        self.release()

        in_place = functools.partial(Program, compiler, donate=(0,))
        self._admit = in_place(admit, ops, self._init_shape)
        self._apply_masks = in_place(programs.apply_masks, ops)
        self._keep_raw = in_place(programs.keep_raw, ops, shape)
        self._apply_penalties = in_place(programs.apply_penalties, ops, shape)
        self._find_cutoffs = in_place(programs.find_cutoffs, ops, shape)
        self._sample = in_place(programs.sample, ops, shape)
        self._verify = Program(compiler, programs.verify, ops, shape, donate=(0, 1, 2))
        self._logprobs = Program(compiler, programs.logprobs, ops, shape, logprobs_mode)

    def allocate(self) -> None:
        self.slots, self._raw, self._cutoffs, self._token_ids, self.paths = self._zeros()

    def release(self) -> None:
        self.slots, self._raw, self._cutoffs, self._token_ids, self.paths = self._shapes

    def admit(self, admitted: Sequence[Admitted]) -> None:
        """Write newly admitted requests into their slots, and note what Work each one wants."""
        settings, uploads = self._init_shape.pack(admitted)
        slots = [each.slot for each in admitted]
        all_params = [each.request.params for each in admitted]
        self.wants[slots, Work.PENALTIES] = list(map(_has_penalties, all_params))
        self.wants[slots, Work.SMALL_TOP_K] = settings.has_small_top_k
        self.wants[slots, Work.WIDE_CUT] = settings.has_wide_cut
        self.wants[slots, Work.NOISE] = settings.is_sampled
        self.wants[slots, Work.LOGPROBS] = [params.logprobs is not None for params in all_params]
        for packed in uploads:
            self.slots = self._admit(None, self.slots, packed)

    def apply_masks(
        self, logits: Array, masks: Mapping[int, np.ndarray], at_least: int = 0
    ) -> Array:
        """Apply grammar masks to `logits`, which is donated.

        masks: u32[V/32], by node. Each is sent with its node, so no row can shift.
        """
        count = self._mask_buckets.pad(max(len(masks), at_least))
        nodes = np.full(count, NO_TOKEN, np.int32)
        bits = np.empty((count, -(-self._vocab_size // 32)), np.uint32)
        nodes[: len(masks)] = list(masks)
        if masks:
            np.concatenate(list(masks.values()), out=bits[: len(masks)].reshape(-1))
        return self._apply_masks(count, logits, nodes, bits)

    def warm_up_masks(self, logits: Array) -> Array:
        for count in self._mask_buckets.lengths:
            logits = self.apply_masks(logits, {}, count)
        return logits

    def run(self, logits: Array, nodes: UploadedNodes) -> tuple[Array, Sampled]:
        """Choose each node's token and verify the drafts. `logits` is donated, and comes back."""
        packed, slots, logprobs = nodes.packed, self.slots, None
        counts = [count and self.buckets.pad(count) for count in nodes.num_wanting]
        if (count := counts[Work.LOGPROBS]) and self._raw is not None:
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
        self.slots, self._token_ids, self.paths, verified = self._verify(
            self.buckets.pad(nodes.num_nodes), slots, self._token_ids, self.paths, logits, packed
        )
        if count := counts[Work.LOGPROBS]:
            inputs = self._raw, logits, self._cutoffs, self._token_ids, self.slots, packed
            logprobs = self._logprobs(count, *inputs).start()
        return logits, Sampled(verified.start(), logprobs)


def _has_penalties(params: SamplingParams) -> bool:
    penalties = params.repetition_penalty - 1, params.frequency_penalty, params.presence_penalty
    return any([params.logit_bias, params.min_tokens, *penalties])
