"""The sampler's jitted functions. The host launches only those that some node of the step wants.

So none holds a conditional. Each takes the `count` of nodes that it is compiled for, reads those
nodes from the step's logits, f32[max N, V], and writes under their indices.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.models.operations import Operations
from jaxserve.runtime.batch import NO_TOKEN, Download, NodesShape, Work
from jaxserve.sampling import sampler, scores, transforms, verifier
from jaxserve.sampling.state import SamplerState
from jaxserve.sampling.verifier import node_states

T = TypeVar("T")


def admit(_: None, slots: SamplerState, slot: Array, contents: SamplerState) -> SamplerState:
    return jax.tree.map(lambda field, value: field.at[slot].set(value), slots, contents)


def apply_masks(ops: Operations, count: int, logits: Array, nodes: Array, bits: Array) -> Array:
    """nodes: i32[count]; bits: u32[count, V/32], the mask of each."""

    def masked(logits: Array, nodes: Array, bits: Array) -> Array:
        return transforms.apply_masks(_rows(logits, nodes), bits)

    return _fill(ops, logits, masked, nodes, bits)


def keep_raw(
    ops: Operations, shape: NodesShape, count: int, raw: Array, logits: Array, packed: Array
) -> Array:
    """Logprobs are of the logits before any penalty."""
    wanting = shape.views(packed).wanting[Work.LOGPROBS, :count]
    return _fill(ops, raw, lambda _, nodes: _rows(logits, nodes), wanting)


def apply_penalties(
    ops: Operations,
    shape: NodesShape,
    count: int,
    logits: Array,
    slots: SamplerState,
    packed: Array,
) -> Array:
    _, chains, wanting = shape.views(packed)

    def penalised(logits: Array, nodes: Array) -> Array:
        return transforms.apply_penalties(_rows(logits, nodes), node_states(slots, chains, nodes))

    return _fill(ops, logits, penalised, wanting[Work.PENALTIES, :count])


def find_cutoffs(
    ops: Operations,
    shape: NodesShape,
    variant: tuple[Work, int],
    cutoffs: Array,
    logits: Array,
    slots: SamplerState,
    packed: Array,
) -> Array:
    (kind, count), (_, chains, wanting) = variant, shape.views(packed)

    def found(_: Array, nodes: Array) -> Array:
        own, state = _rows(logits, nodes), node_states(slots, chains, nodes)
        return transforms.find_top_k_top_p(ops, own, state, is_small=kind is Work.SMALL_TOP_K)

    return _fill(ops, cutoffs, found, wanting[kind, :count])


def sample(
    ops: Operations,
    shape: NodesShape,
    count: int,
    token_ids: Array,
    cutoffs: Array,
    logits: Array,
    slots: SamplerState,
    packed: Array,
) -> Array:
    _, chains, wanting = shape.views(packed)

    def drawn(_: Array, nodes: Array) -> Array:
        state = node_states(slots, chains, nodes)
        return sampler.sample(_rows(logits, nodes), state, cutoffs[nodes])

    return _fill(ops, token_ids, drawn, wanting[Work.NOISE, :count])


def verify(
    ops: Operations,
    shape: NodesShape,
    count: int,
    slots: SamplerState,
    token_ids: Array,
    logits: Array,
    packed: Array,
) -> tuple[SamplerState, Array, Download]:
    """`token_ids` come with the tokens that were drawn, and leave with those of all nodes."""
    chains = shape.views(packed, count).chains
    is_used = chains.chain < shape.limits.max_num_seqs * shape.limits.num_chains
    nodes = jnp.where(is_used, jnp.arange(count), NO_TOKEN)
    blank = jnp.zeros(count, jnp.int32), jnp.zeros(count, bool)
    read = _fill(ops, blank, lambda _, nodes: verifier.read_logits(_rows(logits, nodes)), nodes)
    slots, chosen, verified = verifier.verify(*read, token_ids[:count], slots, chains)
    return slots, token_ids.at[:count].set(chosen), Download.of(verified)


def logprobs(
    ops: Operations, shape: NodesShape, count: int, raw: Array, token_ids: Array, packed: Array
) -> Download:
    def scored(_: scores.Scores, nodes: Array) -> scores.Scores:
        return scores.score(ops, _rows(raw, nodes), token_ids[nodes])

    wanting = shape.views(packed).wanting[Work.LOGPROBS, :count]
    return Download.of(_fill(ops, scores.blank_scores(len(raw)), scored, wanting))


def _rows(logits: Array, nodes: Array) -> Array:
    return logits.at[nodes].get(mode="clip")


def _fill(ops: Operations, out: T, compute: Callable[..., T], nodes: Array, *more: Array) -> T:
    """Write `compute(out, nodes, *more)` into `out` at `nodes`, which end in padding."""

    def fill(out: T, nodes: Array, *more: Array) -> T:
        def write(old: Array, new: Array) -> Array:
            return old.at[nodes].set(new, mode="drop", unique_indices=True)

        return jax.tree.map(write, out, compute(out, nodes, *more))

    def fill_one(index: Array, out: T) -> T:
        return fill(out, *(lax.dynamic_slice_in_dim(each, index, 1) for each in (nodes, *more)))

    if ops.is_row_by_row:
        return lax.fori_loop(0, jnp.count_nonzero(nodes < NO_TOKEN), fill_one, out)
    return fill(out, nodes, *more)
