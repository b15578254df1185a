"""ModernBERT: RoPE, windows, a gated MLP, and a norm before each branch."""

from collections.abc import Iterator

import flax.linen as nn
from jax import Array

from jaxserve.checkpoint.configs.records import Architecture, LayerSpec
from jaxserve.checkpoint.tensors import Tensors
from jaxserve.models.layers import LayerNorm
from jaxserve.models.rope import rotation_at
from jaxserve.models.views import PackedView
from jaxserve.models.weight_maps.decoder_map import find_prefix
from jaxserve.models.weight_maps.weight import (
    Weight,
    norm,
    projection,
    reshaped,
    thirds_by_head,
    within,
)
from jaxserve.ops.matrices import Linear, look_up
from jaxserve.ops.operations import Operations, bind
from pallas_kernels.rope.reference import HeadNorms, Rotation


class Embedding(nn.Module):
    arch: Architecture
    ops: Operations

    @nn.compact
    def __call__(
        self, token_ids: Array, positions: Array, _: Array
    ) -> tuple[Array, list[Rotation]]:
        rows = look_up(self.variables["params"]["embedding"], token_ids)
        rotations = [rotation_at(self.ops, positions, rope) for rope in self.arch.ropes]
        return LayerNorm(self.arch.norm_eps, self.ops, name="norm")(rows), rotations


class Layer(nn.Module):
    spec: LayerSpec
    eps: float
    ops: Operations

    @nn.compact
    def __call__(self, x: Array, rotation: Rotation, view: PackedView) -> Array:
        """f32[T, E] -> f32[T, E]. The first layer's input has been normed already."""
        ops, attention = self.ops, self.spec.attention
        assert attention

        def normed(name: str) -> Array:
            has_norm = name in self.variables["params"]
            return view.without_padding(LayerNorm(self.eps, ops, name=name)(x) if has_norm else x)

        qkv = Linear(name="qkv")(normed("attention_norm"))
        queries, keys, values = ops.split_heads(qkv, HeadNorms(), rotation, group=1, eps=self.eps)
        attended = view.attend_to(ops, queries, keys, values, attention.window)
        x += Linear(name="out")(attended.reshape(x.shape))
        wide = ops.gated(Linear(name="gate_up")(normed("mlp_norm")), function="erf_gelu")
        return x + Linear(name="down")(wide)


def weights(arch: Architecture, tensors: Tensors, *, has_head: bool) -> Iterator[Weight]:
    hidden, prefix = arch.hidden_size, find_prefix(tensors, "model.", "")
    table = f"{prefix}embeddings.tok_embeddings.weight"
    yield Weight("embedding/embedding", {table: (arch.vocab_size, hidden)})
    yield norm("embedding/norm", f"{prefix}embeddings.norm", hidden)
    for index, (spec, attention) in enumerate(zip(arch.layers, arch.attentions, strict=True)):
        assert spec.mlp
        width, by_head = spec.mlp.width, bind(thirds_by_head, attention.num_heads)
        layer = [
            *projection("qkv", hidden, {"attn.Wqkv": 3 * hidden}, 0, False, by_head),
            *projection("out", hidden, {"attn.Wo": hidden}, -1),
            *projection("gate_up", hidden, {"mlp.Wi": 2 * width}, 1, False, reshaped(2, width, -1)),
            *projection("down", width, {"mlp.Wo": hidden}, -1),
            *[norm("attention_norm", "attn_norm", hidden)] * bool(index),
            norm("mlp_norm", "mlp_norm", hidden),
        ]
        yield from within(f"layers_{index}/", f"{prefix}layers.{index}.", layer)
    yield norm("norm", f"{prefix}final_norm", hidden)
    if has_head:
        yield from projection("pooler", hidden, {"head.dense": hidden}, None)
        yield norm("pooler_norm", "head.norm", hidden)
        yield from projection("readout", hidden, {"classifier": 1}, None, True)
