"""QK-norm, RoPE and the write to the KV pool as one Triton kernel.

One program handles one token's heads for one KV head. A head is read in *segments*: the two halves
that rotate together, and whatever lies beyond them.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from pallas_kernels.fp8 import to_pool
from pallas_kernels.rope.reference import HeadNorms, Rotation
from pallas_kernels.triton_rules import launch, padded, warps_for


class _Segment(NamedTuple):
    dim: Array  # i32[1, padded length], into a head
    is_used: Array

    @classmethod
    def of(cls, start: int, end: int) -> "_Segment":
        dim = start + jnp.arange(padded(end - start))[None]
        return cls(dim, dim < end)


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
    """`rope_store_xla` as a Triton kernel."""
    num_tokens, num_kv_heads, _, head_dim = qkv.shape
    shape = (num_tokens, num_kv_heads * group, head_dim)
    num_warps = warps_for(pl.next_power_of_2(group + 2) * padded(head_dim))
    pool, queries = launch(
        functools.partial(_kernel, group=group, eps=eps),
        out_shape=(
            jax.ShapeDtypeStruct(pool.shape, pool.dtype),
            jax.ShapeDtypeStruct(shape, qkv.dtype) if group else None,
        ),
        grid=(num_tokens, num_kv_heads),
        input_output_aliases={0: 0},
        num_warps=num_warps,
        interpret=interpret,
        name="rope_store",
    )(pool, qkv, norms, rotation, write_at)
    return queries if group else jnp.zeros(shape, qkv.dtype), pool


def _kernel(
    _: Any,
    qkv_ref: Any,
    norm_refs: HeadNorms,
    rotation_refs: Rotation,
    write_at_ref: Any,
    pool_ref: Any,
    queries_ref: Any,
    *,
    group: int,
    eps: float,
) -> None:
    token, kv_head = pl.program_id(0), pl.program_id(1)
    *_, num_pages, page_tokens, head_dim = pool_ref.shape
    pairs = rotation_refs[0].shape[1]
    bounds = [(0, pairs), (pairs, 2 * pairs), (2 * pairs, head_dim)]
    segments = [_Segment.of(start, end) for start, end in bounds if start < end]
    cos, sin = (_load(ref, (token,), segments[0]) for ref in rotation_refs[:2])

    def read(part: Any, is_live: Any = True) -> list[Array]:
        return [_load(qkv_ref, (token, kv_head, part), each, is_live) for each in segments]

    def normed(head: list[Array], scale_ref: Any) -> list[Array]:
        if scale_ref is None:
            return head
        norm = jnp.sqrt(sum((x * x).sum(axis=1, keepdims=True) for x in head) / head_dim + eps)
        return [x / norm * _load(scale_ref, (), s) for x, s in zip(head, segments, strict=True)]

    def turned(head: list[Array], scale_ref: Any) -> list[Array]:
        first, second, *rest = normed(head, scale_ref)
        return [first * cos - second * sin, second * cos + first * sin, *rest]

    if group:
        line = jnp.arange(pl.next_power_of_2(group))[:, None]
        queries = turned(read(line, line < group), norm_refs.queries)
        if (gain_ref := rotation_refs.query_gain) is not None:
            queries = [query * gain_ref[token] for query in queries]
        for query, segment in zip(queries, segments, strict=True):
            _store(queries_ref, (token, kv_head * group + line), segment, query, line < group)

    at = write_at_ref[token]

    @pl.when(at < num_pages * page_tokens)
    def store() -> None:
        place = kv_head, lax.div(at, page_tokens), lax.rem(at, page_tokens)
        keys, values = (
            turned(read(group), norm_refs.keys),
            normed(read(group + 1), norm_refs.values),
        )
        for key, value, segment in zip(keys, values, segments, strict=True):
            is_finite = jnp.abs(value) < jnp.inf  # `store_tokens` gives the reason
            pair = jnp.where(is_finite, key, jnp.nan), jnp.where(is_finite, value, 0)
            for half, x in enumerate(pair):
                items = to_pool(x.astype(qkv_ref.dtype), pool_ref.dtype)
                _store(pool_ref, (half, *place), segment, items)


def _load(ref: Any, index: tuple[Any, ...], segment: _Segment, is_live: Any = True) -> Array:
    cells = ref.at[*index, segment.dim]
    return plt.load(cells, mask=segment.is_used & is_live, other=0).astype(jnp.float32)


def _store(
    ref: Any, index: tuple[Any, ...], segment: _Segment, x: Array, is_live: Any = True
) -> None:
    plt.store(ref.at[*index, segment.dim], x.astype(ref.dtype), mask=segment.is_used & is_live)
