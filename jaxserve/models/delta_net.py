"""The Gated DeltaNet layer, and how its state passes through a batch's rows.

The convolution runs once for all tokens. Prompts then go through their states as spans, decodes in
one step, and drafts a few rows at a time.

Axes: J key heads, G value heads for each, K and V their sizes, C channels of a key head.
"""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.checkpoint.configs.records import DeltaNet
from jaxserve.config import NO_STATE
from jaxserve.models.layers import RMSNorm
from jaxserve.models.recurrent import (
    RecurrentCache,
    RecurrentRows,
    convolve_padded,
    convolve_rows,
    index_if,
    put,
    take,
)
from jaxserve.models.views import POOL_HEAD_AXIS, PackedView, PaddedView
from jaxserve.ops.matrices import Linear, rounded
from jaxserve.ops.operations import Operations
from pallas_kernels import DeltaTokens, PackedRows, StateRows
from pallas_kernels.delta.reference import Spans


class DeltaInputs(NamedTuple):
    """A layer's projected tokens, from which the delta rule's inputs are made."""

    mixed: Array  # [T, J, C], queries, keys and values before the convolution
    log_decay: Array  # f32[T, J, G]
    strength: Array  # f32[T, J, G]


class GatedDeltaNet(nn.Module):
    """Linear attention: a short causal convolution, the gated delta rule, and a gated norm."""

    spec: DeltaNet
    eps: float
    ops: Operations

    @nn.compact
    def __call__(
        self, x: Array, cache: RecurrentCache | None, view: Any
    ) -> tuple[Array, RecurrentCache | None]:
        """x: [T, E] -> [T, E], new cache. The view is packed, padded, or one with a cache."""
        delta, ops, zeros = self.spec, self.ops, nn.initializers.zeros
        heads, group = delta.num_key_heads, delta.group
        # All that belongs to a key head lies together, so one split over J shards the layer.
        num_values = group * delta.value_dim
        projected = Linear(name="in")(x)
        mixed, rest = jnp.split(projected, [delta.conv_width], axis=2)
        gate, strength, step = jnp.split(
            rest.astype(jnp.float32), [num_values, num_values + group], axis=2
        )
        rate = ops.activate(self.param("A_log", zeros, (heads, group)), function="exp")
        step += self.param("dt_bias", zeros, (heads, group))
        log_decay = ops.activate(step, -rate, function="softplus")
        # The convolution's inputs are rounded as those in a stored window are.
        mixed, strength = rounded(mixed, ops.dtype), ops.activate(strength, function="sigmoid")
        inputs = DeltaInputs(mixed, log_decay, strength)
        conv = self.param("conv", zeros, (delta.conv_tokens, heads, delta.conv_width))
        if isinstance(view, PaddedView):
            out = run_padded(delta, ops, inputs, conv, view)
        else:
            rows = view.rows if isinstance(view, PackedView) else view.recurrent
            out, cache = run_rows(delta, ops, inputs, conv, cache, rows)
        normed = RMSNorm(self.eps, ops, name="norm")(out)
        out = ops.activate(gate.reshape(out.shape), normed, function="silu")
        return Linear(name="out")(out.reshape(len(x), -1)), cache


@functools.partial(jax.jit, static_argnums=(0, 1))  # so that all layers share one trace
def run_rows(
    delta: DeltaNet,
    ops: Operations,
    inputs: DeltaInputs,
    conv: Array,
    cache: RecurrentCache | None,
    rows: RecurrentRows | PackedRows,
) -> tuple[Array, RecurrentCache | None]:
    """Run the convolution and the delta rule over a batch's rows.

    conv: [W, J, C] -> f32[T, J, G, V], and the new cache. Packed rows start from a zero state.
    """

    def on_shard(inputs: DeltaInputs, conv: Array, cache: Any, rows: Any) -> tuple[Array, Any]:
        convolved, cache = convolve_rows(ops, inputs.mixed, conv, cache, rows)
        tokens = _tokens(delta, ops, convolved, inputs)
        if isinstance(rows, PackedRows):
            unused = jnp.zeros((1, conv.shape[1], delta.group, delta.key_dim, delta.value_dim))
            nowhere = jnp.full_like(rows.start, NO_STATE)
            return ops.delta_spans(tokens, unused, Spans(*rows, nowhere, nowhere))[0], None
        out, states = ops.delta_spans(tokens, cache.states, _prompt_spans(rows))
        is_step = (rows.length == 1) & rows.is_decode
        at = index_if(is_step, rows.start)
        uses = StateRows(*index_if(is_step, jnp.stack([rows.read, rows.write, rows.snapshot])))
        new, states = ops.delta_step(take(tokens, at), states, uses)
        out, cache = put(out, at, new), cache._replace(states=states)
        return (out, cache) if rows.sees is None else _with_drafts(ops, tokens, out, cache, rows)

    heads = POOL_HEAD_AXIS
    return ops.on_shards(on_shard, (heads, heads, heads, None), heads)(inputs, conv, cache, rows)


def run_padded(
    delta: DeltaNet, ops: Operations, inputs: DeltaInputs, conv: Array, view: PaddedView
) -> Array:
    """`run_rows` for padded sequences, in a form that has a gradient."""
    tokens = _tokens(delta, ops, convolve_padded(ops, inputs.mixed, conv, view), inputs)
    out = ops.delta_padded(jax.tree.map(view.by_sequence, tokens), view.offsets)
    return out.reshape(tokens.values.shape)


def _tokens(delta: DeltaNet, ops: Operations, convolved: Array, inputs: DeltaInputs) -> DeltaTokens:
    """Split the convolution's result into unit queries, unit keys and values."""
    key_dim, mixed = delta.key_dim, ops.activate(convolved, function="silu")
    queries, keys, values = jnp.split(mixed, [key_dim, 2 * key_dim], axis=2)

    def with_length(x: Array, length: float) -> Array:
        scale = jnp.full(key_dim, length * key_dim**-0.5, jnp.float32)
        return ops.rms_norm(x, scale, eps=1e-6 / key_dim)

    queries, keys = with_length(queries, key_dim**-0.5), with_length(keys, 1)
    return DeltaTokens(queries, keys, values.reshape(*inputs.strength.shape, -1), *inputs[1:])


def _prompt_spans(rows: RecurrentRows) -> Spans:
    """Split each prompt row into a span up to its snapshot, if it has one, and a span after it."""
    is_prompt = (rows.length > 0) & ~rows.is_decode
    is_cut = is_prompt & (rows.snapshot != NO_STATE)
    cut, snapshot = jnp.where(is_cut, rows.snapshot_after, 0), index_if(is_cut, rows.snapshot)
    before = Spans(rows.start, cut, rows.read, snapshot)
    rest, read = jnp.where(is_prompt, rows.length - cut, 0), jnp.where(is_cut, snapshot, rows.read)
    after = Spans(rows.start + cut, rest, read, index_if(is_prompt, rows.write))
    return jax.tree.map(lambda *pair: jnp.stack(pair, axis=1).ravel(), before, after)


def _with_drafts(
    ops: Operations, tokens: DeltaTokens, out: Array, cache: RecurrentCache, rows: RecurrentRows
) -> tuple[Array, RecurrentCache]:
    """Add the draft rows' outputs to `out`, and leave their updates pending."""
    assert rows.sees is not None
    is_used, num_rows = (rows.length > 1) & rows.is_decode, len(rows.length)
    at_once, offsets = min(ops.draft_rows_at_once, num_rows), jnp.arange(min(rows.sees.shape))
    (order,) = jnp.nonzero(is_used, size=num_rows + at_once, fill_value=num_rows)

    def run_row(row: Array) -> tuple[Array, Any]:
        at = index_if(offsets < take(rows.length, row), rows.start[row] + offsets)
        sees, state = take(rows.sees, at)[:, : len(offsets)], take(cache.states, rows.read[row])
        return at, ops.delta_chunk(take(tokens, at), sees, state)

    def run_group(group: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
        members = lax.dynamic_slice_in_dim(order, group * at_once, at_once)
        return put(carry, *jax.vmap(run_row)(members))

    num_groups, (inputs, updates) = -(-is_used.sum() // at_once), cache.pending
    out, updates = lax.fori_loop(0, num_groups, run_group, (out, updates))
    return out, cache._replace(pending=(inputs, updates))
