"""From the model's logits to the ones that a token is drawn from, in vLLM's order."""

import jax.numpy as jnp
from jax import Array, lax

from jaxserve.sampling.state import SamplerState, unpack_bits

MIN_TEMPERATURE = 0.01


def adjust(logits: Array, state: SamplerState) -> Array:
    """Bias, the min_tokens mask and penalties: f32[R, V] -> f32[R, V]."""
    vocab_size = logits.shape[1]
    logits += state.logit_bias

    def forbid_stops(logits: Array) -> Array:
        """Unless a grammar has left nothing else."""
        rest = jnp.where(unpack_bits(state.early_bits, vocab_size), -jnp.inf, logits)
        return jnp.where((too_early & (rest.max(axis=1) > -jnp.inf))[:, None], rest, logits)

    too_early = state.num_output < state.min_tokens
    logits = lax.cond(too_early.any(), forbid_stops, lambda logits: logits, logits)
    in_output = state.counts > 0
    seen = in_output | unpack_bits(state.prompt_bits, vocab_size)
    repetition = jnp.where(seen, state.repetition_penalty[:, None], 1)
    logits = jnp.where(logits > 0, logits / repetition, logits * repetition)
    logits -= state.frequency_penalty[:, None] * state.counts
    return logits - state.presence_penalty[:, None] * in_output


def narrow(logits: Array, state: SamplerState) -> Array:
    """Temperature, min_p, top_k and top_p: f32[R, V] -> f32[R, V], at most 0, -inf where cut.

    Tokens that tie with the last one kept are kept too.
    """
    logits -= logits.max(axis=1, keepdims=True)
    logits /= jnp.maximum(state.temperature, MIN_TEMPERATURE)[:, None]
    logits = jnp.where(logits >= jnp.log(state.min_p)[:, None], logits, -jnp.inf)

    def top_k(logits: Array) -> Array:
        return _keep_best(logits, jnp.ones(logits.shape, jnp.int32), state.top_k, has_top_k)

    def top_p(logits: Array) -> Array:
        mass = jnp.exp(logits)
        return _keep_best(logits, mass, state.top_p * mass.sum(axis=1), has_top_p)

    has_top_k = (state.temperature > 0) & (state.top_k > 0)
    has_top_p = (state.temperature > 0) & (state.top_p < 1)
    logits = lax.cond(has_top_k.any(), top_k, lambda logits: logits, logits)
    return lax.cond(has_top_p.any(), top_p, lambda logits: logits, logits)


def _keep_best(logits: Array, weights: Array, target: Array, enabled: Array) -> Array:
    """In `enabled` rows, keep the fewest best tokens whose `weights` [R, V] reach `target` [R].

    Sorting a vocabulary can cost more than the model's step. The bits of a non-negative float order
    like an integer, so the largest distance below the best token is found one bit at a time.
    """
    distance = lax.bitcast_convert_type(jnp.abs(logits), jnp.int32)

    def refine(step: Array, limit: Array) -> Array:
        trial = limit | (1 << (30 - step))
        closer = jnp.where(distance < trial[:, None], weights, 0).sum(axis=1)
        return jnp.where(closer < target, trial, limit)

    def search(unroll: bool) -> Array:
        return lax.fori_loop(0, 31, refine, jnp.zeros(len(logits), jnp.int32), unroll=unroll)

    # On a GPU the host would drive a loop, which would break the step's CUDA graph.
    limit = lax.platform_dependent(cpu=lambda: search(False), default=lambda: search(True))
    return jnp.where(enabled[:, None] & (distance > limit[:, None]), -jnp.inf, logits)
