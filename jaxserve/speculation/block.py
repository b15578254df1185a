"""DFlash and DSpark: every draft of a round from one pass over a block."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.models.block_drafter import WithBlockDrafter
from jaxserve.models.weight_map import Params
from jaxserve.runtime.batch import BatchShape, Download
from jaxserve.runtime.programs import Programs, locate
from jaxserve.runtime.runner import Runner
from jaxserve.runtime.state import ModelState
from jaxserve.runtime.warmup import Trial, trials_of
from jaxserve.sampling.state import SamplerState, read_slots
from jaxserve.scheduling.buckets import Buckets
from jaxserve.scheduling.chains import Proposal
from jaxserve.scheduling.scheduler import Row
from jaxserve.speculation.drafter import Drafter
from jaxserve.speculation.drafting import draft_chains


def draft(
    model: WithBlockDrafter,
    shape: BatchShape,
    params: Params,
    state: ModelState,
    slots: SamplerState,
    packed: Array,
) -> tuple[ModelState, Download]:
    """Each row of the batch is one block -> picks [R, C, K].

    A block's KV goes where the next tokens' will, and the target's next step overwrites it.
    """

    def call(method: str, *args: Any) -> Any:
        return model.apply({"params": params}, *args, method=method)

    block, limits = model.drafter.block, shape.limits
    batch = shape.views(packed)
    _, positions, view = locate(shape, batch, slots.is_done)
    sees_all = jnp.ones((shape.num_tokens, block.num_tokens), bool)
    view = view._replace(rows=view.rows._replace(tail_mask=sees_all))
    requests = read_slots(slots, batch.slot[: shape.num_tokens // block.num_tokens])
    hidden, pools = call("run_block", requests.last_token, positions, state.pools, view)
    hidden = hidden[:, : limits.max_drafts]
    logits = call("logits", hidden.reshape(-1, hidden.shape[2])).reshape(*hidden.shape[:2], -1)
    picks = draft_chains(logits, requests, lambda ids: call("bias_after", ids), limits.num_chains)
    if block.has_confidence_head:
        previous = jnp.column_stack([requests.last_token, picks.token_id[:, 0, :-1]])
        lead = call("confidence", hidden, previous)
        picks = picks._replace(confidence=picks.confidence.at[:, 0].set(jnp.nan_to_num(lead)))
    return state._replace(pools=pools), Download.of(picks)


def jit_draft(programs: Programs) -> Any:
    placement = programs.placed, programs.whole
    return jax.jit(draft, static_argnums=(0, 1), donate_argnums=3, out_shardings=placement)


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
        self._draft = jit_draft(target.programs)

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
        return trials_of(self._row_buckets, lambda count: self.launch([], count))

    def launch(self, rows: list[Row], at_least: int = 0) -> Download:
        target, num_rows = self._target, self._row_buckets.pad(max(len(rows), at_least))
        shape = BatchShape(num_rows * self._block_tokens, self._limits)
        packed = shape.pack([row._replace(num_tokens=self._block_tokens) for row in rows])
        target.state, picks = self._draft(
            target.model, shape, target.params, target.state, target.slots, packed
        )
        return picks
