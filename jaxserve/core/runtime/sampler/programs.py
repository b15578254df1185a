"""The sampler's jitted functions.

The host launches only those that some node of the step needs, so none holds a conditional. Each
takes the `count` of nodes that it is compiled for, reads those nodes from the step's logits,
f32[max N, V], and writes its results at their indices.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.core.runtime.compiling.transfers import NO_TOKEN, Download
from jaxserve.core.runtime.step_inputs import Nodes, NodesShape, Work
from jaxserve.core.sampling import sampler, verifier
from jaxserve.core.sampling.state import SamplerState, decode_drafts
from jaxserve.core.sampling.verifier import node_states
from jaxserve.link.messages import Logprobs
from jaxserve.ops.operations import Operations

T = TypeVar("T")


def _nodes(
    shape: NodesShape, slots: SamplerState, packed: Array, count: int | None = None
) -> Nodes:
    """Unpack the step's nodes, with the drafts' ids in place of their codes."""
    nodes = shape.views(packed, count)
    drafts = decode_drafts(nodes.chains.drafts, slots.drafts, nodes.chains.slot[:, None, None])
    return nodes._replace(chains=nodes.chains._replace(drafts=drafts))


def apply_masks(ops: Operations, count: int, logits: Array, nodes: Array, bits: Array) -> Array:
    """Apply grammar masks. nodes: i32[count]; bits: u32[count, V/32], the mask of each."""

    def masked(logits: Array, nodes: Array, bits: Array) -> Array:
        return sampler.apply_masks(_rows(logits, nodes), bits)

    return fill_rows(ops, logits, masked, nodes, bits)


def keep_raw(
    ops: Operations, shape: NodesShape, count: int, raw: Array, logits: Array, packed: Array
) -> Array:
    """Copy the logits of the nodes that want logprobs, which are taken before any penalty."""
    wanting = shape.views(packed).wanting[Work.LOGPROBS, :count]
    return fill_rows(ops, raw, lambda _, nodes: _rows(logits, nodes), wanting)


def apply_penalties(
    ops: Operations,
    shape: NodesShape,
    count: int,
    logits: Array,
    slots: SamplerState,
    packed: Array,
) -> Array:
    _, chains, _, wanting = _nodes(shape, slots, packed)

    def penalised(logits: Array, nodes: Array) -> Array:
        return sampler.apply_penalties(_rows(logits, nodes), node_states(slots, chains, nodes))

    return fill_rows(ops, logits, penalised, wanting[Work.PENALTIES, :count])


def find_cutoffs(
    ops: Operations,
    shape: NodesShape,
    variant: tuple[Work, int],
    cutoffs: Array,
    logits: Array,
    slots: SamplerState,
    packed: Array,
) -> Array:
    """Find the top_k and top_p cutoff of each node that wants the variant's kind of search."""
    (kind, count), (_, chains, _, wanting) = variant, _nodes(shape, slots, packed)

    def node_cutoffs(_: Array, nodes: Array) -> Array:
        rows, state = _rows(logits, nodes), node_states(slots, chains, nodes)
        return sampler.find_top_k_top_p(ops, rows, state, is_small=kind is Work.SMALL_TOP_K)

    return fill_rows(ops, cutoffs, node_cutoffs, wanting[kind, :count])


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
    """Draw a token for each node that is not greedy."""
    _, chains, _, wanting = _nodes(shape, slots, packed)

    def drawn(_: Array, nodes: Array) -> Array:
        state = node_states(slots, chains, nodes)
        return sampler.sample(ops, _rows(logits, nodes), state, cutoffs[nodes])

    return fill_rows(ops, token_ids, drawn, wanting[Work.NOISE, :count])


def verify(
    ops: Operations,
    shape: NodesShape,
    count: int,
    slots: SamplerState,
    token_ids: Array,
    paths: Array,
    logits: Array,
    packed: Array,
) -> tuple[SamplerState, Array, Array, Download]:
    """Choose each node's token, verify the drafts, and advance the slots.

    `token_ids` holds the drawn tokens on entry, and those of all nodes on return. paths: i32[S,
    K+1] gets the offsets of the tokens that each row keeps, and then NO_TOKEN.
    """
    chains = _nodes(shape, slots, packed, count).chains
    is_used = chains.chain < shape.limits.max_num_seqs * shape.limits.num_chains
    nodes = jnp.where(is_used, jnp.arange(count), NO_TOKEN)
    blank = jnp.zeros(count, jnp.int32), jnp.zeros(count, bool)
    best_and_sound = fill_rows(
        ops, blank, lambda _, nodes: verifier.read_logits(ops, _rows(logits, nodes)), nodes
    )
    slots, chosen, verified = verifier.verify(*best_and_sound, token_ids[:count], slots, chains)
    row = jnp.arange(len(chains.slot))
    nodes, num_kept = chains.node[row, verified.winner], verified.kept[row, verified.winner]
    offsets = jnp.where(
        jnp.arange(nodes.shape[1]) < num_kept[:, None], nodes - nodes[:, :1], NO_TOKEN
    )
    paths = jnp.full_like(paths, NO_TOKEN).at[: len(offsets)].set(offsets)
    return slots, token_ids.at[:count].set(chosen), paths, Download.of(verified)


def logprobs(
    ops: Operations,
    shape: NodesShape,
    mode: str,
    count: int,
    raw: Array | None,
    logits: Array,
    cutoffs: Array,
    token_ids: Array,
    slots: SamplerState,
    packed: Array,
) -> Download:
    """Score the chosen tokens, from the `raw` logits if given and else from the processed ones."""
    _, chains, _, wanting = shape.views(packed)

    def scored(_: Logprobs, nodes: Array) -> Logprobs:
        penalised = _rows(logits, nodes)
        if raw is None:  # the slots have advanced, but only their settings are read
            state = node_states(slots, chains, nodes)
            rows = sampler.processed_logits(penalised, state, cutoffs[nodes], mode)
        else:
            rows = _rows(raw, nodes)
        scores = sampler.score(ops, rows, token_ids[nodes], mode)
        return scores._replace(is_forced=sampler.is_forced(penalised))

    blank = sampler.blank_logprobs(len(logits))
    return Download.of(fill_rows(ops, blank, scored, wanting[Work.LOGPROBS, :count]))


def _rows(logits: Array, nodes: Array) -> Array:
    return logits.at[nodes].get(mode="clip")


def fill_rows(ops: Operations, out: T, compute: Callable[..., T], nodes: Array, *more: Array) -> T:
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
