"""The model's jitted functions. Weights and state come in as arguments; new state goes out."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.config import NO_ADAPTER, PAGE_TOKENS, Limits
from jaxserve.core.runtime.compiling.transfers import Download
from jaxserve.core.runtime.model_state import ModelState, SlotView
from jaxserve.core.runtime.step_inputs import FROM_SLOT, Batch, BatchShape, NodesShape
from jaxserve.core.sampling import sampler
from jaxserve.core.sampling.state import decode_drafts
from jaxserve.models.decoder import ImageEmbeddings
from jaxserve.models.drafters.served import Model
from jaxserve.models.recurrent import RecurrentRows
from jaxserve.models.views import CacheView, StepView
from jaxserve.models.weight_maps.weight import Params
from jaxserve.ops.lora import with_adapters
from pallas_kernels import PagedRows


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FlatParams:
    """A model's weights, flattened once. Walking their tree would cost each step host time."""

    leaves: list[Any]
    structure: Any = field(metadata={"static": True})

    @classmethod
    def of(cls, params: Params) -> "FlatParams":
        leaves, structure = jax.tree.flatten(params)
        return cls(leaves, _first_equal(structure))

    @property
    def tree(self) -> Params:
        return self.structure.unflatten(self.leaves)


@functools.lru_cache(16)
def _first_equal(structure: Any) -> Any:
    """One object for equal structures, so that a launch compares them by identity alone."""
    return structure


def write_pages(_: None, page_table: Array, entries: Array) -> Array:
    """Update a page table. entries: i32[3, count]: slot, column and page."""
    return page_table.at[entries[0], entries[1]].set(entries[2], mode="drop")


def forward(
    model: Model,
    shape: BatchShape,
    state: ModelState,
    flat_params: FlatParams,
    slots: SlotView,
    packed: Array,
    images: ImageEmbeddings | None,
    bank: Any = None,
) -> ModelState:
    """Run the model over a step's tokens, up to the hidden states that the head reads."""
    batch, params = shape.views(packed), flat_params.tree
    row, view = locate(shape.limits, batch, slots)
    slot = batch.slot[row]
    token_ids = decode_drafts(batch.token_ids, slots.drafts, slot)
    newest = slots.last_token.at[slot].get(mode="clip")
    token_ids = jnp.where(batch.token_ids == FROM_SLOT, newest, token_ids)
    if state.adapter is not None:
        adapter = jnp.where(view.whole.is_live, batch.adapter[row], NO_ADAPTER)
        params = with_adapters(params, bank, adapter, model.ops)
        state = state._replace(adapter=state.adapter.at[: len(row)].set(adapter))
    inputs = token_ids, state.pools, state.target_states, view, images
    hidden, pools, target_states, routing = model.forward(params, *inputs)
    if state.routing is not None:
        state = state._replace(routing=state.routing.at[: len(row)].set(routing))
    hidden = state.hidden.at[: len(hidden)].set(hidden)
    return state._replace(pools=pools, hidden=hidden, target_states=target_states)


def locate(limits: Limits, batch: Batch, slots: SlotView) -> tuple[Array, StepView]:
    """Each token's row, i32[T], and the view that gives its position and its places in the KV."""
    query_end = jnp.cumsum(batch.query_len)
    query_start = query_end - batch.query_len
    is_idle = slots.is_done.at[batch.slot].get(mode="fill", fill_value=True)
    query_len = jnp.where(is_idle, 0, batch.query_len)
    is_decode = batch.start == FROM_SLOT
    start = jnp.where(is_decode, slots.length.at[batch.slot].get(mode="clip"), batch.start)

    token = jnp.arange(len(batch.token_ids))
    row = jnp.minimum((query_end <= token[:, None]).sum(axis=1), len(query_end) - 1)
    offset = token - query_start[row]
    place, is_live = start[row] + offset, offset < query_len[row]

    sees = recurrent = None
    if limits.max_drafts:
        seen = jnp.arange(1 + limits.num_chains * limits.max_drafts)
        in_gap = (seen >= batch.gap_start[:, None]) & (seen < batch.gap_end[:, None])
        sees = (seen <= offset[:, None]) & ~in_gap
    tail_mask = sees if limits.num_chains > 1 else None
    if batch.states.size:
        recurrent = RecurrentRows._make([query_start, query_len, is_decode, *batch.states.T, sees])

    def through(table: Array, num_pages: int) -> CacheView:
        write_at = jnp.where(
            is_live, in_pool(table, batch.slot[row], place), num_pages * PAGE_TOKENS
        )
        row_tables = table.at[batch.slot].get(mode="clip")
        rows = PagedRows(query_start, query_len, start + query_len, row_tables, tail_mask)
        return CacheView(write_at, rows, is_live, recurrent)

    whole, windowed, is_long = through(slots.page_tables[0], limits.num_pages), None, None
    if limits.sliding_window:
        windowed = through(slots.page_tables[1], limits.num_window_pages)
    if batch.is_long.size:
        is_long = ((batch.is_long > 0) | (start >= limits.max_short_tokens))[row]
    gap, fork = batch.gap_end - batch.gap_start, start[row] + batch.gap_start
    return row, StepView(whole, windowed, place - gap, fork, gap, is_long)


def locate_ahead(limits: Limits, slots: SlotView, slot: Array, num_tokens: int) -> StepView:
    """The view of `num_tokens` from the newest token of each of `slot`, i32[R], for a drafter."""
    no_gap, ones = jnp.zeros(len(slot) * num_tokens, jnp.int32), jnp.ones_like(slot)
    rows = FROM_SLOT * ones, num_tokens * ones, slot
    batch = Batch(no_gap, no_gap, no_gap, *rows, *jnp.zeros((3, 0)))
    return locate(replace(limits, max_drafts=0, num_chains=1), batch, slots)[1]


def in_pool(page_table: Array, slot: Array, position: Array) -> Array:
    """The index in the KV pool of a position of a slot's sequence: page * P + offset."""
    page = page_table.at[slot, position // PAGE_TOKENS].get(mode="clip")
    return page * PAGE_TOKENS + position % PAGE_TOKENS


class HeadInputs(NamedTuple):
    """Only what the output head reads, since every argument of a jitted call costs host time."""

    params: Params
    hidden: Array
    adapter: Array | None
    bank: Any


def head(
    model: Model, shape: NodesShape, count: int, logits: Array, inputs: HeadInputs, packed: Array
) -> Array:
    """Compute the logits of the step's nodes, into the first `count` rows of `logits`."""
    return logits.at[:count].set(_logits(model, inputs, shape.views(packed, count).token))


def score(model: Model, mode: str, _: None, inputs: HeadInputs, targets: Array) -> Download:
    """Compute prompt logprobs.

    targets: i32[2, R], indices into the step's tokens, and the ids that follow them.
    """
    logits = _logits(model, inputs, targets[0])
    return Download.of(sampler.score(model.ops, logits, targets[1], mode))


def read_routing(_: None, routing: Array, tokens: Array) -> Download:
    """Copy the routed experts of some of the step's tokens, before the next overwrites them."""
    return Download.of(routing.at[tokens[0]].get(mode="clip"))


def _logits(model: Model, inputs: HeadInputs, tokens: Array) -> Any:
    params, hidden, adapter, bank = inputs
    if adapter is not None:
        lora_slots = adapter.at[tokens].get(mode="fill", fill_value=NO_ADAPTER)
        params = with_adapters(params, bank, lora_slots, model.ops)
    rows = hidden.at[tokens].get(mode="fill", fill_value=0)
    return model.logits(params, rows)
