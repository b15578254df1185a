"""Check chains of drafts against the target's logits. Plain decoding is a chain of no drafts.

A *node* is one row of logits: a request's newest token, or a draft after it. At every node the
ordinary sampler chooses a token, and a draft is accepted exactly when it equals the token chosen at
the node before it. So drafts decide how far a step gets, and never what it says.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxserve.core.sampling.sampler import stop_cause
from jaxserve.core.sampling.state import SamplerState, after_drafts, read_slots
from jaxserve.ops.operations import Operations
from jaxserve.request import StopCause


class Chains(NamedTuple):
    """A step's chains of drafts. Those of one request share the nodes of their common start."""

    slot: Array  # i32[R], past the end for padding
    drafts: Array  # i32[R, C, K], padded with NO_DRAFT
    node: Array  # i32[R, C, K+1], the node after 0 to K of the chain's drafts
    chain: Array  # i32[N], row * C + chain for a chain through the node; past the end for padding
    depth: Array  # i32[N], how many of that chain's drafts lead to the node


class Verified(NamedTuple):
    token_ids: Array  # i32[R, K+1], chosen along the winning chain
    kept: Array  # i32[R, C], the tokens that each chain would commit; 0 if the row had ended
    winner: Array  # i32[R]
    cause: Array  # i32[R], the StopCause of the last token that the winner keeps


def node_states(slots: SamplerState, chains: Chains, nodes: Array) -> SamplerState:
    """The state of each node's request, as it would be after the drafts that lead to the node."""
    num_rows, num_chains, max_drafts = chains.drafts.shape
    chain = chains.chain.at[nodes].get(mode="fill", fill_value=num_rows * num_chains)
    slot = chains.slot.at[chain // num_chains].get(mode="fill", fill_value=len(slots.is_done))
    paths = chains.drafts.reshape(num_rows * num_chains, max_drafts)[chain]
    return after_drafts(read_slots(slots, slot), paths, chains.depth[nodes])


def read_logits(ops: Operations, logits: Array) -> tuple[Array, Array]:
    """Each row's best token, and whether its logits are numbers. logits: f32[R, V]."""
    token_ids, top = ops.best_token(logits)
    return token_ids, jnp.isfinite(top)


def verify(
    best: Array, is_sound: Array, drawn: Array, slots: SamplerState, chains: Chains
) -> tuple[SamplerState, Array, Verified]:
    """Choose each node's token, pick each row's winning chain, and advance the slots.

    Returns the slots, advanced by what the winners keep and by nothing else, each node's token, and
    the results by row. `best` and `is_sound` are read from masked and penalised logits. drawn:
    i32[N] has the tokens of nodes that are not greedy.
    """
    (num_rows, _, max_drafts), num_slots = chains.drafts.shape, len(slots.is_done)
    state = node_states(slots, chains, jnp.arange(len(best)))
    chosen = jnp.where(state.is_sampled, drawn, best)
    causes = jnp.where(is_sound, stop_cause(chosen, state), StopCause.FAULT)

    kept, winner = rank_chains(chains.drafts, chosen[chains.node], causes[chains.node])
    is_live = ~slots.is_done.at[chains.slot].get(mode="fill", fill_value=True)
    row = jnp.arange(num_rows)
    nodes, num_kept = chains.node[row, winner], kept[row, winner]
    last = nodes[row, num_kept - 1]
    token_ids = chosen[nodes]

    at = jnp.where(is_live, chains.slot, num_slots)
    is_kept = (jnp.arange(max_drafts + 1) < num_kept[:, None]).astype(jnp.int32)
    slots = slots._replace(
        counts=slots.counts.at[at[:, None], token_ids].add(is_kept, mode="drop"),
        num_output=slots.num_output.at[at].add(num_kept, mode="drop"),
        length=slots.length.at[at].add(num_kept, mode="drop"),
        last_token=slots.last_token.at[at].set(chosen[last], mode="drop"),
        is_done=slots.is_done.at[at].set(causes[last] != StopCause.NONE, mode="drop"),
    )
    return slots, chosen, Verified(token_ids, kept * is_live[:, None], winner, causes[last])


def rank_chains(drafts: Array, chosen: Array, causes: Array) -> tuple[Array, Array]:
    """Count the tokens that each chain would keep, and pick each row's longest.

    drafts: i32[R, C, K]; chosen, causes: i32[R, C, K+1] -> kept i32[R, C], winner i32[R].

    Each chain is cut after its first terminal before any are compared, or tokens that follow a stop
    could win the round. The end of the budget is a terminal too. Ties go to the earlier chain.
    """
    matched = _leading(drafts == chosen[..., :-1])
    first_terminal = _leading(causes == StopCause.NONE)
    kept = jnp.minimum(matched, first_terminal) + 1
    return kept, jnp.argmax(kept, axis=1)


def _leading(flags: Array) -> Array:
    """The length of the run of True that starts the last axis."""
    return jnp.argmin(jnp.pad(flags, [(0, 0), (0, 0), (0, 1)]), axis=-1)
