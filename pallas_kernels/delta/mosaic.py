"""The gated delta rule as Mosaic GPU kernels.

A program holds some columns of one head's state in registers, and changes the states in place. A
prompt runs token by token in one launch, with the same arithmetic as a decode.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.delta.reference import DeltaTokens, Spans, StateRows
from pallas_kernels.limits import check_head_size
from pallas_kernels.mosaic_rules import Target, filled, load, repeated, spread, store

STEP_COLUMNS, SPAN_COLUMNS = 32, 16


@functools.partial(jax.jit, static_argnames="interpret")
def delta_step(
    tokens: DeltaTokens, states: Array, rows: StateRows, *, interpret: bool = False
) -> tuple[Array, Array]:
    """`delta_step_xla` as a Mosaic GPU kernel."""
    _, num_key_heads, group, key_dim, value_dim = states.shape
    check_head_size(key_dim)
    width, states_ref = math.gcd(value_dim, STEP_COLUMNS), jax.new_ref(states)
    out = Target.current(interpret).launch(
        functools.partial(_step_kernel, width=width),
        name="delta_step",
        grid=(len(rows.write), num_key_heads * group, value_dim // width),
        out_type=jax.ShapeDtypeStruct(tokens.values.shape, jnp.float32),
    )(tokens, rows, states_ref)
    return jnp.where((rows.write < len(states))[:, None, None, None], out, 0), jax.freeze(
        states_ref
    )


@functools.partial(jax.jit, static_argnames="interpret")
def delta_spans(
    tokens: DeltaTokens, states: Array, spans: Spans, *, interpret: bool = False
) -> tuple[Array, Array]:
    """`delta_spans_xla` as a Mosaic GPU kernel."""
    _, num_key_heads, group, key_dim, value_dim = states.shape
    check_head_size(key_dim)
    width, states_ref = math.gcd(value_dim, SPAN_COLUMNS), jax.new_ref(states)
    used, num_spans = spans.compacted(len(states))
    out = Target.current(interpret).launch(
        functools.partial(_spans_kernel, width=width),
        name="delta_spans",
        grid=(num_key_heads * group, value_dim // width),
        out_type=jax.ShapeDtypeStruct(tokens.values.shape, jnp.float32),
    )(tokens, used, num_spans[None], states_ref)
    return spans.zero_others(out), jax.freeze(states_ref)


class _Part(NamedTuple):
    """The columns of one head's state that a program holds."""

    states_ref: Any
    key_head: Array
    member: Array
    columns: Any
    layout: Any

    @classmethod
    def of(cls, states_ref: Any, head: Array, block: Array, width: int, layout: Any) -> "_Part":
        group = states_ref.shape[2]
        columns = pl.ds(block * width, width)
        return cls(states_ref, lax.div(head, group), lax.rem(head, group), columns, layout)

    def _state_ref(self, index: Array) -> Any:
        return self.states_ref.at[index, self.key_head, self.member, :, self.columns]

    def load_state(self, index: Array) -> Array:
        shape = self.states_ref.shape[3], self.columns.size
        return lax.cond(
            index < self.states_ref.shape[0],
            lambda: load(self._state_ref(index), self.layout),
            lambda: filled(shape, 0, self.layout),
        )

    def store_state(self, index: Array, state: Array) -> None:
        pl.when(index < self.states_ref.shape[0])(lambda: store(self._state_ref(index), state))

    def load_token(self, refs: DeltaTokens, token: Array) -> DeltaTokens:
        head = token, self.key_head, self.member
        query, key = (load(ref.at[token, self.key_head], self.layout.reduce(1)) for ref in refs[:2])
        value = load(refs.values.at[*head, self.columns], self.layout.reduce(0))
        return DeltaTokens(query, key, value, refs.log_decay[head], refs.strength[head])

    def advance(self, state: Array, token: DeltaTokens, out_ref: Any, at: Array) -> Array:
        """Apply one token to the state and return the new state. Its output is stored at `at`."""
        query, key = (repeated(x, state.shape, 1, self.layout) for x in token[:2])
        state *= jnp.exp(token.log_decay)
        correction = token.strength * (token.values - (state * key).sum(axis=0))
        state += key * repeated(correction, state.shape, 0, self.layout)
        store(out_ref.at[at, self.key_head, self.member, self.columns], (state * query).sum(axis=0))
        return state


def _step_kernel(
    row: Array,
    head: Array,
    block: Array,
    token_refs: DeltaTokens,
    row_refs: StateRows,
    states_ref: Any,
    out_ref: Any,
    *,
    width: int,
) -> None:
    part = _Part.of(states_ref, head, block, width, spread((states_ref.shape[3], width)))
    write = row_refs.write[row]

    @pl.when(write < states_ref.shape[0])
    def step() -> None:
        token, copy = part.load_token(token_refs, row), row_refs.copy[row]
        state = part.advance(part.load_state(row_refs.read[row]), token, out_ref, row)
        part.store_state(write, state)
        part.store_state(copy, state)


def _spans_kernel(
    head: Array,
    block: Array,
    token_refs: DeltaTokens,
    span_refs: Spans,
    count_ref: Any,
    states_ref: Any,
    out_ref: Any,
    *,
    width: int,
) -> None:
    layout = spread((states_ref.shape[3], width), max_vector=2, warp_axis=1)
    part = _Part.of(states_ref, head, block, width, layout)

    def load_token(token: Array) -> DeltaTokens:
        return part.load_token(token_refs, jnp.minimum(token, out_ref.shape[0] - 1))

    def run_token(token: Array, carry: tuple[Array, DeltaTokens]) -> tuple[Array, DeltaTokens]:
        following = load_token(token + 1)  # it arrives while this one is computed
        return part.advance(*carry, out_ref, token), following

    @pl.loop(0, count_ref[0])
    def run_span(index: Array) -> None:
        start, length, read, write = (ref[index] for ref in span_refs)
        first = part.load_state(read), load_token(start)
        part.store_state(write, lax.fori_loop(start, start + length, run_token, first)[0])
