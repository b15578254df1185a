"""From a checkpoint's tensors to a model's parameter tree."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.architectures.block import BlockArchitecture
from jaxserve.architectures.records import Architecture, DeltaNet
from jaxserve.models.operations import bind
from jaxserve.weights.tensors import Shape, Tensors

Params = dict[str, Any]
Arrange = Callable[..., Array]
EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
_NEVER_USED = re.compile(r"^mtp\.|^(model\.)?visual\.|rotary_emb\.inv_freq$")


class Weight(NamedTuple):
    """One parameter, and the tensors that it is made from."""

    path: str
    sources: dict[str, Shape]
    # It runs on the device. Weights that are alike must share one function, and so one program.
    arrange: Arrange = jnp.asarray
    split_axis: int | None = None
    is_exact: bool = False  # kept in float32, whatever the model's dtype

    @property
    def is_matrix(self) -> bool:
        return self.path == "head" or self.path.endswith("/weight")

    @property
    def is_table(self) -> bool:
        return self.path == "embedding"


def reshaped(*shape: int) -> Arrange:
    return bind(jnp.reshape, shape=shape)


def find_prefix(tensors: Tensors, *choices: str) -> str:
    """Exports nest the same tensors under different names. The last choice is the default."""
    names = tensors.names()
    return next((one for one in choices if any(n.startswith(one) for n in names)), choices[-1])


def text_prefix(tensors: Tensors) -> str:
    return find_prefix(tensors, "model.language_model.", "language_model.", "model.")


def decoder_weights(arch: Architecture, prefix: str = "model.") -> Iterator[Weight]:
    table = (arch.vocab_size, arch.hidden_size)
    yield Weight("head", {prefix + EMBEDDING if arch.tied_head else HEAD: table}, split_axis=0)
    yield from backbone_weights(arch, prefix, has_embedding=not arch.tied_head)


def backbone_weights(arch: Architecture, prefix: str, *, has_embedding: bool) -> Iterator[Weight]:
    if has_embedding:
        yield Weight(
            "embedding", {prefix + EMBEDDING: (arch.vocab_size, arch.hidden_size)}, split_axis=0
        )
    yield _norm(arch, "norm", f"{prefix}norm", arch.hidden_size)
    for index in range(arch.num_layers):
        layer = _layer_weights(arch, arch.is_recurrent(index))
        yield from within(f"layers_{index}/", f"{prefix}layers.{index}.", layer)


def block_weights(block: BlockArchitecture) -> Iterator[Weight]:
    arch, rank = block.layers, block.markov_rank
    hidden, kv_width = arch.hidden_size, arch.num_kv_heads * arch.head_dim
    yield Weight("fc/weight", {"fc.weight": (hidden, len(block.taps) * hidden)})
    for name in ("hidden_norm", "norm"):
        yield Weight(f"{name}/scale", {f"{name}.weight": (hidden,)})
    fuse = bind(_by_kv_head, arch.num_kv_heads, arch.head_dim)
    for index in range(arch.num_layers):
        yield from within(f"layers_{index}/", f"layers.{index}.", _layer_weights(arch))
        source = f"layers.{index}.self_attn."
        kv = {f"{source}k_proj": kv_width, f"{source}v_proj": kv_width}
        yield from projection(f"context_{index}", hidden, kv, 0, arch.qkv_bias, fuse)
        yield Weight(f"context_{index}/scale", {f"{source}k_norm.weight": (arch.head_dim,)})
    if rank:
        table = (arch.vocab_size, rank)
        yield Weight("markov_in", {"markov_head.markov_w1.weight": table})
        yield Weight("markov_out/weight", {"markov_head.markov_w2.weight": table})
    if block.has_confidence_head:
        row = (1, hidden + rank * block.confidence_reads_markov)
        yield Weight("confidence/weight", {"confidence_head.proj.weight": row})
        yield Weight("confidence/bias", {"confidence_head.proj.bias": (1,)})


def within(path: str, source: str, weights: Iterable[Weight]) -> Iterator[Weight]:
    for weight in weights:
        sources = {source + name: dims for name, dims in weight.sources.items()}
        yield weight._replace(path=path + weight.path, sources=sources)


def _by_kv_head(num_kv_heads: int, head_dim: int, *parts: Array) -> Array:
    """Each part is [its heads * D, ...] -> [J, heads of all parts, D, ...]."""
    shape = (num_kv_heads, -1, head_dim, *parts[0].shape[1:])
    return jnp.concatenate([part.reshape(shape) for part in parts], axis=1)


def _with_gates(num_kv_heads: int, head_dim: int, both: Array, *keys_values: Array) -> Array:
    """Each head of a gated q_proj is a query and then its gate."""
    rest = both.shape[1:]
    queries, gates = both.reshape(-1, 2, head_dim, *rest).swapaxes(0, 1).reshape(2, -1, *rest)
    return _by_kv_head(num_kv_heads, head_dim, queries, *keys_values, gates)


def _by_key_head(delta: DeltaNet, qkv: Array, *rest: Array) -> Array:
    heads, keys = delta.num_key_heads, delta.num_key_heads * delta.key_dim
    parts = [*jnp.split(qkv, [keys, 2 * keys]), *rest]
    return jnp.concatenate([part.reshape(heads, -1, part.shape[1]) for part in parts], axis=1)


def _taps_first(delta: DeltaNet, conv: Array) -> Array:
    return jnp.moveaxis(_by_key_head(delta, conv[:, 0]), 2, 0)


def _side_by_side(*parts: Array) -> Array:
    return jnp.stack(parts)


def _plus_one(scale: Array) -> Array:
    return 1 + scale.astype(jnp.float32)


def _norm(arch: Architecture, path: str, source: str, width: int) -> Weight:
    sources: dict[str, Shape] = {f"{source}.weight": (width,)}
    if arch.zero_centred_norms:
        return Weight(f"{path}/scale", sources, _plus_one, is_exact=True)
    return Weight(f"{path}/scale", sources)


def _layer_weights(arch: Architecture, is_recurrent: bool = False) -> Iterator[Weight]:
    hidden, width = arch.hidden_size, arch.intermediate_size
    if arch.delta and is_recurrent:
        yield from within("delta/", "linear_attn.", _delta_weights(arch.delta, hidden))
    else:
        yield from within("attention/", "self_attn.", _attention_weights(arch))
    gate_up, down = {"mlp.gate_proj": width, "mlp.up_proj": width}, {"mlp.down_proj": hidden}
    yield from projection("mlp/gate_up", hidden, gate_up, 1, arch.mlp_bias, _side_by_side)
    yield from projection("mlp/down", width, down, -1, arch.mlp_bias)
    yield _norm(arch, "attention_norm", "input_layernorm", hidden)
    yield _norm(arch, "mlp_norm", "post_attention_layernorm", hidden)


def _attention_weights(arch: Architecture) -> Iterator[Weight]:
    hidden, head_dim = arch.hidden_size, arch.head_dim
    q_width, kv_width = arch.num_heads * head_dim, arch.num_kv_heads * head_dim
    qkv = {"q_proj": q_width * (1 + arch.gated_attention), "k_proj": kv_width, "v_proj": kv_width}
    fuse = bind(_with_gates if arch.gated_attention else _by_kv_head, arch.num_kv_heads, head_dim)
    yield from projection("qkv", hidden, qkv, 0, arch.qkv_bias, fuse)
    yield from projection("out", q_width, {"o_proj": hidden}, -1, arch.output_bias)
    if arch.qk_norm:
        yield from (_norm(arch, name, name, head_dim) for name in ("q_norm", "k_norm"))


def _delta_weights(delta: DeltaNet, hidden: int) -> Iterator[Weight]:
    heads, num_value_heads = delta.num_key_heads, delta.num_key_heads * delta.group
    keys, values = heads * delta.key_dim, num_value_heads * delta.value_dim
    mixed = 2 * keys + values
    widths = {"qkv": mixed, "z": values, "b": num_value_heads, "a": num_value_heads}
    inputs = {f"in_proj_{name}": width for name, width in widths.items()}
    yield from projection("in", hidden, inputs, 0, False, bind(_by_key_head, delta))
    yield from projection("out", values, {"out_proj": hidden}, -1, False)
    conv: dict[str, Shape] = {"conv1d.weight": (mixed, 1, delta.conv_tokens)}
    yield Weight("conv", conv, bind(_taps_first, delta), 1)
    yield Weight("norm/scale", {"norm.weight": (delta.value_dim,)}, is_exact=True)
    for name in ("A_log", "dt_bias"):
        yield Weight(name, {name: (num_value_heads,)}, reshaped(heads, -1), 0, True)


def projection(
    path: str,
    in_width: int,
    out_widths: dict[str, int],
    split_axis: int,
    has_bias: bool,
    fuse: Arrange = jnp.asarray,
) -> Iterator[Weight]:
    """`fuse` joins parts, matrices or biases, along their first axis. Axis -1 is the input's."""
    matrices: dict[str, Shape] = {f"{name}.weight": (n, in_width) for name, n in out_widths.items()}
    yield Weight(f"{path}/weight", matrices, fuse, split_axis)
    if has_bias:
        biases: dict[str, Shape] = {f"{name}.bias": (n,) for name, n in out_widths.items()}
        yield Weight(f"{path}/bias", biases, fuse, None if split_axis < 0 else split_axis)


def settle_tying(arch: Architecture, tensors: Tensors) -> Architecture:
    """Like transformers, use a stored head that differs from the embedding, tied or not."""
    if not arch.tied_head or HEAD not in tensors.names():
        return arch
    table = (arch.vocab_size, arch.hidden_size)
    (head, form), (embedding, other_form) = (
        jax.tree.flatten(tensors.read(name, table))
        for name in (HEAD, text_prefix(tensors) + EMBEDDING)
    )
    same = [form] == [other_form] and all(map(np.array_equal, head, embedding))
    return dataclasses.replace(arch, tied_head=same)


def unused_tensors(weights: Iterable[Weight], tensors: Tensors) -> set[str]:
    copies = [HEAD, EMBEDDING]  # of a tied table, or in a drafter of its target's
    unused = tensors.names().difference(copies, *(weight.sources for weight in weights))
    return {name for name in unused if not _NEVER_USED.search(name)}
