"""Attention over packed, unpadded rows as a Pallas (Triton) GPU kernel.

One program attends one tile of one row's queries, for one head. Scores never leave its registers.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from pallas_kernels.packed_rows import PackedRows, PackedTiles, check_packed, cut_packed
from pallas_kernels.softmax import Softmax
from pallas_kernels.triton_rules import MIN_DOT, check_block, check_head_size, dot, padded


class Launch(NamedTuple):
    tile_tokens: int
    block_keys: int
    num_warps: int


@functools.partial(jax.jit, static_argnames=("causal", "interpret", "block_keys"))
def packed_attention(
    queries: Array,
    keys: Array,
    values: Array,
    rows: PackedRows,
    *,
    causal: bool = False,
    interpret: bool = False,
    block_keys: int | None = None,
) -> Array:
    """Attend each row to itself, with scale D ** -0.5 and float32 sums, in memory linear in T.

    queries: [T, H, D]; keys, values: [T, J, D], of the same dtype -> [T, H, D]. Tokens that belong
    to no row come out as zeros. `interpret` runs the kernel as plain JAX, on any device.
    `block_keys`, a power of two from 16, is for tuning.
    """
    check_packed(queries, keys, values)
    check_head_size(queries.shape[2])
    launch = _launch(queries)
    if block_keys:
        check_block(block_keys)
        launch = launch._replace(block_keys=block_keys)
    tiles = cut_packed(rows, len(queries), launch.tile_tokens, causal)
    out = pl.pallas_call(
        functools.partial(_kernel, launch=launch, causal=causal),
        out_shape=jax.ShapeDtypeStruct(queries.shape, queries.dtype),
        grid=(len(tiles.num_tokens), queries.shape[1]),
        compiler_params=plt.CompilerParams(num_warps=launch.num_warps, num_stages=2),
        interpret=interpret,
        name="packed_attention",
    )(tiles, queries, keys, values)
    offset = jnp.arange(len(queries))[:, None] - rows.start
    in_a_row = ((offset >= 0) & (offset < rows.length)).any(axis=1)
    return jnp.where(in_a_row[:, None, None], out, 0)


def _launch(queries: Array) -> Launch:
    """Tile sizes that fit the registers and shared memory of every card from Ampere on."""
    width = padded(queries.shape[2])
    if queries.dtype == jnp.float32:  # no tensor cores, so operands live in registers
        return Launch(MIN_DOT, MIN_DOT, 8 if width <= 128 else 16)
    if width > 128:
        return Launch(64, 32, 8)
    return Launch(128, 64 if width <= 64 else 32, 8)


def _kernel(
    tile_refs: PackedTiles,
    queries_ref: Any,
    keys_ref: Any,
    values_ref: Any,
    out_ref: Any,
    *,
    launch: Launch,
    causal: bool,
) -> None:
    index, head = pl.program_id(0), pl.program_id(1)
    tile = PackedTiles(*(ref[index] for ref in tile_refs))
    _, num_heads, head_dim = queries_ref.shape
    kv_head = lax.div(head, num_heads // keys_ref.shape[1])

    @pl.when(tile.num_tokens > 0)
    def attend() -> None:
        line, dim = jnp.arange(launch.tile_tokens)[:, None], jnp.arange(padded(head_dim))[None]
        token, own = tile.first_token + line, (line < tile.num_tokens) & (dim < head_dim)
        queries = plt.load(queries_ref.at[token, head, dim], mask=own, other=0)

        def fold(block: Array, softmax: Softmax, *, at_edge: bool) -> Softmax:
            key = tile.first_key + block * launch.block_keys + jnp.arange(launch.block_keys)
            live = key < tile.end_key
            at, cells = (key[:, None], kv_head, dim), live[:, None] & (dim < head_dim)
            keys = plt.load(keys_ref.at[at], mask=cells, other=0)
            values = plt.load(values_ref.at[at], mask=cells, other=0)
            scores = dot(queries, keys.T) * head_dim**-0.5
            if at_edge:
                visible = live[None] & (key[None] <= token) if causal else live[None]
                scores = jnp.where(visible, scores, -jnp.inf)
            return softmax.with_block(scores, lambda weights: dot(weights, values))

        # Blocks before the edge are seen whole by every query, and skip the mask.
        seen_by_all = (tile.first_token if causal else tile.end_key) - tile.first_key
        edge = lax.div(seen_by_all, launch.block_keys)
        last = pl.cdiv(tile.end_key - tile.first_key, launch.block_keys)
        softmax = Softmax.empty(queries.shape)
        softmax = lax.fori_loop(0, edge, functools.partial(fold, at_edge=False), softmax)
        softmax = lax.fori_loop(edge, last, functools.partial(fold, at_edge=True), softmax)
        plt.store(out_ref.at[token, head, dim], softmax.result().astype(out_ref.dtype), mask=own)
