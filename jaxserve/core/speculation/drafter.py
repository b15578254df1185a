"""The interface of every drafter, and how a drafter's logits become drafts.

Drafts go through the request's own transforms and noise. A drafter whose logits equal the target's
is then always right, at any temperature.
"""

import abc
from collections.abc import Callable, Iterable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxserve.core.runtime.compiling.warmup import WarmupShape
from jaxserve.core.sampling.sampler import add_gumbel_noise, apply_penalties, find_top_k_top_p
from jaxserve.core.sampling.state import SamplerState, after_drafts
from jaxserve.core.scheduling.drafts import Proposal
from jaxserve.core.scheduling.plan import Prefill
from jaxserve.ops.operations import Operations


class Drafter(abc.ABC):
    """Proposes drafts. `rows` are the slots of some decodes of the step about to be launched."""

    # Whether its drafts stay on the device. If not, every earlier step is committed before it
    # proposes, and so its steps do not overlap.
    IS_ON_DEVICE: ClassVar[bool] = False

    @abc.abstractmethod
    def propose(self, rows: np.ndarray, depth: int) -> Proposal:
        """Propose chains of up to `depth` drafts.

        A drafter on the device gives codes in place of ids, and a forecast of its confidence.
        """

    @abc.abstractmethod
    def seconds(self, rows: np.ndarray) -> dict[int, float]:
        """What drafting would cost, at each depth that is worth asking for."""

    def launch(self, rows: np.ndarray) -> Callable[[], np.ndarray]:
        """Draft on the device for the rows that took a code.

        Returns a function that fetches the ids, i32[R, C, K].
        """
        raise NotImplementedError

    def forecast(self, rows: np.ndarray) -> np.ndarray | None:
        """The lead chains' likely confidence, f32[R, K], if that is known without drafting."""
        return None

    def num_positions(self, depth: int) -> int:
        """How many positions drafting writes in a row's pages, from its newest token on."""
        return 0

    def follow(self, prefills: list[Prefill]) -> None:
        """Keep up with a step's prefills. It is called only while drafting pays."""
        return

    def warmup_shapes(self) -> Iterable[WarmupShape]:
        return ()


class Pick(NamedTuple):
    """Tokens that a drafter has picked. The three fields have the same shape."""

    token_id: Array  # i32
    logit: Array  # f32, after the request's transforms and noise
    confidence: Array  # f32, its softmax share among the tokens not yet picked


def best_two(
    ops: Operations, logits: Array, state: SamplerState, is_sampled: bool
) -> tuple[Pick, Pick]:
    """Each row's draft and runner-up, from logits f32[R, V]. `is_sampled` says that some row is."""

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
    """Pick chains, [R, C, K], from a block's logits, f32[R, K, V].

    Chain c takes the runner-up at depth c - 1.

    `bias_after` maps each chain's previous token, i32[R * C], to what that adds to its next logits.
    `choose` is `best_two`.
    """
    num_rows, max_drafts, _ = logits.shape
    state = jax.tree.map(lambda field: jnp.repeat(field, num_chains, axis=0), state)
    branch_at = jnp.tile(jnp.arange(num_chains) - 1, num_rows)

    def extend(depth: Array, carry: tuple[SamplerState, Pick]) -> tuple[SamplerState, Pick]:
        state, picks = carry
        biased = jnp.repeat(logits[:, depth], num_chains, axis=0) + bias_after(state.last_token)
        pick = jax.tree.map(
            lambda a, b: jnp.where(branch_at == depth, b, a), *choose(biased, state)
        )
        state = after_drafts(state, pick.token_id[:, None], jnp.ones_like(branch_at))
        # A write at a moving offset, as in `lax.scan`, would keep the loop out of the CUDA graph.
        is_now = jnp.arange(max_drafts) == depth
        picks = jax.tree.map(lambda new, old: jnp.where(is_now, new[:, None], old), pick, picks)
        return state._replace(last_token=pick.token_id), picks

    blank = jnp.zeros((num_rows * num_chains, max_drafts), jnp.float32)
    _, picks = lax.fori_loop(0, max_drafts, extend, (state, Pick(blank.astype(int), blank, blank)))
    return jax.tree.map(lambda field: field.reshape(num_rows, num_chains, max_drafts), picks)
