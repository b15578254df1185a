"""Check chains of drafts against the target's logits. Plain decoding is a chain of no drafts.

A *node* is one row of logits: a request's newest token, or a draft after it. At every node the
ordinary sampler chooses a token, and a draft is accepted exactly when it equals the token chosen at
the node before it. So drafts decide how far a step gets, and never what it says.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.request import StopCause
from jaxserve.sampling.sampler import choose, stop_cause
from jaxserve.sampling.scores import Scores, no_scores, score
from jaxserve.sampling.state import SamplerState, after_drafts, read_slots, unpack_bits
from jaxserve.sampling.transforms import adjust


class Chains(NamedTuple):
    """Chains of one request share the nodes of their common start."""

    slot: Array  # i32[R], past the end for padding
    drafts: Array  # i32[R, C, K], padded with NO_DRAFT
    node: Array  # i32[R, C, K+1], the node after 0 to K of the chain's drafts
    chain: Array  # i32[N], row * C + chain for a chain through the node; past the end for padding
    depth: Array  # i32[N], how many of that chain's drafts lead to the node


class Masks(NamedTuple):
    """Which tokens a grammar allows: numpy on the host, traced arrays on the device."""

    bits: Any  # u32[1 + N, V/32]; mask 0 allows everything
    index: Any  # i32[R, C, K+1], the mask of the node after 0 to K of a chain's drafts


class Verified(NamedTuple):
    token_ids: Array  # i32[R, K+1], chosen along the winning chain
    kept: Array  # i32[R, C], the tokens that each chain would commit; 0 if the row had ended
    winner: Array  # i32[R]
    cause: Array  # i32[R], the StopCause of the last token that the winner keeps
    scores: Scores  # of each node's token, with a leading axis N


def verify(
    logits: Array, slots: SamplerState, chains: Chains, masks: Masks
) -> tuple[SamplerState, Verified]:
    """logits: f32[N, V]. The slots advance by what the winners keep, and by nothing else."""
    num_rows, num_chains, max_drafts = chains.drafts.shape
    num_slots = len(slots.is_done)
    node_slot = chains.slot.at[chains.chain // num_chains].get(mode="fill", fill_value=num_slots)
    paths = chains.drafts.reshape(num_rows * num_chains, max_drafts)[chains.chain]

    def node_state() -> SamplerState:
        return after_drafts(read_slots(slots, node_slot), paths, chains.depth)

    state = node_state()
    by_chain = masks.index.reshape(num_rows * num_chains, -1)
    mask = by_chain.at[chains.chain, chains.depth].get(mode="fill", fill_value=0)
    logits = lax.cond(
        mask.any(), _allowed_only, lambda logits, *_: logits, logits, masks.bits, mask
    )
    with jax.named_scope("sample"):
        # The branch reads the slots anew, so that other steps gather nothing as long as V.
        adjusted = lax.cond(
            state.is_adjusted.any(), lambda: adjust(logits, node_state()), lambda: logits
        )
        chosen = choose(adjusted, state)
    causes = jnp.where(jnp.isfinite(logits.max(axis=1)), stop_cause(chosen, state), StopCause.FAULT)
    scores = lax.cond(state.wants_logprobs.any(), score, no_scores, logits, chosen)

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
        last_token=slots.last_token.at[at].set(chosen[last], mode="drop"),
        is_done=slots.is_done.at[at].set(causes[last] != StopCause.NONE, mode="drop"),
    )
    return slots, Verified(token_ids, kept * is_live[:, None], winner, causes[last], scores)


def _allowed_only(logits: Array, bits: Array, mask: Array) -> Array:
    return jnp.where(unpack_bits(bits[mask], logits.shape[1]), logits, -jnp.inf)


def rank_chains(drafts: Array, chosen: Array, causes: Array) -> tuple[Array, Array]:
    """drafts: i32[R, C, K]; chosen, causes: i32[R, C, K+1] -> kept i32[R, C], winner i32[R].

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
