"""One decoder for Llama, Qwen2, Qwen3 and Qwen3.5."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.architectures.records import Architecture
from jaxserve.cpu_kernels.calls import Panels
from jaxserve.models.attention import Attention, AttentionBackend, CacheView, PackedView
from jaxserve.models.delta_net import GatedDeltaNet
from jaxserve.models.layers import GatedMLP, RMSNorm, linear
from jaxserve.models.rope import Rotation, rotation_at


class Pictures(NamedTuple):
    """What pictures change in a batch."""

    shift: Array  # i32[3, T], from a token's index in its sequence to its time, row and column
    is_picture: Array  # bool[T]
    embeddings: Array  # [T, E], read where `is_picture`


def first_inputs(
    arch: Architecture, embedded: Array, positions: Array, pictures: Pictures | None
) -> tuple[Array, Rotation]:
    """embedded: [T, E]; positions: i32[T] -> the residual stream, f32[T, E], and its rotation."""
    if pictures:
        embedded = jnp.where(pictures.is_picture[:, None], pictures.embeddings, embedded)
        positions += pictures.shift
    return embedded.astype(jnp.float32), rotation_at(positions, arch.rope, arch.head_dim)


class DecoderLayer(nn.Module):
    arch: Architecture
    backend: AttentionBackend
    is_recurrent: bool = False

    @nn.compact
    def __call__(
        self, x: Array, rotation: Rotation, pool: Any, view: CacheView | PackedView
    ) -> tuple[Array, Any]:
        """`pool` is the layer's KV or its DeltaCache."""
        arch, backend = self.arch, self.backend
        normed = RMSNorm(arch.norm_eps, name="attention_norm")(x)
        if self.is_recurrent:
            update, pool = GatedDeltaNet(arch, backend, name="delta")(normed, pool, view)
        else:
            update, pool = Attention(arch, backend, name="attention")(normed, rotation, pool, view)
        x += update
        normed = RMSNorm(arch.norm_eps, name="mlp_norm")(x)
        return x + GatedMLP(arch.intermediate_size, arch.mlp_bias, name="mlp")(normed), pool


@functools.partial(jax.jit, static_argnums=0)  # layers of a kind are traced and lowered once
def _apply(layer: DecoderLayer, params: Any, *inputs: Any) -> Any:
    return layer.apply({"params": params}, *inputs)


class Decoder(nn.Module):
    """The residual stream is float32 whatever the weights are."""

    arch: Architecture
    backend: AttentionBackend

    def setup(self) -> None:
        arch = self.arch
        # Stored as a projection, [E, V], so that a tied head needs no second copy.
        self.head: Any = self.get_variable("params", "head")
        if not arch.tied_head:
            self.embedding: Any = self.get_variable("params", "embedding")
        self.norm = RMSNorm(arch.norm_eps)

    @property
    def stacks(self) -> list[Architecture]:
        """Whose layers the pools belong to, in order."""
        return [self.arch]

    def __call__(self, *inputs: Any) -> tuple[Array, list[Any]]:
        """Takes what `residual_streams` does -> final hidden states f32[T, E], and new pools."""
        streams, pools = self.residual_streams(*inputs)
        return self.norm(streams[-1]), pools

    def residual_streams(
        self,
        token_ids: Array,
        positions: Array,
        pools: list[Any],
        view: CacheView,
        pictures: Pictures | None,
    ) -> tuple[list[Array], list[Any]]:
        """token_ids, positions: i32[T] -> the embeddings and each layer's output, and new pools."""
        x, rotation = first_inputs(self.arch, self.embed(token_ids), positions, pictures)
        streams, new_pools = [x], []
        for index, pool in enumerate(pools):
            layer = DecoderLayer(
                self.arch, self.backend, self.arch.is_recurrent(index), parent=None
            )
            params: Any = self.get_variable("params", f"layers_{index}")
            x, pool = _apply(layer, params, streams[-1], rotation, pool, view)
            streams.append(x)
            new_pools.append(pool)
        return streams, new_pools

    def embed(self, token_ids: Array) -> Array:
        """i32[T] -> f32[T, E]. Zeros for padding, and for ids that only a drafter's target has."""
        if not self.arch.tied_head:
            embedded = self.embedding.at[token_ids].get(mode="fill", fill_value=0)
        elif isinstance(self.head, Panels):
            embedded = self.head.columns(token_ids)
        else:
            embedded = self.head.at[:, token_ids].get(mode="fill", fill_value=0).T
        return embedded.astype(jnp.float32)

    def logits(self, hidden: Array) -> Array:
        """f32[R, E] -> f32[R, V]."""
        return linear(hidden, self.head, jnp.float32)
