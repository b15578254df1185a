"""Multi-head latent attention (MLA). The cache holds only each token's latent and rotated key.

A head's key and value are linear in the latent. So the key's matrix is applied to the query, all
heads attend to the latents themselves, and the value's matrix is applied to the result.
"""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxserve.checkpoint.configs.records import Attention
from jaxserve.models.layers import RMSNorm
from jaxserve.ops.expert_weights import ExpertWeights
from jaxserve.ops.matrices import Linear
from jaxserve.ops.operations import Operations
from pallas_kernels.rope.reference import HeadNorms, Rotation

NORM_EPS = 1e-6  # of the latents, whatever the model's other norms have


class LatentAttention(nn.Module):
    spec: Attention
    ops: Operations

    @nn.compact
    def __call__(self, x: Array, rotation: Rotation, pool: Any, view: Any) -> tuple[Array, Any]:
        """x: [T, E] -> [T, E], and the new pool."""
        spec, ops, latent = self.spec, self.ops, self.spec.latent
        assert latent

        def rotated(heads: Array) -> Array:
            unscaled = rotation._replace(query_gain=None)
            return ops.rotate_queries(heads[:, :, None], HeadNorms(), unscaled, eps=NORM_EPS)

        asking = x
        if latent.query_rank:
            asking = RMSNorm(NORM_EPS, ops, name="q_norm")(Linear(name="q_down")(x))
        plain, turning = jnp.split(Linear(name="q")(asking), [latent.plain_dim], axis=2)
        queries = jnp.concatenate([self._by_head("keys", plain), rotated(turning)], axis=2)
        if rotation.query_gain is not None:
            queries *= rotation.query_gain[:, None, None]

        shared, key = jnp.split(Linear(name="kv_down")(x)[:, None], [latent.rank], axis=2)
        shared = RMSNorm(NORM_EPS, ops, name="kv_norm")(shared)
        # As in `store_tokens`, a value that is not finite must reach only the queries that see it.
        is_finite = jnp.isfinite(shared).all(axis=2, keepdims=True)
        parts = [jnp.where(is_finite, shared, 0), jnp.where(is_finite, rotated(key), jnp.nan)]
        latents = jnp.repeat(jnp.concatenate(parts, axis=2), spec.num_kv_heads, axis=1)

        queries, latents = (each.astype(ops.activation_dtype) for each in (queries, latents))
        attended, pool = view.attend_latents(ops, queries, latents, latent.rank, pool)
        return Linear(name="out")(self._by_head("values", attended).reshape(len(x), -1)), pool

    def _by_head(self, name: str, x: Array) -> Array:
        """Multiply each head by its own matrix: [T, H, in] -> f32[T, H, out]."""

        def multiply(matrices: ExpertWeights, heads: Array) -> Array:
            num_tokens, num_heads, depth = heads.shape
            sizes = jnp.full(num_heads, num_tokens, jnp.int32)
            product = matrices.product(heads.swapaxes(0, 1).reshape(-1, depth), sizes)
            return product.reshape(num_heads, num_tokens, -1).swapaxes(0, 1)

        matrices = self.variables["params"][name]["head_matrices"]
        return self.ops.on_shards(multiply, (0, 1), 1)(matrices, x)
