"""From a drafter's logits to drafts.

Drafts go through the request's own transforms and noise. A drafter whose logits equal the target's
is then always right, at any temperature.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.sampling.sampler import perturb
from jaxserve.sampling.state import SamplerState, after_drafts
from jaxserve.sampling.transforms import adjust


class Pick(NamedTuple):
    """The three fields have the same shape."""

    token_id: Array  # i32
    logit: Array  # f32, after the request's transforms and noise
    confidence: Array  # f32, its share among the tokens that were still open


def best_two(logits: Array, state: SamplerState) -> tuple[Pick, Pick]:
    """f32[R, V] -> the draft and the runner-up of each row."""

    def best(ranked: Array) -> Pick:
        top = ranked.max(axis=1)
        share = 1 / jnp.exp(ranked - top[:, None]).sum(axis=1)
        return Pick(jnp.argmax(ranked, axis=1), top, jnp.nan_to_num(share))

    ranked = perturb(adjust(logits, state), state)
    first = best(ranked)
    is_first = jnp.arange(logits.shape[1]) == first.token_id[:, None]
    return first, best(jnp.where(is_first, -jnp.inf, ranked))


def draft_chains(
    logits: Array, state: SamplerState, bias_after: Callable[[Array], Array], num_chains: int
) -> Pick:
    """A block's logits, f32[R, K, V] -> picks [R, C, K]. Chain c takes the runner-up at c - 1.

    `bias_after` maps each chain's previous token, i32[R * C], to what that adds to its next logits.
    """
    num_rows, max_drafts, _ = logits.shape
    state = jax.tree.map(lambda field: jnp.repeat(field, num_chains, axis=0), state)
    branch_at = jnp.tile(jnp.arange(num_chains) - 1, num_rows)

    def extend(state: SamplerState, depth: Array) -> tuple[SamplerState, Pick]:
        own = jnp.repeat(logits[:, depth], num_chains, axis=0) + bias_after(state.last_token)
        pick = jax.tree.map(lambda a, b: jnp.where(branch_at == depth, b, a), *best_two(own, state))
        state = after_drafts(state, pick.token_id[:, None], jnp.ones_like(branch_at))
        return state._replace(last_token=pick.token_id), pick

    _, picks = lax.scan(extend, state, jnp.arange(max_drafts))
    return jax.tree.map(lambda field: field.T.reshape(num_rows, num_chains, max_drafts), picks)
