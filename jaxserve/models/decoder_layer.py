"""One layer of any family, as its LayerSpec describes it."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxserve.checkpoint.configs.records import Attention, LayerSpec
from jaxserve.models.attention import SelfAttention
from jaxserve.models.delta_net import GatedDeltaNet
from jaxserve.models.experts import Mixture
from jaxserve.models.layers import AddNorm, GatedMLP, RMSNorm, Stream
from jaxserve.models.views import LayerView, PackedView
from jaxserve.ops.matrices import Linear
from jaxserve.ops.operations import Operations
from pallas_kernels.rope.reference import Rotation


class LayerContext(NamedTuple):
    """All that a layer gets from its step, beside the stream and its pool."""

    view: LayerView
    rotation: Rotation | None
    own_input: Array | None  # f32[T, own width]


class DecoderLayer(nn.Module):
    spec: LayerSpec
    eps: float
    ops: Operations

    @nn.compact
    def __call__(self, stream: Stream, pool: Any, context: LayerContext) -> tuple[Stream, Any]:
        """`pool` is the KV that the layer reads, or its DeltaCache."""
        spec, (view, rotation, own_input) = self.spec, context
        x, normed = self._enter("attention", stream)
        if isinstance(spec.mixer, Attention):
            assert rotation
            attention = SelfAttention(spec.mixer, self.eps, self.ops, name="attention")
            update, pool = attention(normed, rotation, pool, view)
        else:
            delta = GatedDeltaNet(spec.mixer, self.eps, self.ops, name="delta")
            update, pool = delta(normed, pool, view)
        x, normed = self._enter("mlp", Stream(x, self._leave("attention", update)))
        is_live = None if isinstance(view, PackedView) else view.is_live
        stream = Stream(x, self._leave("mlp", self._feed_forward(x, normed, is_live)))
        if own_input is not None:
            gate = nn.gelu(Linear(name="own_gate")(x := stream.total).astype(jnp.float32))
            stream = Stream(x, self._norm("own", Linear(name="own_out")(gate * own_input)))
        if spec.scales_stream:
            scale: Any = self.get_variable("params", "stream_scale")
            stream = Stream(stream.residual * scale, stream.update * scale)
        return stream, pool

    def _feed_forward(self, x: Array, normed: Array, is_live: Array | None) -> Array:
        mlp, experts = self.spec.mlp, self.spec.experts
        dense: Any = mlp and GatedMLP(mlp, name="mlp")(normed)
        if not experts:
            return dense
        mixture = Mixture(experts, self.ops, name="experts")
        if experts.stands_apart:
            routed = mixture(self._norm("experts", x), self._norm("router", x), is_live)
            return self._norm("dense_output", dense) + self._norm("experts_output", routed)
        if experts.gates_dense:
            dense *= nn.sigmoid(Linear(name="dense_gate")(normed).astype(jnp.float32))
        routed = mixture(normed, normed, is_live)
        return routed + dense if mlp else routed

    def _enter(self, branch: str, stream: Stream) -> tuple[Array, Array]:
        """-> the stream's total, and the branch's input."""
        if self.spec.norms_inputs:
            return AddNorm(self.eps, self.ops, name=f"{branch}_norm")(stream)
        return stream.total, stream.total

    def _leave(self, branch: str, update: Array) -> Array:
        if self.spec.norms_outputs:
            update = self._norm(f"{branch}_output", update)
        scale = self.spec.branch_scale
        return update if scale == 1 else update.astype(jnp.float32) * scale

    def _norm(self, name: str, x: Array) -> Array:
        return RMSNorm(self.eps, name=f"{name}_norm")(x)
