"""DFlash and DSpark: a few Qwen3 layers that draft a whole block from the target's hidden states.

The drafter's *context* is keys and values made from the target's residual stream at some layers,
the *taps*. A block is the newest token and then mask tokens. It sees the context and all of itself.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.architectures.block import BlockArchitecture
from jaxserve.architectures.records import Architecture
from jaxserve.models.attention import AttentionBackend, CacheView, store_tokens
from jaxserve.models.decoder import Decoder, DecoderLayer, Pictures
from jaxserve.models.layers import Linear, RMSNorm
from jaxserve.models.rope import rotation_at


class BlockLayers(nn.Module):
    block: BlockArchitecture
    backend: AttentionBackend

    def setup(self) -> None:
        block, arch = self.block, self.block.layers
        depth = range(arch.num_layers)
        self.fc = Linear((arch.hidden_size,))
        self.hidden_norm = RMSNorm(arch.norm_eps)
        # Copies of each layer's own key and value weights, so that the context needs no queries.
        keys_values = (arch.num_kv_heads, 2, arch.head_dim)
        self.context = [Linear(keys_values, arch.qkv_bias) for _ in depth]
        self.context_norm = [RMSNorm(arch.norm_eps) for _ in depth]
        self.layers = [DecoderLayer(arch, self.backend) for _ in depth]
        self.norm = RMSNorm(arch.norm_eps)
        if block.markov_rank:
            shape = (arch.vocab_size, block.markov_rank)
            self.markov_in = self.param("markov_in", nn.initializers.zeros, shape)
            self.markov_out = Linear((arch.vocab_size,))
        if block.has_confidence_head:
            self.confidence = Linear((1,), use_bias=True)

    def store_context(
        self, taps: list[Array], positions: Array, pools: list[Array], write_at: Array
    ) -> list[Array]:
        """taps: one f32[T, E] for each tapped layer -> the new pools."""
        context = self.hidden_norm(self.fc(jnp.concatenate(taps, axis=1)))
        rotation = rotation_at(positions, self.block.layers.rope, self.block.layers.head_dim)
        new_pools = []
        for project, norm, pool in zip(self.context, self.context_norm, pools, strict=True):
            both = project(context)
            both = jnp.stack([rotation.apply(norm(both[:, :, 0])), both[:, :, 1]], axis=2)
            new_pools.append(store_tokens(pool, both.astype(pool.dtype), write_at))
        return new_pools

    def __call__(
        self, x: Array, positions: Array, pools: list[Array], view: CacheView
    ) -> tuple[Array, list[Array]]:
        """x: f32[T, E], embedded blocks -> f32[T, E], and the new pools."""
        rotation = rotation_at(positions, self.block.layers.rope, self.block.layers.head_dim)
        new_pools = []
        for layer, pool in zip(self.layers, pools, strict=True):
            x, pool = layer(x, rotation, pool, view)
            new_pools.append(pool)
        return self.norm(x), new_pools


class WithBlockDrafter(nn.Module):
    """Stands in for a Decoder, and keeps the drafter's context in pools after the target's."""

    target: Decoder
    drafter: BlockLayers

    @property
    def arch(self) -> Architecture:
        return self.target.arch

    @property
    def backend(self) -> AttentionBackend:
        return self.target.backend

    @property
    def stacks(self) -> list[Architecture]:
        return [self.arch, self.drafter.block.layers]

    def __call__(
        self,
        token_ids: Array,
        positions: Array,
        pools: list[Any],
        view: CacheView,
        pictures: Pictures | None,
    ) -> tuple[Array, list[Any]]:
        split = self.arch.num_layers
        inputs = token_ids, positions, pools[:split], view, pictures
        streams, own = self.target.residual_streams(*inputs)
        taps = [streams[layer + 1] for layer in self.drafter.block.taps]
        context = self.drafter.store_context(taps, positions, pools[split:], view.write_at)
        return self.target.norm(streams[-1]), own + context

    def logits(self, hidden: Array) -> Array:
        return self.target.logits(hidden)

    def run_block(
        self, anchors: Array, positions: Array, pools: list[Array], view: CacheView
    ) -> tuple[Array, list[Array]]:
        """anchors: i32[R] -> the hidden state of each draft, f32[R, K, E], and the new pools."""
        block, split = self.drafter.block, self.arch.num_layers
        token_ids = jnp.full((len(anchors), block.num_tokens), block.mask_id).at[:, 0].set(anchors)
        x = self.target.embed(token_ids.ravel())
        hidden, context = self.drafter(x, positions, pools[split:], view)
        hidden = hidden.reshape(*token_ids.shape, -1)
        return hidden[:, -block.max_drafts :], pools[:split] + context

    def bias_after(self, previous: Array) -> Array:
        """The Markov head: i32[R] -> f32[R, V], or a zero if there is none."""
        if not self.drafter.block.markov_rank:
            return jnp.zeros(())
        return self.drafter.markov_out(self.drafter.markov_in[previous]).astype(jnp.float32)

    def confidence(self, hidden: Array, previous: Array) -> Array:
        """f32[R, K, E], i32[R, K] -> f32[R, K], each draft's chance if earlier ones are right."""
        if self.drafter.block.confidence_reads_markov:
            hidden = jnp.concatenate([hidden, self.drafter.markov_in[previous]], axis=2)
        logit = self.drafter.confidence(hidden.reshape(previous.size, -1))
        return jax.nn.sigmoid(logit.astype(jnp.float32)).reshape(previous.shape)


Model = Decoder | WithBlockDrafter
