"""What every drafter's output head shares: logits for a part of the vocabulary."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxserve.ops.operations import Operations
from jaxserve.ops.top_k import top_logprobs


class DraftLogits(NamedTuple):
    """A drafter's logits for M candidate tokens. It never drafts any other."""

    logits: Array  # f32[R, C or 1, M], for each chain
    token_ids: Array | None = None  # i32[R or 1, M], or None if column i is token i


def head_token_ids(params: Any) -> Array | None:
    """The target's id for each output of a head with a smaller vocabulary, i32[1, M], or None."""
    return params["token_ids"].astype(jnp.int32)[None] if "token_ids" in params else None


def best_columns(ops: Operations, values: Array, count: int) -> Array:
    """The indices of each row's `count` highest values: f32[R, n] -> i32[R, count]."""
    return top_logprobs(ops, values - values.max(axis=1, keepdims=True), count)[1]
