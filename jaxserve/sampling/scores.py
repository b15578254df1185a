"""Raw logprobs: the model's own, before any of a request's transforms."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.config import MAX_LOGPROBS
from jaxserve.models.operations import Operations
from jaxserve.sampling.selection import top_logprobs

LOGPROB_FLOOR = -9999.0  # JSON has no infinity


class Scores(NamedTuple):
    logprob: Array  # f32[R]
    rank: Array  # i32[R], from 1
    top_ids: Array  # i32[R, MAX_LOGPROBS]
    top_logprobs: Array  # f32[R, MAX_LOGPROBS]


def score(ops: Operations, logits: Array, token_ids: Array) -> Scores:
    """logits: f32[R, V]; token_ids: i32[R]."""
    logprobs = jnp.maximum(jax.nn.log_softmax(logits), LOGPROB_FLOOR)
    chosen = jnp.take_along_axis(logprobs, token_ids[:, None], axis=1)
    top, top_ids = top_logprobs(ops, logprobs, MAX_LOGPROBS)
    return Scores(chosen[:, 0], 1 + (logprobs > chosen).sum(axis=1), top_ids, top)


def blank_scores(count: int) -> Scores:
    each, top = jnp.zeros(count, jnp.float32), jnp.zeros((count, MAX_LOGPROBS), jnp.float32)
    return Scores(each, each.astype(jnp.int32), top.astype(jnp.int32), top)
