"""The gated delta rule as Triton kernels.

A program holds some columns of one head's state in registers, and changes the states in place. A
prompt runs token by token in one launch, with the same arithmetic as a decode.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from pallas_kernels.delta.reference import DeltaTokens, Spans, StateRows
from pallas_kernels.limits import check_head_size
from pallas_kernels.triton_rules import launch, padded

STEP_COLUMNS = 32
SPAN_COLUMNS = 8  # for one warp, so that a token's sums wait at no barrier


@functools.partial(jax.jit, static_argnames="interpret")
def delta_step(
    tokens: DeltaTokens, states: Array, rows: StateRows, *, interpret: bool = False
) -> tuple[Array, Array]:
    """`delta_step_xla` as a Triton kernel."""
    _, num_key_heads, group, key_dim, value_dim = states.shape
    check_head_size(key_dim)
    return launch(
        _step_kernel,
        out_shape=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (tokens.values, states)),
        grid=(len(rows.write), num_key_heads * group, pl.cdiv(value_dim, STEP_COLUMNS)),
        input_output_aliases={0: 1},
        num_warps=4,
        interpret=interpret,
        name="delta_step",
    )(states, tokens, rows)


@functools.partial(jax.jit, static_argnames="interpret")
def delta_spans(
    tokens: DeltaTokens, states: Array, spans: Spans, *, interpret: bool = False
) -> tuple[Array, Array]:
    """`delta_spans_xla` as a Triton kernel."""
    _, num_key_heads, group, key_dim, value_dim = states.shape
    check_head_size(key_dim)
    used, num_spans = spans.compacted(len(states))
    out, states = launch(
        functools.partial(_spans_kernel, interpret=interpret),
        out_shape=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (tokens.values, states)),
        grid=(num_key_heads * group, pl.cdiv(value_dim, SPAN_COLUMNS)),
        input_output_aliases={0: 1},
        num_warps=max(padded(key_dim) // 128, 1),
        interpret=interpret,
        name="delta_spans",
    )(states, tokens, used, num_spans[None])
    return spans.zero_others(out), states


class _Part(NamedTuple):
    """The columns of one head's state that a program holds."""

    states_ref: Any
    key_head: Array
    member: Array
    line: Array  # i32[padded K]
    column: Array

    @classmethod
    def of(cls, states_ref: Any, value_head: Array, block: Array, width: int) -> "_Part":
        _, _, group, key_dim, _ = states_ref.shape
        heads = lax.div(value_head, group), lax.rem(value_head, group)
        return cls(
            states_ref, *heads, jnp.arange(padded(key_dim)), block * width + jnp.arange(width)
        )

    @property
    def has_line(self) -> Array:
        return self.line < self.states_ref.shape[3]

    @property
    def has_column(self) -> Array:
        return self.column < self.states_ref.shape[4]

    def _cells(self, index: Array) -> tuple[Any, Array]:
        at = index, self.key_head, self.member, self.line[:, None], self.column[None]
        is_there = index < self.states_ref.shape[0]
        return self.states_ref.at[at], self.has_line[:, None] & self.has_column[None] & is_there

    def load_state(self, index: Array) -> Array:
        ref, mask = self._cells(index)
        return plt.load(ref, mask=mask, other=0)

    def store_state(self, index: Array, state: Array) -> None:
        @pl.when(index < self.states_ref.shape[0])
        def store() -> None:
            ref, mask = self._cells(index)
            plt.store(ref, state, mask=mask)

    def load_token(self, refs: Any, token: Array) -> DeltaTokens:
        head = token, self.key_head, self.member
        query, key = (
            plt.load(ref.at[token, self.key_head, self.line], mask=self.has_line, other=0)
            for ref in refs[:2]
        )
        value = plt.load(refs.values.at[*head, self.column], mask=self.has_column, other=0)
        return DeltaTokens(query, key, value, refs.log_decay[head], refs.strength[head])

    def store_output(self, out_ref: Any, token: Array, out: Array) -> None:
        at = token, self.key_head, self.member, self.column
        plt.store(out_ref.at[at], out, mask=self.has_column)


def _advance(state: Array, token: DeltaTokens) -> tuple[Array, Array]:
    """Apply one token to the state. Return the new state and the token's output."""
    query, key = token.queries[:, None], token.keys[:, None]
    state *= jnp.exp(token.log_decay)
    correction = token.strength * (token.values - (state * key).sum(axis=0))
    state += key * correction[None]
    return state, (state * query).sum(axis=0)


def _step_kernel(_: Any, token_refs: Any, row_refs: Any, out_ref: Any, states_ref: Any) -> None:
    row, num_states = pl.program_id(0), states_ref.shape[0]
    part = _Part.of(states_ref, pl.program_id(1), pl.program_id(2), STEP_COLUMNS)
    read, write, copy = (ref[row] for ref in row_refs)
    is_live = write < num_states
    read, copy = (jnp.where(is_live, index, num_states) for index in (read, copy))
    state, out = _advance(part.load_state(read), part.load_token(token_refs, row))
    part.store_output(out_ref, row, jnp.where(is_live, out, 0))
    part.store_state(write, state)
    part.store_state(copy, state)


def _spans_kernel(
    _: Any,
    token_refs: DeltaTokens,
    span_refs: Spans,
    count_ref: Any,
    out_ref: Any,
    states_ref: Any,
    *,
    interpret: bool,
) -> None:
    part = _Part.of(states_ref, pl.program_id(0), pl.program_id(1), SPAN_COLUMNS)

    def load(token: Array) -> DeltaTokens:
        return part.load_token(token_refs, jnp.minimum(token, out_ref.shape[0] - 1))

    def run_token(token: Array, carry: tuple[Array, DeltaTokens]) -> tuple[Array, DeltaTokens]:
        following = load(token + 1)  # it arrives while this one is computed
        state, out = _advance(*carry)
        part.store_output(out_ref, token, out)
        return state, following

    @pl.loop(0, count_ref[0])
    def run_span(index: Array) -> None:
        start, length, read, write = (ref[index] for ref in span_refs)
        first = part.load_state(read), load(start)
        part.store_state(write, lax.fori_loop(start, start + length, run_token, first)[0])
        if not interpret:  # the next span may read this state, and on other threads
            plt.debug_barrier()
