"""The decoder that serves every model family, and its layer.

An Architecture describes the model, and a LayerSpec each layer. The functions at the end are the
stages of a forward pass, which drafters and pooling models also use.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.checkpoint.configs.records import Architecture, DeltaNet, LayerSpec, ShortConv
from jaxserve.models.attention import LayerView, SelfAttention
from jaxserve.models.delta_net import GatedDeltaNet
from jaxserve.models.experts import Mixture
from jaxserve.models.latent_attention import LatentAttention
from jaxserve.models.layers import AddNorm, ConvolvedBranch, GatedMLP, RMSNorm, Stream
from jaxserve.models.rope import rotation_at
from jaxserve.models.short_conv import GatedConvolution
from jaxserve.models.views import PaddedView, StepView
from jaxserve.ops.matrices import Linear, look_up
from jaxserve.ops.operations import Operations
from pallas_kernels.rope.reference import Rotation


class LayerContext(NamedTuple):
    """What a layer needs from its step, besides the residual stream and its pool."""

    view: LayerView
    rotation: Rotation | None
    per_layer_input: Array | None  # f32[T, per_layer_width], Gemma's extra input to this layer
    attention_input: Array | None  # in place of the normed stream
    replayed: Array | None = None  # i32[T, K], experts in place of those that the router chooses
    added: Array | None = None  # [T, E], deep features of images, to add to the layer's output


class ImageEmbeddings(NamedTuple):
    """The embeddings of a batch's image tokens, and the M-RoPE positions of all its tokens."""

    # i32[4, T]: the offsets from a token's index in its sequence to its time, row and column, and
    # then how many tokens its image has from this one on, or 0 for text.
    places: Array
    embeddings: Array  # [T, 1 + deep features, E], read for an image's tokens only

    @property
    def is_image(self) -> Array:
        return self.places[3] > 0


class Inputs(NamedTuple):
    """The inputs of the stack of layers, computed once for a step."""

    stream: Stream
    rotations: list[Rotation]  # for each of the architecture's ropes
    per_layer: Array | None = None  # f32[T, layers, per_layer_width]
    first_attention_input: Array | None = None  # EAGLE's, [T, 2 E]
    routing: Array | None = None  # i32[T, layers with experts, K], to replay
    deep_features: Sequence[Array] = ()  # [T, E] for each of the first layers

    def context(self, arch: Architecture, index: int, view: LayerView) -> LayerContext:
        attention = arch.layers[index].attention
        rotation = self.rotations[arch.ropes.index(attention.rope)] if attention else None
        per_layer = None if self.per_layer is None else self.per_layer[:, index]
        attention_input, replayed = None if index else self.first_attention_input, None
        if self.routing is not None and arch.layers[index].experts:
            replayed = self.routing[:, [*arch.expert_layers].index(index)]
        added = self.deep_features[index] if index < len(self.deep_features) else None
        return LayerContext(view, rotation, per_layer, attention_input, replayed, added)


class Outputs(NamedTuple):
    """The outputs of the stack of layers."""

    streams: list[Stream]  # before the first layer, and after each
    pools: list[Any]
    routing: Array | None  # i32[T, layers with experts, K]


class Decoder(nn.Module):
    """A decoder-only transformer. Its residual stream is float32, whatever the weights' dtype."""

    arch: Architecture
    ops: Operations

    def setup(self) -> None:
        self.head: Any = self.get_variable("params", "head")
        self.norm = AddNorm(self.arch.norm_eps, self.ops)

    def __call__(self, *inputs: Any) -> tuple[Array, list[Any]]:
        """The arguments of `residual_streams` -> final hidden states f32[T, E], and new pools."""
        streams, pools, _ = self.residual_streams(*inputs)
        return self.hidden_states(streams[-1]), pools

    def residual_streams(
        self,
        token_ids: Array,
        pools: list[Any],
        view: StepView | PaddedView,
        images: ImageEmbeddings | None,
        routing: Array | None = None,
    ) -> Outputs:
        """Embed token_ids, i32[T], and run the layers. `routing` gives experts to replay."""
        arch, embedded = self.arch, self.embed(token_ids)
        inputs = first_inputs(arch, self.ops, embedded, view.positions, images, view.is_long)
        if images and isinstance(view, StepView):
            view = view._replace(num_ahead=jnp.maximum(images.places[3] - 1, 0))
            token_ids = jnp.where(images.is_image, arch.per_layer_image_id, token_ids)
        if arch.per_layer_vocab_size:
            per_layer = self._per_layer_inputs(token_ids, inputs.stream.residual)
            inputs = inputs._replace(per_layer=per_layer)
        inputs, views = inputs._replace(routing=routing), [view.of(layer) for layer in arch.layers]
        return run_layers(arch, self.ops, self.variables["params"], inputs, pools, views)

    def hidden_states(self, stream: Stream) -> Array:
        return self.norm(stream, jnp.float32)[1]

    def embed(self, token_ids: Array) -> Array:
        return embed(self.arch, self.ops, self.table(), token_ids)

    def table(self) -> Any:
        """The embedding table as it is stored, without the model's embedding scale."""
        return self.head if self.arch.tied_head else self.get_variable("params", "embedding")

    def logits(self, hidden: Array) -> Array:
        """f32[R, E] -> f32[R, V]."""
        return head_logits(self.ops, self.head, hidden, self.arch.logit_scale, self.arch.logit_cap)

    def _per_layer_inputs(self, token_ids: Array, embedded: Array) -> Array:
        """Gemma's extra input for each layer, f32[T, layers, per_layer_width].

        It is an equal mix of a projection of the token's embedding and a row of a second table.
        """
        arch, params = self.arch, self.variables["params"]["per_layer"]
        shape = len(token_ids), arch.num_layers, arch.layers[0].per_layer_width
        projected = params["weight"].product(embedded, jnp.float32) * arch.hidden_size**-0.5
        normed = self.ops.rms_norm(
            projected.reshape(shape), params["norm"]["scale"], eps=arch.norm_eps
        )
        rows = look_up(params["embedding"], token_ids).astype(jnp.float32).reshape(shape)
        both = jnp.stack([normed, rows], axis=1).reshape(shape[0], 2, -1)
        shares = np.array([1, shape[2] ** 0.5], np.float32) * 0.5**0.5
        return self.ops.weighted_sum(both, jnp.broadcast_to(shares, both.shape[:2])).reshape(shape)


class DecoderLayer(nn.Module):
    """One layer of any family: a mixer such as attention, and then an MLP, experts or both."""

    spec: LayerSpec
    eps: float
    ops: Operations

    @nn.compact
    def __call__(
        self, stream: Stream, pool: Any, context: LayerContext
    ) -> tuple[Stream, Any, Array | None]:
        """Return the new stream and pool, and any routed experts.

        `pool` is the KV that it reads, or its RecurrentCache.
        """
        spec, (view, rotation, per_layer_input, attention_input, replayed, added) = (
            self.spec,
            context,
        )
        x, normed, finish = self._branch("attention", stream, attention_input)
        update, pool = self._mix(normed, rotation, pool, view)
        x, normed, finish = self._branch("mlp", Stream(x, finish(update)))
        update, chosen = self._feed_forward(x, normed, view.is_live, replayed)
        stream = Stream(x, finish(update))
        if per_layer_input is not None:
            gate = Linear(name="per_layer_gate")(x := stream.total)
            gated_input = self.ops.activate(gate, per_layer_input, function="gelu")
            stream = Stream(x, self._norm("per_layer", Linear(name="per_layer_out")(gated_input)))
        if spec.scales_stream:
            scale: Any = self.get_variable("params", "stream_scale")
            stream = Stream(stream.residual * scale, stream.update * scale)
        if added is not None:
            stream = Stream(stream.residual + added, stream.update)
        return stream, pool, chosen

    def _mix(
        self, x: Array, rotation: Rotation | None, pool: Any, view: LayerView
    ) -> tuple[Array, Any]:
        mixer, ops = self.spec.mixer, self.ops
        if isinstance(mixer, DeltaNet):
            return GatedDeltaNet(mixer, self.eps, ops, name="delta")(x, pool, view)
        if isinstance(mixer, ShortConv):
            return GatedConvolution(ops, name="conv")(x, pool, view)
        assert rotation
        if mixer.latent:
            return LatentAttention(mixer, ops, name="attention")(x, rotation, pool, view)
        return SelfAttention(mixer, self.eps, ops, name="attention")(x, rotation, pool, view)

    def _feed_forward(
        self, x: Array, normed: Array, is_live: Array | None, replayed: Array | None
    ) -> tuple[Array, Array | None]:
        mlp, experts = self.spec.mlp, self.spec.experts
        dense: Any = mlp and GatedMLP(mlp, self.ops, name="mlp")(normed)
        if not experts:
            return dense, None
        mixture = Mixture(experts, self.ops, name="experts")
        if experts.is_separate_branch:
            inputs = self._norm("experts", x), self._norm("router", x)
            routed, chosen = mixture(*inputs, is_live, replayed)
            return self._norm("dense_output", dense) + self._norm("experts_output", routed), chosen
        if experts.gates_dense:
            dense = self.ops.activate(Linear(name="dense_gate")(normed), dense, function="sigmoid")
        routed, chosen = mixture(normed, normed, is_live, replayed)
        return routed + dense if mlp else routed, chosen

    def _branch(
        self, name: str, stream: Stream, given: Array | None = None
    ) -> tuple[Array, Array, Callable[[Array], Array]]:
        """Open the attention or MLP branch, whose input may be `given`.

        Returns the stream's total, the branch's input, and what makes its output an update.
        """
        spec, after = self.spec, None
        if spec.norms_inputs and given is None:
            total, x = AddNorm(self.eps, self.ops, name=f"{name}_norm")(stream)
        else:
            total, x = stream.total, stream.total if given is None else given
        if spec.convolution:
            x, after = ConvolvedBranch(spec.convolution, name=f"{name}_conv")(x)

        def finish(update: Array) -> Array:
            update = after(update) if after else update
            if spec.norms_outputs:
                update = self._norm(f"{name}_output", update)
            scale = spec.branch_scale
            return update if scale == 1 else update.astype(jnp.float32) * scale

        return total, x, finish

    def _norm(self, name: str, x: Array) -> Array:
        return RMSNorm(self.eps, self.ops, name=f"{name}_norm")(x)


def first_inputs(
    arch: Architecture,
    ops: Operations,
    embedded: Array,
    positions: Array,
    images: ImageEmbeddings | None = None,
    is_long: Array | None = None,
) -> Inputs:
    """Start the residual stream, with any images' embeddings in place, and compute RoPE's angles.

    embedded: [T, E]; positions: i32[T].
    """
    deep = []
    if images:
        first, *deep = jnp.unstack(
            jnp.where(images.is_image[:, None, None], images.embeddings, 0), axis=1
        )
        embedded = jnp.where(images.is_image[:, None], first, embedded)
        positions = positions + images.places[:3] if arch.has_position_axes else positions
    stream = Stream(embedded.astype(jnp.float32), jnp.zeros_like(embedded, ops.activation_dtype))
    rotations = [rotation_at(ops, positions, rope, is_long) for rope in arch.ropes]
    return Inputs(stream, rotations, deep_features=deep)


def embed(arch: Architecture, ops: Operations, table: Any, token_ids: Array) -> Array:
    """Look up and scale token embeddings: i32[T] -> [T, E].

    Padding gives zeros, as do ids that only a drafter's target has.
    """
    rows, scale = look_up(table, token_ids), arch.embedding_scale
    # The scale is rounded to the model's dtype, as it was in training.
    return rows if scale == 1 else rows * np.array(scale, ops.dtype).astype(np.float32)


def head_logits(
    ops: Operations, head: Any, hidden: Array, scale: float, cap: float | None
) -> Array:
    """Scaled and soft-capped logits: f32[R, E] -> f32[R, the head's vocabulary]."""
    logits = head.product(hidden, jnp.float32)
    if scale != 1:
        logits *= scale
    return ops.activate(logits / cap, cap, function="tanh") if cap else logits


@functools.partial(jax.jit, static_argnums=0)  # layers of a kind are traced and lowered once
def _apply(layer: DecoderLayer, params: Any, *inputs: Any) -> Any:
    return layer.apply({"params": params}, *inputs)


_apply_rematerialised = jax.checkpoint(_apply, static_argnums=0)


def run_layers(
    arch: Architecture,
    ops: Operations,
    params: Any,
    inputs: Inputs,
    pools: list[Any],
    views: Sequence[LayerView],
    shared_pools: Sequence[Any] = (),
) -> Outputs:
    """Run all layers. `shared_pools` are another model's, if each `kv_layer` refers to those."""
    streams, pools, routing = [inputs.stream], list(pools), []
    apply = _apply_rematerialised if ops.rematerialises else _apply
    for index, (spec, view) in enumerate(zip(arch.layers, views, strict=True)):
        source = spec.attention.kv_layer if spec.attention else None
        stream, pools[index], chosen = apply(
            DecoderLayer(spec, arch.norm_eps, ops, parent=None),
            params[f"layers_{index}"],
            streams[-1],
            pools[index] if source is None else (shared_pools or pools)[source],
            inputs.context(arch, index, view),
        )
        streams.append(stream)
        routing += [chosen] if spec.experts else []
    return Outputs(streams, pools, jnp.stack(routing, axis=1) if routing else None)
