"""The sampler's state for a request: its settings, and what it has generated so far."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.core.scheduling.drafts import FIRST_CODE

SMALL_TOP_K = 512  # up to here, top_k and top_p search only some chunks of the vocabulary
# The fields that a request's SamplingParams give as they are.
FLOAT_SETTINGS = (
    *("temperature", "top_p", "min_p"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
)


class SamplerState(NamedTuple):
    """One request's state. In a batch or in the slots, every field has a leading axis."""

    # Chosen by the request.
    temperature: Array  # f32; 0 is greedy
    top_k: Array  # i32; 0 is off
    top_p: Array  # f32; 1 is off
    min_p: Array  # f32
    repetition_penalty: Array  # f32
    frequency_penalty: Array  # f32
    presence_penalty: Array  # f32
    logit_bias: Array  # f32[V]
    noise_key: Array  # u32[2]
    min_tokens: Array  # i32
    max_tokens: Array  # i32
    eos_id: Array  # i32; -1 matches no token
    stop_bits: Array  # u32[V/32]
    early_bits: Array  # u32[V/32], masked until min_tokens
    prompt_bits: Array  # u32[V/32]

    # Advanced by each token.
    counts: Array  # i32[V], over the output only
    num_output: Array  # i32
    last_token: Array  # i32
    length: Array  # i32, the position of that token
    drafts: Any  # i32[C * K], what a drafter on the device has proposed to follow it
    is_done: Array  # bool; set so that a step planned before the host knew of the end does nothing

    @property
    def is_sampled(self) -> Array:
        return self.temperature > 0

    @property
    def has_cut(self) -> Array:
        return self.is_sampled & ((self.top_k > 0) | (self.top_p < 1))

    @property
    def has_small_top_k(self) -> Array:
        return self.is_sampled & (self.top_k > 0) & (self.top_k <= SMALL_TOP_K)

    @property
    def has_wide_cut(self) -> Array:
        """Whether top_k or top_p must search the whole vocabulary."""
        return self.has_cut & ~self.has_small_top_k


def read_slots(slots: SamplerState, slot: Array) -> SamplerState:
    """The states in `slot`, i32[R]. A slot past the end reads as a request with all zeros."""
    return jax.tree.map(lambda field: field.at[slot].get(mode="fill", fill_value=0), slots)


def after_drafts(state: SamplerState, drafts: Array, depth: Array) -> SamplerState:
    """The state as it would be after the first `depth` (i32[R]) of `drafts` (i32[R, K])."""
    is_taken = (jnp.arange(drafts.shape[1]) < depth[:, None]).astype(jnp.int32)
    counts = state.counts.at[jnp.arange(len(drafts))[:, None], drafts].add(is_taken)
    return state._replace(counts=counts, num_output=state.num_output + depth)


def for_tokens(state: SamplerState, token_ids: Array) -> SamplerState:
    """The state for a vocabulary of only these tokens, i32[R or 1, M]. It cannot tell stops."""

    def taken(field: Array, columns: Array = token_ids) -> Array:
        return jnp.take_along_axis(field, columns, axis=1, mode="clip")

    def taken_bits(bits: Array) -> Array:
        flags = taken(bits, token_ids // 32) >> (token_ids % 32).astype(jnp.uint32) & 1
        words = jnp.pad(flags, [(0, 0), (0, -flags.shape[1] % 32)]).reshape(len(bits), -1, 32)
        return (words << jnp.arange(32, dtype=jnp.uint32)).sum(axis=2)

    return state._replace(
        logit_bias=taken(state.logit_bias),
        counts=taken(state.counts),
        early_bits=taken_bits(state.early_bits),
        prompt_bits=taken_bits(state.prompt_bits),
    )


def decode_drafts(token_ids: Array, drafts: Array, slot: Array) -> Array:
    """Put each slot's `drafts`, i32[S, C * K], in place of the codes among the ids."""
    if not drafts.size:
        return token_ids
    drafted = drafts.at[slot, FIRST_CODE - token_ids].get(mode="clip")
    return jnp.where(token_ids <= FIRST_CODE, drafted, token_ids)


def unpack_bits(bits: Array, vocab_size: int) -> Array:
    """Expand a set of tokens from bits to flags: u32[R, V/32] -> bool[R, V]."""
    members = (bits[:, :, None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
    return members.reshape(len(bits), -1)[:, :vocab_size] != 0


def has_bit(bits: Array, token_ids: Array) -> Array:
    """Whether each row's token is in its set: u32[R, V/32], i32[R] -> bool[R]."""
    words = bits[jnp.arange(len(bits)), token_ids // 32]
    return (words >> (token_ids % 32).astype(jnp.uint32)) & 1 != 0
