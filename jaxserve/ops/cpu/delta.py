"""The gated delta rule as native kernels, with the contracts of its references."""

import jax.numpy as jnp
from jax import Array

from jaxserve.config import NO_STATE
from jaxserve.ops.cpu.library import call_kernel
from pallas_kernels.delta.reference import DeltaTokens, Spans, StateRows, Updates


def delta_spans_native(tokens: DeltaTokens, states: Array, spans: Spans) -> tuple[Array, Array]:
    return _run_spans(tokens, states, *spans, jnp.full_like(spans.write, NO_STATE))


def delta_step_native(tokens: DeltaTokens, states: Array, rows: StateRows) -> tuple[Array, Array]:
    start = jnp.arange(len(rows.write), dtype=jnp.int32)
    return _run_spans(tokens, states, start, (rows.write < len(states)).astype(jnp.int32), *rows)


def delta_padded_native(tokens: DeltaTokens, offsets: Array | None) -> Array:
    num_sequences, padded_len, *state_shape, value_dim = tokens.values.shape
    flat = DeltaTokens._make(field.reshape(-1, *field.shape[2:]) for field in tokens)
    unused = jnp.zeros((1, *state_shape, tokens.keys.shape[-1], value_dim), jnp.float32)
    start = jnp.arange(num_sequences, dtype=jnp.int32) * padded_len
    length, nowhere = jnp.full_like(start, padded_len), jnp.full_like(start, NO_STATE)
    if offsets is not None:
        flat = flat._replace(log_decay=_forgetting(flat.log_decay, offsets.ravel() == 0))
    out, _ = delta_spans_native(flat, unused, Spans(start, length, nowhere, nowhere))
    return out.reshape(tokens.values.shape)


def delta_chunk_native(tokens: DeltaTokens, sees: Array, state: Array) -> tuple[Array, Updates]:
    """The updates hold each token's decay, not a running sum, as `delta_fold_native` expects."""
    out, corrections = call_kernel("delta_tree", [tokens.values.shape] * 2, *tokens, sees, state)
    return out, Updates(tokens.keys, corrections, tokens.log_decay)


def delta_fold_native(state: Array, updates: Updates, count: Array) -> Array:
    unused = jnp.zeros(0, jnp.float32)
    inputs = unused, *updates, unused, count.astype(jnp.int32), state
    return call_kernel("delta_fold", [state.shape], *inputs)[0]


def _forgetting(log_decay: Array, is_first: Array) -> Array:
    """Decays that leave exactly nothing of the state at a document's first token."""
    return jnp.where(is_first[:, None, None], -jnp.inf, log_decay)


def _run_spans(tokens: DeltaTokens, states: Array, *columns: Array) -> tuple[Array, Array]:
    """`columns` are the fields of `Span` in delta.h."""
    inputs = *tokens, jnp.stack(columns, axis=1).astype(jnp.int32), states
    out, states = call_kernel("delta_spans", [tokens.values.shape], *inputs, in_place=6)
    return out, states
