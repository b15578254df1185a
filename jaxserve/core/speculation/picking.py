"""How a drafter's logits become drafts.

Drafts go through the request's own transforms and noise. A drafter whose logits equal the target's
is then always right, at any temperature. All of that works on the drafter's candidates alone, so
one with a small vocabulary is cheap.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxserve.core.runtime.step_inputs import Work
from jaxserve.core.sampling import sampler
from jaxserve.core.sampling.state import SamplerState, for_tokens
from jaxserve.models.drafters.head import DraftLogits
from jaxserve.ops.operations import Operations


class Pick(NamedTuple):
    """Tokens that a drafter has picked. The three fields have the same shape."""

    token_id: Array  # i32
    logit: Array  # f32, after the request's transforms and noise
    confidence: Array  # f32, its softmax share among the tokens not yet picked

    @classmethod
    def blank(cls, *shape: int) -> "Pick":
        return cls(jnp.zeros(shape, jnp.int32), *jnp.zeros((2, *shape), jnp.float32))

    def with_depth(self, depth: Array, picks: "Pick") -> "Pick":
        """These chains, [R, C, K], with `picks`, [R, C], at that depth."""
        # A write at a moving offset, as in `lax.scan`, would keep a loop out of the CUDA graph.
        is_now = jnp.arange(self.token_id.shape[2]) == depth
        return jax.tree.map(lambda new, old: jnp.where(is_now, new[..., None], old), picks, self)


def are_plain(wants: np.ndarray) -> bool:
    """Whether all of these rows, bool[R, kinds of Work], are greedy and have no penalties."""
    return not wants[:, [Work.PENALTIES, Work.NOISE]].any()


def best_two(
    ops: Operations,
    logits: DraftLogits,
    requests: SamplerState,
    earlier: Array,
    depth: Array,
    *,
    is_plain: bool,
) -> tuple[Pick, Pick]:
    """Each chain's next draft and its runner-up, [R, C].

    `requests` has the R rows' states, and the first `depth` of `earlier`, i32[R, C, K], are each
    chain's drafts so far.
    """
    (num_rows, num_chains, _), width = earlier.shape, logits.logits.shape[2]
    token_ids = jnp.arange(width)[None] if logits.token_ids is None else logits.token_ids
    ranked = jnp.broadcast_to(logits.logits, (num_rows, num_chains, width))
    if not is_plain:
        state = requests if logits.token_ids is None else for_tokens(requests, token_ids)
        ranked = _transformed(ops, ranked, token_ids, state, earlier, depth)

    def best(ranked: Array) -> list[Array]:
        flat = ranked.reshape(-1, width)
        return [part.reshape(num_rows, num_chains) for part in ops.best_token(flat)]

    column, top = best(ranked)
    rest = jnp.where(jnp.arange(width) == column[..., None], -jnp.inf, ranked)
    second_column, second = best(rest)
    # The runner-up's share of the rest gives the best one's share of all, with no second pass.
    shares = ops.softmax(rest.reshape(-1, width)).reshape(rest.shape)
    share = jnp.nan_to_num(jnp.take_along_axis(shares, second_column[..., None], axis=2)[..., 0])
    top_share = jnp.where(share > 0, share / (share + jnp.exp(second - top)), top > -jnp.inf)

    def token_id(column: Array) -> Array:
        return jnp.take_along_axis(token_ids, column, axis=1, mode="clip")

    return Pick(token_id(column), top, top_share), Pick(token_id(second_column), second, share)


def forked(first: Pick, second: Pick, depth: Array, num_chains: int) -> Pick:
    """Each chain's draft, [R, C]. Chain c takes the runner-up at depth c - 1, or else the best."""
    forks_here = jnp.arange(num_chains) - 1 == depth
    return jax.tree.map(lambda a, b: jnp.where(forks_here, b, a), first, second)


def _transformed(
    ops: Operations,
    logits: Array,
    token_ids: Array,
    requests: SamplerState,
    earlier: Array,
    depth: Array,
) -> Array:
    """Apply penalties, cuts and noise to f32[R, C, M], so that each chain's best is its draw."""
    num_chains, width = logits.shape[1:]
    requests = requests._replace(num_output=requests.num_output + depth)
    state = jax.tree.map(lambda field: jnp.repeat(field, num_chains, axis=0), requests)
    drafted = jnp.where(jnp.arange(earlier.shape[2]) < depth, earlier, -1)
    added = sum(token_ids[:, None] == draft[..., None] for draft in jnp.unstack(drafted, axis=2))
    state = state._replace(counts=state.counts + jnp.reshape(added, (-1, width)))
    flat = sampler.apply_penalties(logits.reshape(-1, width), state)

    def with_cuts() -> Array:
        find = functools.partial(sampler.find_top_k_top_p, ops, flat, state)
        cutoff = jnp.minimum(find(is_small=True), find(is_small=False))
        return sampler.apply_top_k_top_p(flat, state, cutoff)

    def without_cuts() -> Array:
        temperature = jnp.maximum(state.temperature, sampler.MIN_TEMPERATURE)
        return (flat - ops.best_token(flat)[1][:, None]) / temperature[:, None]

    if ops.is_row_by_row:  # on a CPU, the searches cost as much as all the rest of a draft
        cut = lax.cond((state.has_cut | (state.min_p > 0)).any(), with_cuts, without_cuts)
    else:
        cut = with_cuts()
    noisy = cut.reshape(logits.shape) + sampler.noise_of(requests, token_ids)[:, None]
    return jnp.where(requests.is_sampled[:, None, None], noisy, flat.reshape(logits.shape))
