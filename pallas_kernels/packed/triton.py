"""Packed attention as a Triton kernel.

One program attends one tile of one row's queries, for one head. Scores never leave its registers.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from pallas_kernels.limits import check_block, check_head_size
from pallas_kernels.packed.rows import PackedRows, PackedTiles, check_packed, cut_packed
from pallas_kernels.softmax import Softmax
from pallas_kernels.triton_rules import MIN_DOT, dot, launch, padded


class TileShape(NamedTuple):
    tile_tokens: int
    block_keys: int
    num_warps: int


@functools.partial(jax.jit, static_argnames=("causal", "window", "interpret", "block_keys"))
def packed_attention(
    queries: Array,
    keys: Array,
    values: Array,
    rows: PackedRows,
    *,
    causal: bool = False,
    window: int | None = None,
    bias: Array | None = None,
    interpret: bool = False,
    block_keys: int | None = None,
) -> Array:
    """`packed_attention_xla` as a Triton kernel. `block_keys` is for tuning."""
    check_packed(queries, keys, values)
    check_head_size(queries.shape[2])
    shape = _tile_shape(queries)
    if block_keys:
        check_block(block_keys)
        shape = shape._replace(block_keys=block_keys)
    tiles = cut_packed(rows, len(queries), shape.tile_tokens, causal, window)
    out = launch(
        functools.partial(_kernel, shape=shape, causal=causal, window=window),
        out_shape=jax.ShapeDtypeStruct(queries.shape, queries.dtype),
        grid=(len(tiles.num_tokens), queries.shape[1]),
        num_warps=shape.num_warps,
        num_stages=2,
        interpret=interpret,
        name="packed_attention",
    )(tiles, queries, keys, values, bias)
    offset = jnp.arange(len(queries))[:, None] - rows.start
    in_a_row = ((offset >= 0) & (offset < rows.length)).any(axis=1)
    return jnp.where(in_a_row[:, None, None], out, 0)


def _tile_shape(queries: Array) -> TileShape:
    """Tile sizes that fit the registers and shared memory of every card from Ampere on."""
    width = padded(queries.shape[2])
    if queries.dtype == jnp.float32:  # no tensor cores, so operands live in registers
        return TileShape(MIN_DOT, MIN_DOT, 8 if width <= 128 else 16)
    if width > 128:
        return TileShape(64, 32, 8)
    return TileShape(128, 64 if width <= 64 else 32, 8)


def _kernel(
    tile_refs: PackedTiles,
    queries_ref: Any,
    keys_ref: Any,
    values_ref: Any,
    bias_ref: Any,
    out_ref: Any,
    *,
    shape: TileShape,
    causal: bool,
    window: int | None,
) -> None:
    index, head = pl.program_id(0), pl.program_id(1)
    tile = PackedTiles(*(ref[index] for ref in tile_refs))
    _, num_heads, head_dim = queries_ref.shape
    kv_head = lax.div(head, num_heads // keys_ref.shape[1])

    @pl.when(tile.num_tokens > 0)
    def attend() -> None:
        line, dim = jnp.arange(shape.tile_tokens)[:, None], jnp.arange(padded(head_dim))[None]
        token, is_query = tile.first_token + line, (line < tile.num_tokens) & (dim < head_dim)
        queries = plt.load(queries_ref.at[token, head, dim], mask=is_query, other=0)

        def fold(block: Array, softmax: Softmax, *, at_edge: bool) -> Softmax:
            key = tile.first_key + block * shape.block_keys + jnp.arange(shape.block_keys)
            live = key < tile.end_key
            at, cells = (key[:, None], kv_head, dim), live[:, None] & (dim < head_dim)
            keys = plt.load(keys_ref.at[at], mask=cells, other=0)
            values = plt.load(values_ref.at[at], mask=cells, other=0)
            scores = dot(queries, keys.T) * head_dim**-0.5
            after = key[None] - token
            if bias_ref is not None:
                column = jnp.clip(after + bias_ref.shape[1] // 2, 0, bias_ref.shape[1] - 1)
                scores += plt.load(bias_ref.at[head, column])
            if at_edge:
                visible = live[None] & (after <= 0) if causal else live[None]
                visible = visible & (abs(after) < window) if window else visible
                scores = jnp.where(visible, scores, -jnp.inf)
            return softmax.with_block(scores, lambda weights: dot(weights, values))

        # Blocks before the edge are seen whole by every query, and skip the mask.
        seen_by_all = (tile.first_token if causal else tile.end_key) - tile.first_key
        edge = lax.div(seen_by_all, shape.block_keys) * (not window)
        last = pl.cdiv(tile.end_key - tile.first_key, shape.block_keys)
        softmax = Softmax.empty(queries.shape)
        softmax = lax.fori_loop(0, edge, functools.partial(fold, at_edge=False), softmax)
        softmax = lax.fori_loop(edge, last, functools.partial(fold, at_edge=True), softmax)
        plt.store(
            out_ref.at[token, head, dim], softmax.result().astype(out_ref.dtype), mask=is_query
        )
