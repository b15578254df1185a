"""DFlash and DSpark: every draft of a round from one pass over a block."""

import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxserve.models.block_drafter import WithBlockDrafter
from jaxserve.models.weight_map import Params
from jaxserve.runtime.batch import BatchShape, Download
from jaxserve.runtime.compiler import Program
from jaxserve.runtime.programs import locate
from jaxserve.runtime.runner import Runner
from jaxserve.runtime.staging import Staging
from jaxserve.runtime.state import ModelState
from jaxserve.runtime.warmup import Trial, trials_of
from jaxserve.sampling.state import SamplerState, read_slots
from jaxserve.scheduling.buckets import Buckets
from jaxserve.scheduling.chains import Proposal
from jaxserve.scheduling.scheduler import Row
from jaxserve.sharding import sharding
from jaxserve.speculation.drafter import Drafter
from jaxserve.speculation.drafting import best_two, draft_chains, has_sampled


def run_blocks(
    model: WithBlockDrafter,
    shape: BatchShape,
    state: ModelState,
    params: Params,
    slots: SamplerState,
    packed: Array,
) -> tuple[ModelState, Array]:
    """Each row of the batch is one block -> the hidden state of each draft, f32[R, K, E].

    A block's KV goes where the next tokens' will, and the target's next step overwrites it.
    """
    block, batch = model.drafter.block, shape.views(packed)
    _, positions, view = locate(shape, batch, slots.is_done)
    sees_all = jnp.ones((shape.num_tokens, block.num_tokens), bool)
    view = view._replace(rows=view.rows._replace(tail_mask=sees_all))
    inputs = _requests(model, shape, slots, packed).last_token, positions, state.pools, view
    outputs: Any = model.apply({"params": params}, *inputs, method="run_block")
    hidden, pools = outputs
    return state._replace(pools=pools), hidden[:, : shape.limits.max_drafts]


def draft(
    model: WithBlockDrafter,
    variant: tuple[BatchShape, bool],
    params: Params,
    slots: SamplerState,
    packed: Array,
    hidden: Array,
) -> Download:
    """-> picks [R, C, K]. The variant says whether any row is sampled."""

    def call(method: str, *args: Any) -> Any:
        return model.apply({"params": params}, *args, method=method)

    shape, is_sampled = variant
    requests, choose = (
        _requests(model, shape, slots, packed),
        functools.partial(best_two, model.ops, is_sampled=is_sampled),
    )
    logits = call("logits", hidden.reshape(-1, hidden.shape[2])).reshape(*hidden.shape[:2], -1)
    bias_after = functools.partial(call, "bias_after")
    picks = draft_chains(logits, requests, bias_after, shape.limits.num_chains, choose)
    if model.drafter.block.has_confidence_head:
        previous = jnp.column_stack([requests.last_token, picks.token_id[:, 0, :-1]])
        lead = call("confidence", hidden, previous)
        picks = picks._replace(confidence=picks.confidence.at[:, 0].set(jnp.nan_to_num(lead)))
    return Download.of(picks)


def _requests(
    model: WithBlockDrafter, shape: BatchShape, slots: SamplerState, packed: Array
) -> SamplerState:
    num_rows = shape.num_tokens // model.drafter.block.num_tokens
    return read_slots(slots, shape.views(packed).slot[:num_rows])


class BlockDrafter(Drafter):
    """Its weights and pools are part of the target's, whose every step writes its context."""

    def __init__(self, target: Runner) -> None:
        assert isinstance(target.model, WithBlockDrafter)
        self._target = target
        self._limits = limits = target.limits
        self._block_tokens = target.model.drafter.block.num_tokens
        # More rows than this would need more memory than is set aside for the verifier.
        most = limits.max_nodes // max(limits.max_drafts // 4, limits.num_chains)
        self._row_buckets = Buckets(max(min(most, limits.max_num_seqs), 1))
        compiler, model = target.compiler, target.model
        outputs = target.state_shardings, sharding(compiler.mesh)
        self._run_blocks = Program(compiler, run_blocks, model, donate=(0,), outputs=outputs)
        self._draft = Program(compiler, draft, model)
        self._staging = Staging(compiler)

    def propose(self, rows: list[Row], depth: int) -> Proposal:
        proposal = Proposal.empty(len(rows), self._limits.num_chains, depth)
        count = min(len(rows), self._row_buckets.lengths[-1])
        picks = self.launch(rows[:count]).wait()
        proposal.token_ids[:count] = picks.token_id[:count, :, :depth]
        proposal.confidence[:count] = picks.confidence[:count, :, :depth]
        return proposal

    def seconds(self, rows: list[Row]) -> dict[int, float]:
        count = min(len(rows), self._row_buckets.lengths[-1])
        return {self._limits.max_drafts: self._row_buckets.cost(count) * len(rows) / count}

    def num_positions(self, depth: int) -> int:
        return self._block_tokens

    def trials(self) -> Iterator[Trial]:
        yield from trials_of(self._row_buckets, functools.partial(self._launch, [], False))
        for count in self._row_buckets.lengths:
            yield Trial(functools.partial(self._launch, [], True, count))

    def launch(self, rows: list[Row]) -> Download:
        return self._launch(rows, has_sampled(rows), len(rows))

    def _launch(self, rows: list[Row], is_sampled: bool, num_rows: int) -> Download:
        target = self._target
        shape = BatchShape(self._row_buckets.pad(num_rows) * self._block_tokens, self._limits)
        blocks = [row._replace(num_tokens=self._block_tokens) for row in rows]
        inputs = target.params, target.slots, self._staging.put(shape.pack(blocks))
        target.state, hidden = self._run_blocks(shape, target.state, *inputs)
        return self._draft((shape, is_sampled), *inputs, hidden)
