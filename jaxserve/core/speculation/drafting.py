"""From a drafter's logits to drafts.

Drafts go through the request's own transforms and noise. A drafter whose logits equal the target's
is then always right, at any temperature.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.core.sampling.sampler import add_gumbel_noise
from jaxserve.core.sampling.state import SamplerState, after_drafts
from jaxserve.core.sampling.transforms import apply_penalties, find_top_k_top_p
from jaxserve.ops.operations import Operations


class Pick(NamedTuple):
    """The three fields have the same shape."""

    token_id: Array  # i32
    logit: Array  # f32, after the request's transforms and noise
    confidence: Array  # f32, its share among the tokens that were still open


def best_two(
    ops: Operations, logits: Array, state: SamplerState, is_sampled: bool
) -> tuple[Pick, Pick]:
    """f32[R, V] -> the draft and the runner-up of each row. `is_sampled` says that some row is."""

    def best(ranked: Array) -> Pick:
        top = ranked.max(axis=1)
        share = 1 / jnp.exp(ranked - top[:, None]).sum(axis=1)
        return Pick(jnp.argmax(ranked, axis=1), top, jnp.nan_to_num(share))

    ranked = apply_penalties(logits, state)
    if is_sampled:
        small, wide = (find_top_k_top_p(ops, ranked, state, is_small=s) for s in (True, False))
        ranked = add_gumbel_noise(ranked, state, jnp.minimum(small, wide))
    first = best(ranked)
    is_first = jnp.arange(logits.shape[1]) == first.token_id[:, None]
    return first, best(jnp.where(is_first, -jnp.inf, ranked))


def draft_chains(
    logits: Array,
    state: SamplerState,
    bias_after: Callable[[Array], Array],
    num_chains: int,
    choose: Callable[[Array, SamplerState], tuple[Pick, Pick]],
) -> Pick:
    """A block's logits, f32[R, K, V] -> picks [R, C, K]. Chain c takes the runner-up at c - 1.

    `bias_after` maps each chain's previous token, i32[R * C], to what that adds to its next logits.
    `choose` is `best_two`.
    """
    num_rows, max_drafts, _ = logits.shape
    state = jax.tree.map(lambda field: jnp.repeat(field, num_chains, axis=0), state)
    branch_at = jnp.tile(jnp.arange(num_chains) - 1, num_rows)

    def extend(depth: Array, carry: tuple[SamplerState, Pick]) -> tuple[SamplerState, Pick]:
        state, picks = carry
        own = jnp.repeat(logits[:, depth], num_chains, axis=0) + bias_after(state.last_token)
        pick = jax.tree.map(lambda a, b: jnp.where(branch_at == depth, b, a), *choose(own, state))
        state = after_drafts(state, pick.token_id[:, None], jnp.ones_like(branch_at))
        # A write at a moving offset, as in `lax.scan`, would keep the loop out of the CUDA graph.
        is_now = jnp.arange(max_drafts) == depth
        picks = jax.tree.map(lambda new, old: jnp.where(is_now, new[:, None], old), pick, picks)
        return state._replace(last_token=pick.token_id), picks

    blank = jnp.zeros((num_rows * num_chains, max_drafts), jnp.float32)
    _, picks = lax.fori_loop(0, max_drafts, extend, (state, Pick(blank.astype(int), blank, blank)))
    return jax.tree.map(lambda field: field.reshape(num_rows, num_chains, max_drafts), picks)
