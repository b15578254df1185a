"""QK-norm, RoPE and the write to the KV pool as one Mosaic GPU kernel.

One program handles one token's heads for one KV head. A head is read in *segments*: the two halves
that rotate together, and whatever lies beyond them.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.fp8 import to_pool
from pallas_kernels.mosaic_rules import Target, load, repeated, spread, store
from pallas_kernels.rope.reference import HeadNorms, Rotation


@functools.partial(jax.jit, static_argnames=("group", "eps", "interpret"))
def rope_store(
    qkv: Array,
    norms: HeadNorms,
    rotation: Rotation,
    write_at: Array,
    pool: Array,
    *,
    group: int,
    eps: float,
    interpret: bool = False,
) -> tuple[Array, Array]:
    """`rope_store_xla` as a Mosaic GPU kernel."""
    num_tokens, num_kv_heads, _, head_dim = qkv.shape
    # Attention reads queries by KV head, so XLA cancels the transposition below with the one there.
    by_head = jax.ShapeDtypeStruct((num_kv_heads, num_tokens, group, head_dim), qkv.dtype)
    # Keys get a separate reference to the angles, or Mosaic would join two loads that need
    # different layouts.
    pool_ref, key_angles = jax.new_ref(pool), rotation[:2]
    outputs = Target.current(interpret).launch(
        functools.partial(_kernel, group=group, eps=eps),
        name="rope_store",
        grid=(num_tokens, num_kv_heads),
        out_type=(by_head,) if group else (),
    )(qkv, norms, rotation, key_angles, write_at, pool_ref)
    queries = outputs[0] if group else jnp.zeros(by_head.shape, qkv.dtype)
    queries = queries.swapaxes(0, 1).reshape(num_tokens, num_kv_heads * group, head_dim)
    return queries, jax.freeze(pool_ref)


def _kernel(
    token: Array,
    kv_head: Array,
    qkv_ref: Any,
    norm_refs: HeadNorms,
    rotation_refs: Rotation,
    key_angle_refs: Any,
    write_at_ref: Any,
    pool_ref: Any,
    queries_ref: Any = None,
    *,
    group: int,
    eps: float,
) -> None:
    *_, num_pages, page_tokens, head_dim = pool_ref.shape
    pairs = rotation_refs.cos.shape[1]
    bounds = [(0, pairs), (pairs, 2 * pairs), (2 * pairs, head_dim)]
    segments = [pl.ds(start, end - start) for start, end in bounds if start < end]

    def read(first: int, count: int, scale_ref: Any, angle_refs: Any = ()) -> list[Array]:
        """Norm and rotate `count` heads from `first` -> f32[count, n] for each segment."""
        layout = spread((count, math.gcd(pairs, head_dim)), warp_axis=0)

        def for_each_head(ref: Any) -> Array:
            row = load(ref, layout.reduce(0)).astype(jnp.float32)
            return repeated(row, (count, len(row)), 0, layout)

        refs = (qkv_ref.at[token, kv_head, pl.ds(first, count), each] for each in segments)
        parts = [load(ref, layout).astype(jnp.float32) for ref in refs]
        if scale_ref is not None:
            squares = functools.reduce(jnp.add, [(x * x).sum(axis=1) for x in parts])
            gain = lax.rsqrt(squares / head_dim + eps)
            parts = [
                x * repeated(gain, x.shape, 1, layout) * for_each_head(scale_ref.at[segment])
                for x, segment in zip(parts, segments, strict=True)
            ]
        if not angle_refs:
            return parts
        (low, high, *rest), (cos, sin) = parts, (for_each_head(r.at[token]) for r in angle_refs)
        return [low * cos - high * sin, high * cos + low * sin, *rest]

    # Every load comes before the first store, since no load can pass a store's barrier.
    at = write_at_ref[token]
    keys = read(group, 1, norm_refs.keys, key_angle_refs)
    values = read(group + 1, 1, norm_refs.values)
    if group:
        queries = read(0, group, norm_refs.queries, rotation_refs[:2])
        gain = 1 if rotation_refs.query_gain is None else rotation_refs.query_gain[token]
        for query, segment in zip(queries, segments, strict=True):
            store(queries_ref.at[kv_head, token, :, segment], query * gain)

    @pl.when(at < num_pages * page_tokens)
    def write() -> None:
        place = kv_head, lax.div(at, page_tokens), pl.ds(lax.rem(at, page_tokens), 1)
        for key, value, segment in zip(keys, values, segments, strict=True):
            is_finite = jnp.abs(value) < jnp.inf  # `store_tokens` gives the reason
            pair = jnp.where(is_finite, key, jnp.nan), jnp.where(is_finite, value, 0)
            for half, x in enumerate(pair):
                items = to_pool(x.astype(qkv_ref.dtype), pool_ref.dtype)
                store(pool_ref.at[half, *place, segment], items)
