"""One dense decoder for Llama, Qwen2 and Qwen3."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxserve.architecture import Architecture
from jaxserve.models.attention import Attention, AttentionBackend, CacheView
from jaxserve.models.layers import GatedMLP, RMSNorm, linear
from jaxserve.models.rope import Rotation, rotation_at


class DecoderLayer(nn.Module):
    arch: Architecture
    backend: AttentionBackend

    @nn.compact
    def __call__(
        self, x: Array, rotation: Rotation, pool: Array, view: CacheView
    ) -> tuple[Array, Array]:
        arch = self.arch
        normed = RMSNorm(arch.norm_eps, name="attention_norm")(x)
        update, pool = Attention(arch, self.backend, name="attention")(normed, rotation, pool, view)
        x += update
        normed = RMSNorm(arch.norm_eps, name="mlp_norm")(x)
        return x + GatedMLP(arch.intermediate_size, arch.mlp_bias, name="mlp")(normed), pool


class Decoder(nn.Module):
    """The residual stream is float32 whatever the weights are."""

    arch: Architecture
    backend: AttentionBackend

    def setup(self) -> None:
        arch = self.arch
        # Stored as a projection, [E, V], so that a tied head needs no second copy.
        table_shape = (arch.hidden_size, arch.vocab_size)
        self.head = self.param("head", nn.initializers.zeros, table_shape)
        if not arch.tied_head:
            self.embedding = self.param("embedding", nn.initializers.zeros, table_shape[::-1])
        self.layers = [DecoderLayer(arch, self.backend) for _ in range(arch.num_layers)]
        self.norm = RMSNorm(arch.norm_eps)

    @property
    def pool_heads(self) -> list[tuple[int, int]]:
        return self.arch.pool_heads

    def __call__(
        self, token_ids: Array, positions: Array, pools: list[Array], view: CacheView
    ) -> tuple[Array, list[Array]]:
        """token_ids, positions: i32[T] -> final hidden states f32[T, E], and the new pools."""
        streams, pools = self.residual_streams(token_ids, positions, pools, view)
        return self.norm(streams[-1]), pools

    def residual_streams(
        self, token_ids: Array, positions: Array, pools: list[Array], view: CacheView
    ) -> tuple[list[Array], list[Array]]:
        """-> the embeddings and each layer's output, f32[T, E], and the new pools."""
        rotation = rotation_at(positions, self.arch.rope, self.arch.head_dim)
        streams, new_pools = [self.embed(token_ids)], []
        for layer, pool in zip(self.layers, pools, strict=True):
            x, pool = layer(streams[-1], rotation, pool, view)
            streams.append(x)
            new_pools.append(pool)
        return streams, new_pools

    def embed(self, token_ids: Array) -> Array:
        """i32[T] -> f32[T, E]. A draft model may be given ids that only its target has."""
        token_ids = jnp.minimum(token_ids, self.arch.vocab_size - 1)
        embedded = self.head[:, token_ids].T if self.arch.tied_head else self.embedding[token_ids]
        return embedded.astype(jnp.float32)

    def logits(self, hidden: Array) -> Array:
        """f32[R, E] -> f32[R, V]."""
        return linear(hidden, self.head, jnp.float32)
