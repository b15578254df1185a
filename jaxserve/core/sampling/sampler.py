"""Transform each row's logits, draw its next token, and decide whether that ends the reply.

A token is argmax(transformed logits + Gumbel noise), with the noise keyed by the request and the
token's index in the output. So no batch, slot, preemption or draft can change it. The transforms
apply in vLLM's order. *Raw* logprobs follow only the grammar's mask, and *processed* ones follow
every transform.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.config import MAX_LOGPROBS
from jaxserve.core.sampling.state import SMALL_TOP_K, SamplerState, has_bit, unpack_bits
from jaxserve.link.messages import Logprobs
from jaxserve.ops.operations import Operations
from jaxserve.ops.references import over_temperature
from jaxserve.ops.top_k import candidates, find_cutoff, top_logprobs
from jaxserve.request import StopCause
from pallas_kernels.cutoff.reference import distance

MIN_TEMPERATURE = 0.01
LOGPROB_FLOOR = -9999.0  # JSON has no infinity


def apply_masks(logits: Array, bits: Array) -> Array:
    """Forbid the tokens that a grammar does not allow. bits: u32[R, V/32], the allowed ones."""
    return jnp.where(unpack_bits(bits, logits.shape[1]), logits, -jnp.inf)


def apply_penalties(logits: Array, state: SamplerState) -> Array:
    """Apply logit bias, the min_tokens mask and the penalties: f32[R, V] -> f32[R, V]."""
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
    mass = ops.sum_rows(jnp.where(distance(scaled) <= by_count[:, None], jnp.exp(scaled), 0))
    has_top_p = is_wanted & (state.top_p < 1)
    by_mass = find_cutoff(ops, searched, state.top_p * mass, has_top_p, by_mass=True)
    return jnp.minimum(by_count, by_mass)


def apply_top_k_top_p(logits: Array, state: SamplerState, cutoff: Array) -> Array:
    """Apply temperature, min_p and the cutoff: f32[R, V] -> f32[R, V], at most 0, -inf if cut.

    Tokens that tie with the last one kept are kept too. Only rows with a cut read their `cutoff`.
    """
    scaled = _apply_temperature(logits, logits.max(axis=1), state)
    return jnp.where(
        state.has_cut[:, None] & (distance(scaled) > cutoff[:, None]), -jnp.inf, scaled
    )


def _apply_temperature(logits: Array, top: Array, state: SamplerState) -> Array:
    """Apply temperature and min_p, after subtracting `top`, each row's best logit."""
    scaled = (logits - top[:, None]) / jnp.maximum(state.temperature, MIN_TEMPERATURE)[:, None]
    return jnp.where(scaled >= jnp.log(state.min_p)[:, None], scaled, -jnp.inf)


def processed_logits(logits: Array, state: SamplerState, cutoff: Array, mode: str) -> Array:
    """The logits of the distribution that `sample` draws from. A greedy row's stay as they are.

    No maximum is subtracted, so that their softmax has the bits that a trainer computes.
    """
    is_cut = jnp.isneginf(apply_top_k_top_p(logits, state, cutoff)) & (mode != "uncut_logprobs")
    scaled = over_temperature(logits, jnp.maximum(state.temperature, MIN_TEMPERATURE)[:, None])
    return jnp.where(state.is_sampled[:, None], jnp.where(is_cut, -jnp.inf, scaled), logits)


def is_forced(logits: Array) -> Array:
    """Whether each row of masked logits allows only one token: f32[R, V] -> i32[R]."""
    return (jnp.count_nonzero(logits > -jnp.inf, axis=1) == 1).astype(jnp.int32)


def sample(ops: Operations, logits: Array, state: SamplerState, cutoff: Array) -> Array:
    """Draw a token from each row of penalised logits: f32[R, V] -> i32[R]."""
    logits = jnp.where(state.is_sampled[:, None], apply_top_k_top_p(logits, state, cutoff), logits)
    return ops.draw_token(logits, jax.random.key_data(_next_keys(state)), state.is_sampled)


def noise_of(state: SamplerState, token_ids: Array) -> Array:
    """The noise that `sample` gives these tokens: i32[R or 1, M] -> f32[R, M].

    It is `jax.random.gumbel` at some indices only. An index has the bits of its `fold_in`.
    """
    token_ids = jnp.broadcast_to(token_ids, (len(state.num_output), token_ids.shape[1]))
    fold_in = jax.vmap(jax.vmap(jax.random.fold_in, (None, 0)))
    words = jax.random.key_data(fold_in(_next_keys(state), token_ids))
    uniform = ((words[..., 0] ^ words[..., 1]) >> 9).astype(jnp.float32) * 2.0**-23
    return -jnp.log(-jnp.log(jnp.maximum(uniform, jnp.finfo(jnp.float32).tiny)))


def _next_keys(state: SamplerState) -> Array:
    """The key of the noise for each row's next output token."""
    keys = jax.random.wrap_key_data(state.noise_key, impl="threefry2x32")
    return jax.vmap(jax.random.fold_in)(keys, state.num_output)


def stop_cause(token_ids: Array, state: SamplerState) -> Array:
    """The StopCause of each row's token: i32[R] -> i32[R]. The first condition that holds wins."""
    conditions = {
        StopCause.EOS: token_ids == state.eos_id,
        StopCause.STOP_TOKEN: has_bit(state.stop_bits, token_ids),
        StopCause.LENGTH: state.num_output + 1 >= state.max_tokens,
    }
    return jnp.select(list(conditions.values()), list(map(int, conditions)), int(StopCause.NONE))


def score(ops: Operations, logits: Array, token_ids: Array, mode: str) -> Logprobs:
    """Each token's logprob and rank, and the top logprobs. A `mode` of logits takes no softmax.

    logits: f32[R, V]; token_ids: i32[R].
    """
    values = logits if mode.endswith("logits") else ops.softmax(logits, log=True)
    logprobs = jnp.maximum(values, LOGPROB_FLOOR)
    chosen = jnp.take_along_axis(logprobs, token_ids[:, None], axis=1)
    top, top_ids = top_logprobs(ops, logprobs, MAX_LOGPROBS)
    rank = 1 + (logprobs > chosen).sum(axis=1)
    return Logprobs(chosen[:, 0], rank, jnp.zeros_like(rank), top_ids, top)


def blank_logprobs(count: int) -> Logprobs:
    chosen, top = jnp.zeros(count, jnp.float32), jnp.zeros((count, MAX_LOGPROBS), jnp.float32)
    integers = chosen.astype(jnp.int32)
    return Logprobs(chosen, integers, integers, top.astype(jnp.int32), top)
