"""From the model's logits to the ones that a token is drawn from, in vLLM's order."""

import jax.numpy as jnp
from jax import Array

from jaxserve.core.sampling.state import SMALL_TOP_K, SamplerState, unpack_bits
from jaxserve.core.sampling.top_k import candidates, find_cutoff
from jaxserve.ops.operations import Operations
from pallas_kernels.cutoff.reference import distance

MIN_TEMPERATURE = 0.01


def apply_masks(logits: Array, bits: Array) -> Array:
    """bits: u32[R, V/32], the tokens that a grammar allows."""
    return jnp.where(unpack_bits(bits, logits.shape[1]), logits, -jnp.inf)


def apply_penalties(logits: Array, state: SamplerState) -> Array:
    """Bias, the min_tokens mask and penalties: f32[R, V] -> f32[R, V]."""
    vocab_size = logits.shape[1]
    logits += state.logit_bias
    # A sum keeps a NaN for the verifier to find. Stops stay if a grammar has left nothing else.
    rest = logits + jnp.where(unpack_bits(state.early_bits, vocab_size), -jnp.inf, 0)
    forbids_stops = (state.num_output < state.min_tokens) & (rest.max(axis=1) > -jnp.inf)
    logits = jnp.where(forbids_stops[:, None], rest, logits)
    in_output = state.counts > 0
    seen = in_output | unpack_bits(state.prompt_bits, vocab_size)
    repetition = jnp.where(seen, state.repetition_penalty[:, None], 1)
    logits = jnp.where(logits > 0, logits / repetition, logits * repetition)
    logits -= state.frequency_penalty[:, None] * state.counts
    return logits - state.presence_penalty[:, None] * in_output


def find_top_k_top_p(
    ops: Operations, logits: Array, state: SamplerState, *, is_small: bool
) -> Array:
    """The cutoff of each row's top_k and top_p, i32[R], for the rows of one kind.

    With a small top_k, only the candidates for it are searched. The others search the vocabulary.
    """
    is_wanted = state.has_small_top_k if is_small else state.has_wide_cut
    searched = candidates(ops, logits, SMALL_TOP_K)[0] if is_small else logits
    top = searched.max(axis=1)
    searched, scaled = (_apply_temperature(each, top, state) for each in (searched, logits))
    by_count = find_cutoff(ops, searched, state.top_k, is_wanted & (state.top_k > 0))
    # Tokens that tie with the last of the top k add to the mass, and need not be candidates.
    mass = jnp.where(distance(scaled) <= by_count[:, None], jnp.exp(scaled), 0).sum(axis=1)
    has_top_p = is_wanted & (state.top_p < 1)
    by_mass = find_cutoff(ops, searched, state.top_p * mass, has_top_p, by_mass=True)
    return jnp.minimum(by_count, by_mass)


def apply_top_k_top_p(logits: Array, state: SamplerState, cutoff: Array) -> Array:
    """Temperature, min_p and the cutoff: f32[R, V] -> f32[R, V], at most 0, and -inf where cut.

    Tokens that tie with the last one kept are kept too. Only rows with a cut read their `cutoff`.
    """
    scaled = _apply_temperature(logits, logits.max(axis=1), state)
    return jnp.where(
        state.has_cut[:, None] & (distance(scaled) > cutoff[:, None]), -jnp.inf, scaled
    )


def _apply_temperature(logits: Array, top: Array, state: SamplerState) -> Array:
    """And min_p. `top` is each row's best logit."""
    scaled = (logits - top[:, None]) / jnp.maximum(state.temperature, MIN_TEMPERATURE)[:, None]
    return jnp.where(scaled >= jnp.log(state.min_p)[:, None], scaled, -jnp.inf)
