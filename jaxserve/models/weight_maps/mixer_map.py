"""The weights of each kind of mixer, laid out so that one split shards a layer."""

from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array

from jaxserve.checkpoint.configs.records import (
    Architecture,
    Attention,
    DeltaNet,
    Latent,
    Mixer,
    ShortConv,
)
from jaxserve.checkpoint.tensors import Shape
from jaxserve.models.weight_maps.weight import Weight, norm, projection, reshaped, within
from jaxserve.ops.operations import bind


def mixer_weights(arch: Architecture, mixer: Mixer) -> Iterator[Weight]:
    if isinstance(mixer, DeltaNet):
        return within("delta/", "linear_attn.", _delta_weights(arch, mixer))
    if isinstance(mixer, ShortConv):
        return within("conv/", "conv.", _conv_weights(mixer))
    if mixer.latent:
        return within("attention/", "self_attn.", _latent_weights(arch, mixer, mixer.latent))
    return within("attention/", "self_attn.", _attention_weights(arch, mixer))


def _attention_weights(arch: Architecture, spec: Attention) -> Iterator[Weight]:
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
    yield from projection("out", q_width, {arch.names.attention_out: hidden}, -1, spec.output_bias)
    if spec.qk_norm == "each head":
        for name in ["q_norm", "k_norm"][: 1 + has_kv]:
            yield norm(name, getattr(arch.names, name), spec.head_dim, arch.zero_centred_norms)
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


def _latent_weights(arch: Architecture, spec: Attention, latent: Latent) -> Iterator[Weight]:
    hidden, rotated_dim = arch.hidden_size, spec.head_dim - latent.rank
    if latent.query_rank:
        yield from projection("q_down", hidden, {"q_a_proj": latent.query_rank}, None)
        yield norm("q_norm", "q_a_layernorm", latent.query_rank)
    name, depth = ("q_b_proj", latent.query_rank) if latent.query_rank else ("q_proj", hidden)
    query_dim, turned = latent.plain_dim + rotated_dim, rotated_dim * latent.is_interleaved
    by_head = bind(_pairs_apart, (spec.num_heads, query_dim), turned)
    yield from projection("q", depth, {name: spec.num_heads * query_dim}, 0, False, by_head)
    apart = bind(_pairs_apart, (spec.head_dim,), turned)
    yield from projection(
        "kv_down", hidden, {"kv_a_proj_with_mqa": spec.head_dim}, None, False, apart
    )
    yield norm("kv_norm", "kv_a_layernorm", latent.rank)
    width = spec.num_heads * (latent.plain_dim + latent.value_dim)
    expansion: dict[str, Shape] = {"kv_b_proj.weight": (width, latent.rank)}
    yield Weight("keys/head_matrices", expansion, bind(_key_matrices, latent), 0)
    yield Weight("values/head_matrices", expansion, bind(_value_matrices, latent), 0)
    yield from projection("out", spec.num_heads * latent.value_dim, {"o_proj": hidden}, -1)


def _conv_weights(conv: ShortConv) -> Iterator[Weight]:
    width, by_part = conv.width, bind(_by_part, conv)
    yield from projection("in", width, {"in_proj": 3 * width}, 0, False, by_part)
    yield from projection("out", width, {"out_proj": width}, -1)
    yield Weight(
        "conv", {"conv.weight": (width, 1, conv.conv_tokens)}, bind(_taps_by_part, conv), 1
    )


def _delta_weights(arch: Architecture, delta: DeltaNet) -> Iterator[Weight]:
    hidden, is_fused = arch.hidden_size, arch.names.fuses_delta
    heads, num_value_heads = delta.num_key_heads, delta.num_key_heads * delta.group
    values = num_value_heads * delta.value_dim
    mixed = 2 * heads // delta.key_copies * delta.key_dim + values
    widths = {"qkv": mixed, "z": values, "b": num_value_heads, "a": num_value_heads}
    widths = {"qkvz": mixed + values, "ba": 2 * num_value_heads} if is_fused else widths
    inputs = {f"in_proj_{name}": width for name, width in widths.items()}
    yield from projection(
        "in", hidden, inputs, 0, False, bind(_unfused if is_fused else _by_key_head, delta)
    )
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


def _unfused(delta: DeltaNet, qkvz: Array, ba: Array) -> Array:
    """`_by_key_head` for two matrices whose rows are grouped by the checkpoint's key heads."""
    stored, values = delta.num_key_heads // delta.key_copies, delta.group * delta.key_copies
    ends = [delta.key_dim, 2 * delta.key_dim, 2 * delta.key_dim + values * delta.value_dim]
    parts = jnp.split(qkvz.reshape(stored, -1, qkvz.shape[1]), ends, axis=1)
    parts += jnp.split(ba.reshape(stored, -1, ba.shape[1]), 2, axis=1)
    flat = [part.reshape(-1, qkvz.shape[1]) for part in parts]
    return _by_key_head(delta, jnp.concatenate(flat[:3]), *flat[3:])


def _by_part(conv: ShortConv, inputs: Array) -> Array:
    """[3 * width, in] -> [parts, 3, channels, in]."""
    return inputs.reshape(3, conv.num_parts, conv.conv_width, -1).swapaxes(0, 1)


def _taps_by_part(conv: ShortConv, taps: Array) -> Array:
    return taps[:, 0].T.reshape(conv.conv_tokens, conv.num_parts, -1)


def _pairs_apart(shape: Shape, num_interleaved: int, matrix: Array) -> Array:
    """Give a matrix these output axes, and part the pairs of neighbours that end each head."""
    first, rows = shape[-1] - num_interleaved, matrix.reshape(*shape, -1)
    parts = rows[..., :first, :], rows[..., first::2, :], rows[..., first + 1 :: 2, :]
    return jnp.concatenate(parts, axis=-2)


def _key_matrices(latent: Latent, expansion: Array) -> Array:
    """What takes each head's query to the latent's space -> [H, rank, plain_dim]."""
    by_head = expansion.reshape(-1, latent.plain_dim + latent.value_dim, latent.rank)
    return by_head[:, : latent.plain_dim].swapaxes(1, 2)


def _value_matrices(latent: Latent, expansion: Array) -> Array:
    by_head = expansion.reshape(-1, latent.plain_dim + latent.value_dim, latent.rank)
    return by_head[:, latent.plain_dim :]
