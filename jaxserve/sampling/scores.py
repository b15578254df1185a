"""Raw logprobs: the model's own, before any of a request's transforms."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.config import MAX_LOGPROBS

LOGPROB_FLOOR = -9999.0  # JSON has no infinity


class Scores(NamedTuple):
    logprob: Array  # f32[R]
    rank: Array  # i32[R], from 1
    top_ids: Array  # i32[R, MAX_LOGPROBS]
    top_logprobs: Array  # f32[R, MAX_LOGPROBS]


@jax.named_scope("logprobs")
def score(logits: Array, token_ids: Array) -> Scores:
    """logits: f32[R, V]; token_ids: i32[R]."""
    logprobs = jnp.maximum(jax.nn.log_softmax(logits), LOGPROB_FLOOR)
    chosen = jnp.take_along_axis(logprobs, token_ids[:, None], axis=1)
    top_logprobs, top_ids = lax.top_k(logprobs, MAX_LOGPROBS)
    return Scores(chosen[:, 0], 1 + (logprobs > chosen).sum(axis=1), top_ids, top_logprobs)


def no_scores(logits: Array, token_ids: Array) -> Scores:
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(score, logits, token_ids))
