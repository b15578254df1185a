"""The jax.numpy references of the operations that have no Pallas kernel."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxserve.ops.sharding import TENSOR

_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=True),
    "erf_gelu": lambda x: x * (0.5 + 0.5 * lax.erf(x * 0.5**0.5)),  # JAX's own uses the slower erfc
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "softplus": jax.nn.softplus,
    "exp": jnp.exp,
    "log1p": jnp.log1p,
    "cos": jnp.cos,
    "sin": jnp.sin,
}


def layer_norm_xla(x: Array, scale: Array, bias: Array, *, eps: float) -> Array:
    """LayerNorm over the last axis, in float32."""
    x = x.astype(jnp.float32)
    centred = x - x.mean(axis=-1, keepdims=True)
    gain = lax.rsqrt(jnp.square(centred).mean(axis=-1, keepdims=True) + eps)
    return centred * (gain * scale) + bias


def activate_xla(x: Array, times: ArrayLike | None = None, *, function: str) -> Array:
    """Apply the named function to each value in float32, and multiply the result by `times`."""
    out = _FUNCTIONS[function](x.astype(jnp.float32))
    return out if times is None else out * times


def gated_xla(gate_up: Array, *, function: str, alpha: float = 0, limit: float = 0) -> Array:
    """An MLP's gated activation: [T, 2, width] -> f32[T, width].

    `alpha` and `limit` belong to gpt-oss's "clamped_swiglu".
    """
    gate, up = jnp.unstack(gate_up.astype(jnp.float32), axis=1)
    if function != "clamped_swiglu":
        return activate_xla(gate, up, function=function)
    gate, up = jnp.minimum(gate, limit), jnp.clip(up, -limit, limit)
    return (up + 1) * gate * jax.nn.sigmoid(alpha * gate)


def softmax_xla(x: Array, *, log: bool = False) -> Array:
    """The softmax of the last axis of float32 values, or with `log` its logarithm."""
    return jax.nn.log_softmax(x) if log else jax.nn.softmax(x)


def weighted_sum_xla(items: Array, weights: Array) -> Array:
    """Sum each token's K vectors by their weights: [T, K, E] and f32[T, K] -> f32[T, E]."""
    return (items * weights[:, :, None]).sum(axis=1)


def sum_rows_xla(x: Array) -> Array:
    return x.sum(axis=-1)


def segment_sum_xla(x: Array, start: Array, length: Array) -> Array:
    """Sum the tokens of rows that lie end to end: f32[T, E], and i32[R] twice -> f32[R, E]."""
    return jax.ops.segment_sum(x, token_rows(length, len(x)), len(start))


def token_rows(length: Array, num_tokens: int) -> Array:
    """Each token's row, for rows that lie end to end. Padding gets an index past the last."""
    return (jnp.cumsum(length) <= jnp.arange(num_tokens)[:, None]).sum(axis=1)


def all_reduce_xla(x: Array) -> Array:
    """Sum each device's array over the mesh."""
    return lax.psum(x, TENSOR)


def convolve_xla(taps: Sequence[Array], weights: Array) -> Array:
    """A depthwise convolution: W arrays [T, *channels] and [W, *channels] -> f32[T, *channels]."""
    products = zip(taps, weights.astype(jnp.float32), strict=True)
    return functools.reduce(jnp.add, (tap * weight for tap, weight in products))


def best_token_xla(logits: Array) -> tuple[Array, Array]:
    """Each row's argmax and its maximum: f32[R, V] -> i32[R], f32[R]. Ties go to the lower id."""
    top = logits.max(axis=1)

    def by_a_second_reduction() -> Array:
        """XLA:CPU runs this several times as fast as an argmax."""
        ids = jnp.arange(logits.shape[1], dtype=jnp.float32)
        return jnp.where(logits < top[:, None], jnp.inf, ids).min(axis=1).astype(jnp.int32)

    argmax = functools.partial(logits.argmax, axis=1)
    return lax.platform_dependent(cpu=by_a_second_reduction, default=argmax), top


def with_gumbel_noise(logits: Array, keys: Array, is_noisy: Array) -> Array:
    """Add each row's noise. logits: f32[R, V]; keys: u32[R, 2], Threefry's; is_noisy: bool[R]."""

    def noise(key_words: Array) -> Array:
        key = jax.random.wrap_key_data(key_words, impl="threefry2x32")
        return jax.random.gumbel(key, logits.shape[1:], jnp.float32)

    return jnp.where(is_noisy[:, None], logits + jax.vmap(noise)(keys), logits)


def draw_token_xla(logits: Array, keys: Array, is_noisy: Array) -> Array:
    """The argmax of `with_gumbel_noise`, i32[R]. A noisy row's logits are at most 0."""
    return best_token_xla(with_gumbel_noise(logits, keys, is_noisy))[0]


def over_temperature(logits: Array, temperature: Array) -> Array:
    """Divide by a temperature. XLA would turn only a constant's division into this product."""
    return logits * (1 / temperature)
