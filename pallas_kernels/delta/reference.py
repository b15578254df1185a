"""The gated delta rule in jax.numpy, a token at a time and a chunk at a time.

Each value head has a float32 state S, [K, V]. A token decays it, corrects it towards its own value,
and reads it:

    S = exp(g) S;   u = beta (v - S^T k);   S = S + k u^T;   out = S^T q

Here J counts key heads and G the value heads that share one.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

CHUNK_TOKENS = 64
_einsum = functools.partial(jnp.einsum, precision="highest")


class DeltaTokens(NamedTuple):
    queries: Array  # f32[T, J, K]
    keys: Array  # f32[T, J, K]
    values: Array  # f32[T, J, G, V]
    log_decay: Array  # f32[T, J, G], g
    strength: Array  # f32[T, J, G], beta


class StateRows(NamedTuple):
    """Indices into the N states, i32[R]. Past the end, a read gives zeros and a write is dropped.

    A row that writes nowhere is padding. No row may read or write a state that another writes.
    """

    read: Array
    write: Array
    copy: Array  # gets the new state as well


class Spans(NamedTuple):
    """Runs of consecutive tokens, i32[S]. `read` and `write` index the states, as in StateRows.

    They run in order, so one may read the state that an earlier one wrote. A span of no tokens
    copies its state, and is padding if it also writes nowhere.
    """

    start: Array
    length: Array
    read: Array
    write: Array

    def compacted(self, num_states: int) -> tuple["Spans", Array]:
        """The spans with the padding moved last, and the number that are not padding."""
        is_used = (self.length > 0) | (self.write < num_states)
        (order,) = jnp.nonzero(is_used, size=len(is_used))
        return Spans(*jnp.stack(self)[:, order]), is_used.sum()

    def zero_others(self, out: Array) -> Array:
        """Zero the tokens of `out`, [T, J, G, V], that are in no span."""
        offset = jnp.arange(len(out))[:, None] - self.start
        is_in_span = ((offset >= 0) & (offset < self.length)).any(axis=1)
        return jnp.where(is_in_span[:, None, None, None], out, 0)


class Updates(NamedTuple):
    """What a chunk's tokens would do to the state that they started from."""

    keys: Array  # f32[T, J, K]
    corrections: Array  # f32[T, J, G, V], u
    log_decay: Array  # f32[T, J, G], summed from the chunk's start


@jax.jit
def delta_step_xla(tokens: DeltaTokens, states: Array, rows: StateRows) -> tuple[Array, Array]:
    """Apply one token to each row's state.

    states: f32[N, J, G, K, V] -> the outputs, f32[R, J, G, V], and the new states.

    Padding rows come out as zeros, and cost nothing.
    """
    is_live = rows.write < len(states)
    (live,) = jnp.nonzero(is_live, size=len(is_live))

    def step(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (out, states), row = carry, live[index]
        query, key, value, log_decay, strength = (field[row] for field in tokens)
        query, key = query[:, None, :, None], key[:, None, :, None]
        state = states.at[rows.read[row]].get(mode="fill", fill_value=0)
        state *= jnp.exp(log_decay)[..., None, None]
        correction = strength[..., None] * (value - (state * key).sum(axis=2))
        state += key * correction[:, :, None]
        for at in (rows.write, rows.copy):
            states = states.at[at[row]].set(state, mode="drop")
        return out.at[row].set((state * query).sum(axis=2)), states

    return lax.fori_loop(0, is_live.sum(), step, (jnp.zeros_like(tokens.values), states))


@jax.jit
def delta_spans_xla(tokens: DeltaTokens, states: Array, spans: Spans) -> tuple[Array, Array]:
    """Apply each span's tokens to its state, in order.

    states: f32[N, J, G, K, V] -> the outputs, f32[T, J, G, V], and the new states.

    Tokens that are in no span come out as zeros.
    """
    num_tokens = len(tokens.keys)
    line = jnp.arange(min(num_tokens, CHUNK_TOKENS))
    spans, num_spans = spans.compacted(len(states))

    def run_span(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        span, (out, flat) = Spans(*jnp.stack(spans, axis=1)[index]), carry

        def run_chunk(chunk: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (out, state), offset = carry, chunk * len(line)
            count = jnp.minimum(span.length - offset, len(line))
            at = jnp.where(line < count, span.start + offset + line, num_tokens)
            chosen = DeltaTokens(*(x.at[at].get(mode="fill", fill_value=0) for x in tokens))
            new, updates = delta_chunk(chosen, line[:, None] >= line, state)
            return out.at[at].set(new, mode="drop"), delta_fold(state, updates, count)

        state = flat.at[span.read].get(mode="fill", fill_value=0).reshape(states.shape[1:])
        out, state = lax.fori_loop(0, -(-span.length // len(line)), run_chunk, (out, state))
        return out, flat.at[span.write].set(state.ravel(), mode="drop")

    # Unless they are flat, XLA on a GPU transposes all the states to suit this loop.
    first = jnp.zeros_like(tokens.values), states.reshape(len(states), -1)
    out, flat = lax.fori_loop(0, num_spans, run_span, first)
    return out, flat.reshape(states.shape)


def delta_chunk(
    tokens: DeltaTokens, sees: Array, state: Array, continues: Array | None = None
) -> tuple[Array, Updates]:
    """Run many tokens at once from `state`, and leave their updates for `delta_fold`.

    state: f32[J, G, K, V] -> the outputs, f32[T, J, G, V], and the updates. sees: bool[T, T] says
    whether token s is token t or one of its ancestors. That is a lower triangle for a sequence, and
    part of one for a tree of drafts. Tokens for which `continues`, bool[T], is false start from a
    zero state.
    """
    # A zero weight would not keep a NaN from the tokens that do not see it.
    is_finite = jnp.isfinite(sum(field.reshape(len(sees), -1).sum(axis=1) for field in tokens))
    queries, keys, values, log_decay, strength = (
        jnp.moveaxis(jnp.where(jnp.isfinite(field), field, 0), 0, 1 if index < 2 else 2)
        for index, field in enumerate(tokens)
    )
    total = _einsum("ts,jgs->jgt", sees.astype(jnp.float32), log_decay)
    decay = jnp.exp(jnp.where(sees, total[..., None] - total[..., None, :], -jnp.inf))

    def recall(probes: Array) -> tuple[Array, Array]:
        """What the old state returns for `probes`, and the weight of each earlier correction."""
        old = _einsum("jtk,jgkv->jgtv", probes, state) * jnp.exp(total)[..., None]
        old = old if continues is None else jnp.where(continues[:, None], old, 0)
        return old, _einsum("jtk,jsk->jts", probes, keys)[:, None] * decay

    old, weights = recall(keys)
    unmix = _invert_unit_lower(strength[..., None] * weights)
    corrections = _einsum("jgts,jgsv->jgtv", unmix, strength[..., None] * (values - old))
    old, weights = recall(queries)
    out = jnp.moveaxis(old + _einsum("jgts,jgsv->jgtv", weights, corrections), 2, 0)
    out = jnp.where((sees & ~is_finite).any(axis=1)[:, None, None, None], jnp.nan, out)
    total = jnp.where(is_finite, total, jnp.nan)
    return out, Updates(tokens.keys, jnp.moveaxis(corrections, 2, 0), jnp.moveaxis(total, 2, 0))


def delta_fold(state: Array, updates: Updates, count: Array) -> Array:
    """The state after the first `count` updates, at least one, of consecutive tokens."""
    last = updates.log_decay[count - 1]
    is_kept = (jnp.arange(len(updates.keys)) < count)[:, None, None]
    decay = jnp.exp(jnp.where(is_kept, last - updates.log_decay, -jnp.inf))
    keys = jnp.where(is_kept, updates.keys, 0)
    added = _einsum("tjk,tjgv->jgkv", keys, updates.corrections * decay[..., None])
    return state * jnp.exp(last)[..., None, None] + added


def _invert_unit_lower(matrix: Array) -> Array:
    """The inverse of I + the part of [..., T, T] below the diagonal.

    Blocks along the diagonal double in size. A power series would be shorter, but its terms
    overflow when keys repeat.
    """
    line = jnp.arange(matrix.shape[-1])

    def joining(level: int) -> Array:
        block = line >> level
        return jnp.where((block[:, None] == block + 1) & (block % 2 == 0), matrix, 0)

    inverse = jnp.eye(len(line), dtype=matrix.dtype) - joining(0)
    for level in range(1, (len(line) - 1).bit_length()):
        inverse -= _einsum("...ab,...bc,...cd->...ad", inverse, joining(level), inverse)
    return inverse
