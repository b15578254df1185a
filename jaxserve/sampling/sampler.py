"""Choose each row's next token, and decide whether it ends the reply.

A token is argmax(transformed logits + Gumbel noise), with the noise keyed by the request and the
token's index in the output. So neither the batch, nor the slot, nor a preemption can change it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.request import StopCause
from jaxserve.sampling.scores import Scores, no_scores, score
from jaxserve.sampling.state import SamplerState, has_bit
from jaxserve.sampling.transforms import adjust, narrow


class Sampled(NamedTuple):
    """A span of tokens for each row. Without drafts (K = 0) it is one token long."""

    token_ids: Array  # i32[R, K+1]
    num_tokens: Array  # i32[R]; 0 for a row that had already ended
    cause: Array  # i32[R], the StopCause of the span's last token
    scores: Scores  # with leading axes [R, K+1]


def sample(logits: Array, slots: SamplerState, slot: Array) -> tuple[SamplerState, Sampled]:
    """logits: f32[R, V]; slot: i32[R], past the end for padding."""
    state = jax.tree.map(lambda field: field.at[slot].get(mode="fill", fill_value=0), slots)
    is_live = (slot < len(slots.is_done)) & ~state.is_done
    token_ids = choose(logits, state)
    cause = stop_cause(token_ids, state)
    cause = jnp.where(jnp.isfinite(logits.max(axis=1)), cause, StopCause.FAULT)
    scores = lax.cond(state.wants_logprobs.any(), score, no_scores, logits, token_ids)

    at = jnp.where(is_live, slot, len(slots.is_done))
    slots = slots._replace(
        counts=slots.counts.at[at, token_ids].add(1, mode="drop"),
        num_output=slots.num_output.at[at].add(1, mode="drop"),
        last_token=slots.last_token.at[at].set(token_ids, mode="drop"),
        is_done=slots.is_done.at[at].set(cause != StopCause.NONE, mode="drop"),
    )
    spans = jax.tree.map(lambda field: field[:, None], scores)
    return slots, Sampled(token_ids[:, None], is_live.astype(jnp.int32), cause, spans)


def choose(logits: Array, state: SamplerState) -> Array:
    """f32[R, V] -> i32[R]. Work that no row of the batch asks for is skipped."""

    def draw(logits: Array) -> Array:
        noisy = narrow(logits, state) + gumbel_noise(state, logits.shape[1])
        return greedy(jnp.where(state.temperature[:, None] > 0, noisy, logits))

    def greedy(logits: Array) -> Array:
        return jnp.argmax(logits, axis=1)

    return lax.cond((state.temperature > 0).any(), draw, greedy, adjust(logits, state))


def gumbel_noise(state: SamplerState, vocab_size: int) -> Array:
    """-> f32[R, V]."""

    def row(key_words: Array, output_index: Array) -> Array:
        key = jax.random.wrap_key_data(key_words, impl="threefry2x32")
        return jax.random.gumbel(jax.random.fold_in(key, output_index), (vocab_size,), jnp.float32)

    return jax.vmap(row)(state.noise_key, state.num_output)


def stop_cause(token_ids: Array, state: SamplerState) -> Array:
    """i32[R] -> the StopCause of each, i32[R]. The first condition that holds wins."""
    conditions = {
        StopCause.EOS: token_ids == state.eos_id,
        StopCause.STOP_TOKEN: has_bit(state.stop_bits, token_ids),
        StopCause.LENGTH: state.num_output + 1 >= state.max_tokens,
    }
    return jnp.select(list(conditions.values()), list(map(int, conditions)), int(StopCause.NONE))
