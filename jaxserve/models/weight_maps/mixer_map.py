"""The weights of attention and of Gated DeltaNet, laid out so that one split shards a layer."""

from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array

from jaxserve.checkpoint.configs.records import Architecture, Attention, DeltaNet
from jaxserve.checkpoint.tensors import Shape
from jaxserve.models.weight_maps.weight import Weight, norm, projection, reshaped
from jaxserve.ops.operations import bind


def attention_weights(arch: Architecture, spec: Attention) -> Iterator[Weight]:
    hidden, q_width, has_kv = (
        arch.hidden_size,
        spec.num_heads * spec.head_dim,
        spec.kv_layer is None,
    )
    widths = {"q_proj": q_width * (1 + spec.is_gated)}
    if has_kv:
        widths |= dict.fromkeys(["k_proj", "v_proj"][: 2 - spec.values_from_keys], _kv_width(spec))
    if arch.names.qkv:
        widths = {arch.names.qkv: sum(widths.values())}
    yield from projection("qkv", hidden, widths, 0, spec.qkv_bias, bind(_qkv, spec))
    yield from projection("out", q_width, {"o_proj": hidden}, -1, spec.output_bias)
    if spec.qk_norm == "each head":
        for name in ["q_norm", "k_norm"][: 1 + has_kv]:
            yield norm(name, name, spec.head_dim, arch.zero_centred_norms)
    elif spec.qk_norm:
        yield norm("q_norm", "q_norm", q_width)
        yield norm("k_norm", "k_norm", _kv_width(spec))._replace(arrange=bind(_kv_heads, spec))
    if spec.has_sinks:
        yield Weight("sinks", {"sinks": (spec.num_heads,)}, split_axis=0, is_exact=True)


def context_weights(path: str, hidden: int, spec: Attention) -> Iterator[Weight]:
    """A block drafter's second copy of a layer's key and value weights, for its context."""
    widths = dict.fromkeys(["k_proj", "v_proj"], _kv_width(spec))
    yield from projection(path, hidden, widths, 0, spec.qkv_bias, bind(_kv_heads, spec))
    yield norm(path, "k_norm", spec.head_dim)


def delta_weights(delta: DeltaNet, hidden: int) -> Iterator[Weight]:
    heads, num_value_heads = delta.num_key_heads, delta.num_key_heads * delta.group
    values = num_value_heads * delta.value_dim
    mixed = 2 * heads // delta.key_copies * delta.key_dim + values
    widths = {"qkv": mixed, "z": values, "b": num_value_heads, "a": num_value_heads}
    inputs = {f"in_proj_{name}": width for name, width in widths.items()}
    yield from projection("in", hidden, inputs, 0, False, bind(_by_key_head, delta))
    yield from projection("out", values, {"out_proj": hidden}, -1)
    conv: dict[str, Shape] = {"conv1d.weight": (mixed, 1, delta.conv_tokens)}
    yield Weight("conv", conv, bind(_taps_first, delta), 1)
    yield Weight("norm/scale", {"norm.weight": (delta.value_dim,)}, is_exact=True)
    for name in ("A_log", "dt_bias"):
        yield Weight(name, {name: (num_value_heads,)}, reshaped(heads, -1), 0, True)


def _kv_width(spec: Attention) -> int:
    """The width of the keys or values in the checkpoint, before any heads are copied."""
    return spec.num_kv_heads // spec.kv_copies * spec.head_dim


def _kv_heads(spec: Attention, *parts: Array) -> Array:
    """Stack keys or values by KV head, with `kv_copies` of each head.

    Each part is [stored J * D, ...] -> [J, parts, D, ...].
    """
    heads = jnp.stack([part.reshape(-1, spec.head_dim, *part.shape[1:]) for part in parts], axis=1)
    return jnp.repeat(heads, spec.kv_copies, axis=0)


def _qkv(spec: Attention, queries: Array, *others: Array) -> Array:
    """Group the projections by KV head -> [J, queries, any key and value and any gates, D, ...].

    Each head of a gated q_proj is a query and then its gate.
    """
    if not others and spec.kv_layer is None:  # one tensor holds all three
        queries, fused_kv = jnp.split(queries, [spec.num_heads * spec.head_dim])
        others = tuple(jnp.split(fused_kv, 2))
    shape = spec.num_kv_heads, spec.group, -1, spec.head_dim, *queries.shape[1:]
    queries, *gates = jnp.unstack(queries.reshape(shape), axis=2)
    keys_values = [_kv_heads(spec, others[0], others[-1])] if others else []
    return jnp.concatenate([queries, *keys_values, *gates], axis=1)


def _by_key_head(delta: DeltaNet, qkv: Array, *rest: Array) -> Array:
    """Regroup Gated DeltaNet's input projections so that each key head's lie together."""
    heads, stored = delta.num_key_heads, delta.num_key_heads // delta.key_copies
    *directions, values = jnp.split(qkv, [stored * delta.key_dim, 2 * stored * delta.key_dim])
    parts = [jnp.repeat(x.reshape(stored, -1), delta.key_copies, axis=0) for x in directions]
    parts = [part.reshape(heads, -1, qkv.shape[1]) for part in (*parts, values, *rest)]
    return jnp.concatenate(parts, axis=1)


def _taps_first(delta: DeltaNet, conv: Array) -> Array:
    return jnp.moveaxis(_by_key_head(delta, conv[:, 0]), 2, 0)
