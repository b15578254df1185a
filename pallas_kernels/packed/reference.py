"""Packed attention in jax.numpy, which holds one block of scores at a time."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.packed.rows import PackedRows, PackedTiles, check_packed, cut_packed
from pallas_kernels.softmax import Softmax

TILE_TOKENS = 128
BLOCK_KEYS = 128


@functools.partial(jax.jit, static_argnames=("causal", "window"))
def packed_attention_xla(
    queries: Array,
    keys: Array,
    values: Array,
    rows: PackedRows,
    *,
    causal: bool = False,
    window: int | None = None,
    bias: Array | None = None,
) -> Array:
    """Attend each row to itself, with scale D ** -0.5 and float32 sums, in memory linear in T.

    queries: [T, H, D]; keys, values: [T, J, D], of the same dtype -> [T, H, D]. Tokens that belong
    to no row come out as zeros.

    A query sees only the keys that are fewer than `window` tokens away. bias: f32[H, 2 * R + 1] is
    added to the scores, by how far the key lies after the query, which is clipped to -R and R.
    """
    check_packed(queries, keys, values)
    num_tokens, num_kv_heads, head_dim = keys.shape
    tiles = cut_packed(rows, num_tokens, TILE_TOKENS, causal, window)
    grouped = queries.reshape(num_tokens, num_kv_heads, -1, head_dim)
    einsum = functools.partial(jnp.einsum, precision="highest")

    def read(array: Array, at: Array) -> Array:
        """Gather tokens -> f32[J, ..., tokens, D], with zeros for indices past the end."""
        picked = array.at[at].get(mode="fill", fill_value=0).astype(jnp.float32)
        return jnp.moveaxis(picked, 0, -2)

    def attend(index: Array, out: Array) -> Array:
        tile, line = PackedTiles(*jnp.stack(tiles, axis=1)[index]), jnp.arange(TILE_TOKENS)
        token = jnp.where(line < tile.num_tokens, tile.first_token + line, num_tokens)
        tile_queries = read(grouped, token) * head_dim**-0.5

        def fold(block: Array, softmax: Softmax) -> Softmax:
            key = tile.first_key + block * BLOCK_KEYS + jnp.arange(BLOCK_KEYS)
            live = key < tile.end_key
            at = jnp.where(live, key, num_tokens)  # a zero weight would not silence a NaN
            scores = einsum("jgtd,jkd->jgtk", tile_queries, read(keys, at))
            after = key - token[:, None]
            if bias is not None:
                column = jnp.clip(after + bias.shape[1] // 2, 0, bias.shape[1] - 1)
                scores += bias[:, column].reshape(scores.shape)
            is_seen = live & (after <= 0) if causal else live
            scores = jnp.where(
                is_seen & (abs(after) < window) if window else is_seen, scores, -jnp.inf
            )
            return softmax.with_block(
                scores, lambda weights: einsum("jgtk,jkd->jgtd", weights, read(values, at))
            )

        num_blocks = -((tile.first_key - tile.end_key) // BLOCK_KEYS)
        attended = lax.fori_loop(0, num_blocks, fold, Softmax.empty(tile_queries.shape)).result()
        return out.at[token].set(jnp.moveaxis(attended, 2, 0).astype(out.dtype), mode="drop")

    out = lax.fori_loop(0, jnp.count_nonzero(tiles.num_tokens), attend, jnp.zeros_like(grouped))
    return out.reshape(queries.shape)
