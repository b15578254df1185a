"""A BERT-style encoder over packed sequences: its embedding, its layer and its weight map."""

from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.checkpoint.tensors import Tensors
from jaxserve.models.layers import LayerNorm
from jaxserve.models.views import PackedView
from jaxserve.models.weight_maps.decoder_map import find_prefix
from jaxserve.models.weight_maps.weight import Weight, projection, within
from jaxserve.ops.matrices import Linear, look_up
from jaxserve.ops.operations import Operations, bind

_TABLES = ("word", "position", "token_type")


class BertEmbedding(nn.Module):
    arch: Architecture
    ops: Operations

    @nn.compact
    def __call__(self, token_ids: Array, positions: Array, types: Array) -> Array:
        """token_ids, positions, types: i32[T] -> f32[T, E]."""
        assert self.arch.bert
        indices, params = (
            (token_ids, positions + self.arch.bert.first_position, types),
            self.variables["params"],
        )
        rows = (
            look_up(params[name]["embedding"], at)
            for name, at in zip(_TABLES, indices, strict=True)
        )
        total: Any = sum(row.astype(jnp.float32) for row in rows)
        return LayerNorm(self.arch.norm_eps, self.ops, name="norm")(total)


class BertLayer(nn.Module):
    eps: float
    ops: Operations

    @nn.compact
    def __call__(self, x: Array, view: PackedView) -> Array:
        """f32[T, E] -> f32[T, E]."""
        is_real = jnp.arange(len(x))[:, None] < view.rows.length.sum()

        def project(name: str, inputs: Array) -> Array:
            """A linear layer. Padding is zeroed first, so that the native matmul skips it."""
            return Linear(name=name)(jnp.where(is_real, inputs, 0))

        queries, keys, values = jnp.unstack(project("qkv", x), axis=2)
        attended = view.attend_to(self.ops, queries, keys, values).reshape(x.shape)
        x = LayerNorm(self.eps, self.ops, name="attention_norm")(x + project("out", attended))
        wide = self.ops.activate(project("up", x), function="erf_gelu")
        return LayerNorm(self.eps, self.ops, name="mlp_norm")(x + project("down", wide))


def bert_weights(arch: Architecture, tensors: Tensors, *, has_head: bool) -> Iterator[Weight]:
    assert arch.bert
    hidden, prefix = arch.hidden_size, find_prefix(tensors, "bert.", "roberta.", "")
    has_legacy_names = any(name.endswith("LayerNorm.gamma") for name in tensors.names())

    def norm(path: str, source: str) -> Iterator[Weight]:
        for param, name in zip(
            ("scale", "bias"),
            ("gamma", "beta") if has_legacy_names else ("weight", "bias"),
            strict=True,
        ):
            yield Weight(
                f"{path}/{param}", {f"{source}.LayerNorm.{name}": (hidden,)}, is_exact=True
            )

    counts = (
        arch.vocab_size,
        arch.max_positions + arch.bert.first_position,
        arch.bert.num_token_types,
    )
    for name, count in zip(_TABLES, counts, strict=True):
        source = f"{prefix}embeddings.{name}_embeddings.weight"
        yield Weight(f"embedding/{name}/embedding", {source: (count, hidden)})
    yield from norm("embedding/norm", f"{prefix}embeddings")
    for index, (spec, attention) in enumerate(zip(arch.layers, arch.attentions, strict=True)):
        assert spec.mlp
        qkv = {f"attention.self.{name}": hidden for name in ("query", "key", "value")}
        layer = [
            *projection("qkv", hidden, qkv, 0, True, bind(_by_head, attention.num_heads)),
            *projection("out", hidden, {"attention.output.dense": hidden}, -1, True),
            *projection("up", hidden, {"intermediate.dense": spec.mlp.width}, 0, True),
            *projection("down", spec.mlp.width, {"output.dense": hidden}, -1, True),
            *norm("attention_norm", "attention.output"),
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


def _by_head(num_heads: int, *parts: Array) -> Array:
    """Interleave queries, keys and values, each [E, ...] -> [heads, 3, head size, ...]."""
    return jnp.stack([part.reshape(num_heads, -1, *part.shape[1:]) for part in parts], axis=1)
