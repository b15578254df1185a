"""A mixture of experts. Tokens are laid out by expert, so a step reads only those it has chosen.

Nothing is sorted, because a GPU would run a sort outside its CUDA graph: ranks come from
comparisons, and places from running sums. N counts the experts, and K those that a token chooses.
"""

import functools
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.checkpoint.configs.records import Experts, SigmoidRouter
from jaxserve.models.layers import gated
from jaxserve.ops.expert_weights import groups_of
from jaxserve.ops.operations import Operations
from jaxserve.ops.sharding import TENSOR


class Mixture(nn.Module):
    spec: Experts
    ops: Operations

    def __call__(
        self, x: Array, routed_by: Array, is_live: Array | None, replayed: Array | None
    ) -> tuple[Array, Array]:
        """Run each token through its experts, which the mesh splits.

        x, routed_by: [T, E]; is_live: bool[T] -> f32[T, E], and the experts, i32[T, K]. Those in
        `replayed` replace the router's choice, unless a token's are negative.
        """
        spec, params = self.spec, self.variables["params"]
        logits = params["router"]["weight"].product(routed_by, jnp.float32)
        if spec.mlp.has_bias:
            logits += params["router"]["bias"]
        chosen, shares = _route(self.ops, spec, logits, params.get("choice_bias"), replayed)
        if spec.is_separate_branch:
            shares *= params["scales"][chosen]
        if is_live is not None:
            chosen = jnp.where(is_live[:, None], chosen, -1)
        is_split = spec.count % self.ops.num_shards == 0
        mix = functools.partial(
            _mix, self.ops, spec, spec.count // self.ops.num_shards if is_split else spec.count
        )
        weights = {name: params[name] for name in ("gate_up", "down")}
        on_shards = self.ops.on_shards(mix, (0 if is_split else None, None, None, None))
        return on_shards(weights, x, chosen, shares), chosen


def _route(
    ops: Operations, spec: Experts, logits: Array, bias: Array | None, replayed: Array | None
) -> tuple[Array, Array]:
    """Choose each token's top K experts. A tie goes to the lower index.

    logits: f32[T, N] -> the experts, i32[T, K], and their shares of the output, f32[T, K].
    """
    router, expert = spec.sigmoid, jnp.arange(spec.count)
    rank = _ranks(_sigmoid_scores(ops, router, logits, bias) if router else jnp.nan_to_num(logits))
    chosen = jnp.where(rank[:, None] == jnp.arange(spec.num_chosen)[:, None], expert, 0).sum(axis=2)
    if replayed is not None:
        chosen = jnp.where((replayed >= 0).all(axis=1, keepdims=True), replayed, chosen)
    chosen_logits = jnp.take_along_axis(logits, chosen, axis=1)
    if router and spec.renormalises:  # a softmax of the sigmoids' logarithms divides by their sum
        logarithms = -ops.activate(-chosen_logits, function="softplus")
        return chosen, ops.softmax(logarithms) * router.scale
    if router:
        return chosen, ops.activate(chosen_logits, router.scale, function="sigmoid")
    if spec.renormalises:
        return chosen, ops.softmax(chosen_logits)
    return chosen, jnp.take_along_axis(ops.softmax(logits), chosen, axis=1)


def _sigmoid_scores(
    ops: Operations, router: SigmoidRouter, logits: Array, bias: Array | None
) -> Array:
    """The scores that experts are chosen by, with -inf outside the best groups."""
    scores = ops.activate(logits, function="sigmoid")
    scores = jnp.nan_to_num(scores if bias is None else scores + bias)
    if router.num_chosen_groups == router.num_groups:
        return scores
    by_group = scores.reshape(len(scores), router.num_groups, -1)
    second = jnp.where(_ranks(by_group) == 1, by_group, -jnp.inf).max(axis=2)
    is_chosen = _ranks(by_group.max(axis=2) + second) < router.num_chosen_groups
    return jnp.where(is_chosen[:, :, None], by_group, -jnp.inf).reshape(scores.shape)


def _ranks(scores: Array) -> Array:
    """Each score's rank along the last axis, from 0 for the greatest."""
    index, score, other = jnp.arange(scores.shape[-1]), scores[..., None], scores[..., None, :]
    return ((other > score) | ((other == score) & (index < index[:, None]))).sum(axis=-1)


def _mix(
    ops: Operations,
    spec: Experts,
    num_local: int,
    weights: Any,
    x: Array,
    chosen: Array,
    shares: Array,
) -> Array:
    """Run the `num_local` experts that this device holds, and sum their outputs over the mesh."""
    if num_local < spec.count:
        chosen -= lax.axis_index(TENSOR) * num_local
    is_chosen = chosen[:, :, None] == jnp.arange(num_local)
    so_far = jnp.cumsum(is_chosen.sum(axis=1), axis=0)
    sizes = so_far[-1]
    ends = jnp.cumsum(sizes) - sizes + so_far
    places = jnp.where(is_chosen, ends[:, None] - 1, chosen.size).min(axis=2)
    tokens = (
        jnp.zeros(chosen.size, jnp.int32)
        .at[places]
        .set(jnp.arange(len(x), dtype=jnp.int32)[:, None], mode="drop")
    )

    def project(name: str, rows: Array) -> Array:
        out = weights[name]["matrices"].product(rows, sizes)
        return (
            out + weights[name]["bias"][groups_of(sizes, len(rows))] if spec.mlp.has_bias else out
        )

    gate_up = project("gate_up", x[tokens]).reshape(chosen.size, 2, -1)
    outputs = (
        project("down", gated(ops, spec.mlp, gate_up)).at[places].get(mode="fill", fill_value=0)
    )
    mixed = ops.weighted_sum(outputs, shares)
    return ops.all_reduce(mixed) if num_local < spec.count else mixed
