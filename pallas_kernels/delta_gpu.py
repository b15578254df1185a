"""One token of the gated delta rule as a Pallas (Triton) GPU kernel.

One program holds some columns of one head's state, which is read once and written once, in place.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from pallas_kernels.delta_rule import DeltaTokens, StateRows
from pallas_kernels.triton_rules import check_head_size, padded

BLOCK_COLUMNS = 32


@functools.partial(jax.jit, static_argnames="interpret")
def delta_step(
    tokens: DeltaTokens, states: Array, rows: StateRows, *, interpret: bool = False
) -> tuple[Array, Array]:
    """One token for each row. states: f32[N, J, G, K, V] -> f32[R, J, G, V], and the new states.

    Padding rows come out as zeros. `interpret` runs the kernel as plain JAX, on any device.
    """
    _, num_key_heads, group, key_dim, value_dim = states.shape
    check_head_size(key_dim)
    return pl.pallas_call(
        _kernel,
        out_shape=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (tokens.values, states)),
        grid=(len(rows.write), num_key_heads * group, pl.cdiv(value_dim, BLOCK_COLUMNS)),
        input_output_aliases={0: 1},
        compiler_params=plt.CompilerParams(num_warps=4, num_stages=1),
        interpret=interpret,
        name="delta_step",
    )(states, tokens, rows)


def _kernel(old_ref: Any, token_refs: Any, row_refs: Any, out_ref: Any, new_ref: Any) -> None:
    num_states, _, group, key_dim, value_dim = old_ref.shape
    row, value_head = pl.program_id(0), pl.program_id(1)
    key_head, member = lax.div(value_head, group), lax.rem(value_head, group)
    read, write, copy = (ref[row] for ref in row_refs)
    line = jnp.arange(padded(key_dim))
    column = pl.program_id(2) * BLOCK_COLUMNS + jnp.arange(BLOCK_COLUMNS)
    head, is_live, has_column = (row, key_head, member), write < num_states, column < value_dim
    cells = (line < key_dim)[:, None] & has_column[None] & is_live

    def block(ref: Any, index: Array) -> Any:
        return ref.at[index, key_head, member, line[:, None], column[None]]

    query, key = (
        plt.load(ref.at[row, key_head, line], mask=line < key_dim, other=0)[:, None]
        for ref in token_refs[:2]
    )
    value = plt.load(token_refs.values.at[*head, column], mask=has_column, other=0)
    state = plt.load(block(old_ref, read), mask=cells & (read < num_states), other=0)
    state *= jnp.exp(token_refs.log_decay[head])
    correction = token_refs.strength[head] * (value - (state * key).sum(axis=0))
    state += key * correction[None]
    out = jnp.where(is_live, (state * query).sum(axis=0), 0)
    plt.store(out_ref.at[*head, column], out, mask=has_column)
    for index in (write, copy):

        @pl.when(is_live & (index < num_states))
        def store(index: Array = index) -> None:
            plt.store(block(new_ref, index), state, mask=cells)
