"""BERT, RoBERTa and MPNet: learned positions, and a norm after each branch."""

from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.checkpoint.configs.records import Architecture, LayerSpec
from jaxserve.checkpoint.tensors import Shape, Tensors
from jaxserve.models.layers import LayerNorm
from jaxserve.models.views import PackedView
from jaxserve.models.weight_maps.decoder_map import find_prefix
from jaxserve.models.weight_maps.weight import Weight, projection, thirds_by_head, within
from jaxserve.ops.matrices import Linear, look_up
from jaxserve.ops.operations import Operations, bind

MAX_DISTANCE = 128  # from which MPNet's bias stays the same
_TABLES = ("word", "position", "token_type")
# A layer's queries, keys and values, its attention's output, and the module of the norm after it.
_BERT = "self.query", "self.key", "self.value", "output.dense", "attention.output"
_MPNET = "attn.q", "attn.k", "attn.v", "attn.o", "attention"


class Embedding(nn.Module):
    arch: Architecture
    ops: Operations

    @nn.compact
    def __call__(self, token_ids: Array, positions: Array, types: Array) -> tuple[Array, list[Any]]:
        """token_ids, positions, types: i32[T] -> f32[T, E], and any bias on attention."""
        assert self.arch.bert
        params = self.variables["params"]
        indices = zip(
            _TABLES, (token_ids, positions + self.arch.bert.first_position, types), strict=True
        )
        rows = (look_up(params[name]["embedding"], at) for name, at in indices if name in params)
        total: Any = sum(row.astype(jnp.float32) for row in rows)
        return LayerNorm(self.arch.norm_eps, self.ops, name="norm")(total), [params.get("bias")]


class Layer(nn.Module):
    spec: LayerSpec
    eps: float
    ops: Operations

    @nn.compact
    def __call__(self, x: Array, bias: Array | None, view: PackedView) -> Array:
        """f32[T, E] -> f32[T, E]."""

        def project(name: str, inputs: Array) -> Array:
            return Linear(name=name)(view.without_padding(inputs))

        queries, keys, values = jnp.unstack(project("qkv", x), axis=2)
        attended = view.attend_to(self.ops, queries, keys, values, bias=bias).reshape(x.shape)
        x = LayerNorm(self.eps, self.ops, name="attention_norm")(x + project("out", attended))
        wide = self.ops.activate(project("up", x), function="erf_gelu")
        return LayerNorm(self.eps, self.ops, name="mlp_norm")(x + project("down", wide))


def weights(arch: Architecture, tensors: Tensors, *, has_head: bool) -> Iterator[Weight]:
    assert arch.bert
    hidden, prefix = arch.hidden_size, find_prefix(tensors, "bert.", "roberta.", "mpnet.", "")
    has_legacy_names = any(name.endswith("LayerNorm.gamma") for name in tensors.names())
    *thirds, out, attention_norm = _MPNET if arch.bert.kind == "mpnet" else _BERT

    def norm(path: str, source: str) -> Iterator[Weight]:
        names = ("gamma", "beta") if has_legacy_names else ("weight", "bias")
        for param, name in zip(("scale", "bias"), names, strict=True):
            yield Weight(
                f"{path}/{param}", {f"{source}.LayerNorm.{name}": (hidden,)}, is_exact=True
            )

    counts = (
        arch.vocab_size,
        arch.max_positions + arch.bert.first_position,
        arch.bert.num_token_types,
    )
    for name, count in zip(_TABLES, filter(None, counts), strict=False):
        source = f"{prefix}embeddings.{name}_embeddings.weight"
        yield Weight(f"embedding/{name}/embedding", {source: (count, hidden)})
    yield from norm("embedding/norm", f"{prefix}embeddings")
    if count := arch.bert.num_bias_buckets:
        shape: Shape = count, arch.attentions[0].num_heads
        table = {f"{prefix}encoder.relative_attention_bias.weight": shape}
        yield Weight("embedding/bias", table, _by_distance, is_exact=True)
    for index, (spec, attention) in enumerate(zip(arch.layers, arch.attentions, strict=True)):
        assert spec.mlp
        qkv = {f"attention.{name}": hidden for name in thirds}
        layer = [
            *projection("qkv", hidden, qkv, 0, True, bind(thirds_by_head, attention.num_heads)),
            *projection("out", hidden, {f"attention.{out}": hidden}, -1, True),
            *projection("up", hidden, {"intermediate.dense": spec.mlp.width}, 0, True),
            *projection("down", spec.mlp.width, {"output.dense": hidden}, -1, True),
            *norm("attention_norm", attention_norm),
            *norm("mlp_norm", "output"),
        ]
        yield from within(f"layers_{index}/", f"{prefix}encoder.layer.{index}.", layer)
    if has_head:
        is_roberta = bool(arch.bert.first_position)
        first, last = (
            ("classifier.dense", "classifier.out_proj")
            if is_roberta
            else (f"{prefix}pooler.dense", "classifier")
        )
        yield from projection("pooler", hidden, {first: hidden}, None, True)
        yield from projection("readout", hidden, {last: 1}, None, True)


def _by_distance(table: Array) -> Array:
    """MPNet's bias as attention takes it: [buckets, H] -> [H, 2 * MAX_DISTANCE + 1].

    Half of the buckets are for later keys. In each half, distances have one each up to the middle,
    and from there share them on a logarithmic scale.
    """
    after, half = np.arange(-MAX_DISTANCE, MAX_DISTANCE + 1), len(table) // 2
    distance, middle = abs(after), half // 2
    share = np.log2(np.maximum(distance, 1) / middle) / np.log2(MAX_DISTANCE / middle)
    far = np.minimum(middle + (share * (half - middle)).astype(int), half - 1)
    return table[np.where(distance < middle, distance, far) + half * (after > 0)].T
