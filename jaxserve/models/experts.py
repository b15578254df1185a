"""A mixture of experts. Tokens are laid out by expert, so a step reads only those it has chosen.

Nothing is sorted, because a card would run a sort outside its graph: ranks come from comparisons,
and places from running sums. N counts the experts, K those that a token chooses, and M = T * K.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.checkpoint.configs.records import Experts
from jaxserve.models.layers import gated
from jaxserve.ops.expert_weights import groups_of
from jaxserve.ops.operations import Operations
from jaxserve.ops.sharding import TENSOR


class Mixture(nn.Module):
    spec: Experts
    ops: Operations

    def __call__(self, x: Array, routed_by: Array, is_live: Array | None) -> Array:
        """x, routed_by: [T, E]; is_live: bool[T] -> f32[T, E]. The mesh splits the experts."""
        spec, params = self.spec, self.variables["params"]
        logits = params["router"]["weight"].product(routed_by, jnp.float32)
        if spec.mlp.has_bias:
            logits += params["router"]["bias"]
        chosen, shares = _route(spec, logits)
        if spec.stands_apart:
            shares *= params["scales"][chosen]
        if is_live is not None:
            chosen = jnp.where(is_live[:, None], chosen, -1)
        is_split = spec.count % self.ops.num_shards == 0
        mix = functools.partial(
            _mix, spec, spec.count // self.ops.num_shards if is_split else spec.count
        )
        stacks = {name: params[name] for name in ("gate_up", "down")}
        return self.ops.on_shards(mix, (0 if is_split else None, None, None, None))(
            stacks, x, chosen, shares
        )


def _route(spec: Experts, logits: Array) -> tuple[Array, Array]:
    """f32[T, N] -> each token's experts, i32[T, K], and their shares. A tie goes to the first."""
    expert, scores = jnp.arange(spec.count), jnp.nan_to_num(logits)
    own, other = scores[:, :, None], scores[:, None]
    rank = ((other > own) | ((other == own) & (expert < expert[:, None]))).sum(axis=2)
    chosen = jnp.where(rank[:, None] == jnp.arange(spec.num_chosen)[:, None], expert, 0).sum(axis=2)
    if spec.renormalises:
        return chosen, jax.nn.softmax(jnp.take_along_axis(logits, chosen, axis=1))
    return chosen, jnp.take_along_axis(jax.nn.softmax(logits), chosen, axis=1)


def _mix(spec: Experts, count: int, stacks: Any, x: Array, chosen: Array, shares: Array) -> Array:
    """On a device that holds `count` of the experts."""
    if count < spec.count:
        chosen -= lax.axis_index(TENSOR) * count
    is_chosen = chosen[:, :, None] == jnp.arange(count)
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
        out = stacks[name]["stack"].product(rows, sizes)
        return out + stacks[name]["bias"][groups_of(sizes, len(rows))] if spec.mlp.has_bias else out

    both = project("gate_up", x[tokens]).reshape(chosen.size, 2, -1)
    outputs = project("down", gated(spec.mlp, both)).at[places].get(mode="fill", fill_value=0)
    mixed = (outputs * shares[:, :, None]).sum(axis=1)
    return lax.psum(mixed, TENSOR) if count < spec.count else mixed
