"""Raw logprobs: the model's own, before any of a request's transforms."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.config import MAX_LOGPROBS
from jaxserve.core.sampling.top_k import top_logprobs
from jaxserve.link.messages import Logprobs
from jaxserve.ops.operations import Operations

LOGPROB_FLOOR = -9999.0  # JSON has no infinity


def score(ops: Operations, logits: Array, token_ids: Array) -> Logprobs:
    """logits: f32[R, V]; token_ids: i32[R]."""
    logprobs = jnp.maximum(jax.nn.log_softmax(logits), LOGPROB_FLOOR)
    chosen = jnp.take_along_axis(logprobs, token_ids[:, None], axis=1)
    top, top_ids = top_logprobs(ops, logprobs, MAX_LOGPROBS)
    return Logprobs(chosen[:, 0], 1 + (logprobs > chosen).sum(axis=1), top_ids, top)


def blank_scores(count: int) -> Logprobs:
    each, top = jnp.zeros(count, jnp.float32), jnp.zeros((count, MAX_LOGPROBS), jnp.float32)
    return Logprobs(each, each.astype(jnp.int32), top.astype(jnp.int32), top)
