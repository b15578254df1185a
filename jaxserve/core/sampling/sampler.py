"""Choose each row's next token, and decide whether it ends the reply.

A token is argmax(transformed logits + Gumbel noise), with the noise keyed by the request and the
token's index in the output. So no batch, slot, preemption or draft can change it.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.core.sampling.state import SamplerState, has_bit
from jaxserve.core.sampling.transforms import apply_top_k_top_p
from jaxserve.request import StopCause


def sample(logits: Array, state: SamplerState, cutoff: Array) -> Array:
    """Penalised logits, f32[R, V] -> i32[R]."""
    return best_token(add_gumbel_noise(logits, state, cutoff))


def best_token(ranked: Array) -> Array:
    """f32[R, V] -> i32[R]. Ties go to the lower id."""

    def by_two_reductions() -> Array:
        """XLA:CPU runs these several times as fast as an argmax."""
        is_beaten = ranked < ranked.max(axis=1, keepdims=True)
        ids = jnp.arange(ranked.shape[1], dtype=jnp.float32)
        return jnp.where(is_beaten, jnp.inf, ids).min(axis=1).astype(jnp.int32)

    return lax.platform_dependent(cpu=by_two_reductions, default=lambda: ranked.argmax(axis=1))


def add_gumbel_noise(logits: Array, state: SamplerState, cutoff: Array) -> Array:
    """Penalised logits -> the same, with its best token the draw. Greedy rows stay as they are."""
    noisy = apply_top_k_top_p(logits, state, cutoff) + gumbel_noise(state, logits.shape[1])
    return jnp.where(state.is_sampled[:, None], noisy, logits)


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
