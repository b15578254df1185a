"""One decoder for Llama, Qwen2, Qwen3 and Qwen3.5."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.architectures.records import Architecture
from jaxserve.models.attention import Attention, CacheView, PackedView
from jaxserve.models.delta_net import GatedDeltaNet
from jaxserve.models.layers import AddNorm, GatedMLP, Stream
from jaxserve.models.linear import look_up
from jaxserve.models.operations import Operations
from jaxserve.models.rope import rotation_at
from pallas_kernels.rope_xla import Rotation


class Pictures(NamedTuple):
    """What pictures change in a batch."""

    # i32[4, T]: from a token's index in its sequence to its time, row and column, and then 1 if it
    # belongs to a picture.
    places: Array
    embeddings: Array  # [T, E], read for those tokens only


def first_inputs(
    arch: Architecture,
    ops: Operations,
    embedded: Array,
    positions: Array,
    pictures: Pictures | None,
) -> tuple[Stream, Rotation]:
    """embedded: [T, E]; positions: i32[T] -> the residual stream and its rotation."""
    if pictures:
        embedded = jnp.where(pictures.places[3, :, None], pictures.embeddings, embedded)
        positions += pictures.places[:3]
    stream = Stream(embedded.astype(jnp.float32), jnp.zeros_like(embedded, ops.dtype))
    return stream, rotation_at(positions, arch.rope, arch.head_dim)


class DecoderLayer(nn.Module):
    arch: Architecture
    ops: Operations
    is_recurrent: bool = False

    @nn.compact
    def __call__(
        self, stream: Stream, rotation: Rotation, pool: Any, view: CacheView | PackedView
    ) -> tuple[Stream, Any]:
        """`pool` is the layer's KV or its DeltaCache."""
        arch, ops = self.arch, self.ops
        x, normed = AddNorm(arch.norm_eps, ops, name="attention_norm")(stream)
        if self.is_recurrent:
            update, pool = GatedDeltaNet(arch, ops, name="delta")(normed, pool, view)
        else:
            update, pool = Attention(arch, ops, name="attention")(normed, rotation, pool, view)
        x, normed = AddNorm(arch.norm_eps, ops, name="mlp_norm")(Stream(x, update))
        return Stream(x, GatedMLP(name="mlp")(normed)), pool


@functools.partial(jax.jit, static_argnums=0)  # layers of a kind are traced and lowered once
def _apply(layer: DecoderLayer, params: Any, *inputs: Any) -> Any:
    return layer.apply({"params": params}, *inputs)


def run_layers(
    arch: Architecture,
    ops: Operations,
    params: Any,
    inputs: tuple[Stream, Rotation],
    pools: list[Any],
    view: CacheView,
) -> tuple[list[Stream], list[Any]]:
    """-> the stream before the first layer and after each, and the new pools."""
    stream, rotation = inputs
    streams, new_pools = [stream], []
    for index, pool in enumerate(pools):
        layer = DecoderLayer(arch, ops, arch.is_recurrent(index), parent=None)
        stream, pool = _apply(layer, params[f"layers_{index}"], stream, rotation, pool, view)
        streams.append(stream)
        new_pools.append(pool)
    return streams, new_pools


class Decoder(nn.Module):
    """The residual stream is float32 whatever the weights are."""

    arch: Architecture
    ops: Operations

    def setup(self) -> None:
        self.head: Any = self.get_variable("params", "head")
        self.norm = AddNorm(self.arch.norm_eps, self.ops)

    @property
    def stacks(self) -> list[Architecture]:
        """Whose layers the pools belong to, in order."""
        return [self.arch]

    def __call__(self, *inputs: Any) -> tuple[Array, list[Any]]:
        """Takes what `residual_streams` does -> final hidden states f32[T, E], and new pools."""
        streams, pools = self.residual_streams(*inputs)
        return self.hidden_states(streams[-1]), pools

    def residual_streams(
        self,
        token_ids: Array,
        positions: Array,
        pools: list[Any],
        view: CacheView,
        pictures: Pictures | None,
    ) -> tuple[list[Stream], list[Any]]:
        """token_ids, positions: i32[T] -> the embeddings and each layer's output, and new pools."""
        inputs = first_inputs(self.arch, self.ops, self.embed(token_ids), positions, pictures)
        return run_layers(self.arch, self.ops, self.variables["params"], inputs, pools, view)

    def hidden_states(self, stream: Stream) -> Array:
        return self.norm(stream, jnp.float32)[1]

    def embed(self, token_ids: Array) -> Array:
        """i32[T] -> [T, E]. Zeros for padding, and for ids that only a drafter's target has."""
        table: Any = self.head if self.arch.tied_head else self.get_variable("params", "embedding")
        return look_up(table, token_ids)

    def logits(self, hidden: Array) -> Array:
        """f32[R, E] -> f32[R, V]."""
        return self.head.product(hidden, jnp.float32)
