"""Views of a step for a layer: where its tokens' keys and values go, and which they attend to."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.checkpoint.configs.records import LayerSpec
from jaxserve.config import PAGE_TOKENS
from jaxserve.models.attention import Heads
from jaxserve.ops.operations import Operations
from pallas_kernels import PackedRows, PagedRows

POOL_HEAD_AXIS = 1  # of a layer's pool, [2, J, N, P, D], and of a recurrent layer's arrays


class CacheView(NamedTuple):
    """One layer's view of a step that uses the paged KV cache."""

    write_at: Array  # i32[T], page * P + offset; padding points past the end
    rows: PagedRows
    is_live: Array  # bool[T], false for padding
    recurrent: Any = None  # the RecurrentRows of a hybrid model
    first_seen: Array | None = None  # i32[T], the first key in each token's sliding window
    num_ahead: Array | None = None  # i32[T], the later tokens of its image that each one sees

    def attend(self, heads: Heads, pool: Array) -> tuple[Array, Array | None]:
        """Store the keys and values in the pool, unless it is another layer's, and attend to it."""
        spec, ops, heads = heads.spec, heads.ops, _with_kv_scales(heads)
        if spec.kv_layer is None:
            store = rope_store(ops, spec.group, heads.eps)
            queries, pool = store(heads.qkv, heads.norms, heads.rotation, self.write_at, pool)
        else:
            queries = heads.queries()

        def attend(queries: Array, pool: Array, view: CacheView, sinks: Array | None) -> Array:
            sight = {"first_seen": view.first_seen, "num_ahead": view.num_ahead}
            return ops.attend(queries, pool, view.rows, sinks=sinks, **sight)

        on_shards = ops.on_shards(attend, (1, POOL_HEAD_AXIS, None, 0), 1)
        attended = on_shards(queries, pool, self, heads.params.get("sinks"))
        if "v_scale" in heads.params:
            attended = (attended * heads.params["v_scale"][0]).astype(attended.dtype)
        return attended, pool if spec.kv_layer is None else None

    def attend_latents(
        self, ops: Operations, queries: Array, latents: Array, rank: int, pool: Array
    ) -> tuple[Array, Array]:
        """`attend` under MLA. queries: [T, H, D]; latents: [T, J, D] -> [T, H, rank]."""

        def attend(queries: Array, latents: Array, pool: Array, view: CacheView) -> Any:
            pool = ops.store_latents(pool, latents, view.write_at)
            options = {"first_seen": view.first_seen, "value_dim": rank}
            return ops.attend(queries, pool, view.rows, **options), pool

        on_shards = ops.on_shards(attend, (1, 1, POOL_HEAD_AXIS, None), (1, POOL_HEAD_AXIS))
        return on_shards(queries, latents, pool, self)


def rope_store(ops: Operations, group: int, eps: float) -> Callable[..., tuple[Array, Array]]:
    """`ops.rope_store`, sharded over the mesh. It takes (qkv, norms, rotation, write_at, pool)."""
    store = functools.partial(ops.rope_store, group=group, eps=eps)
    return ops.on_shards(store, (1, None, None, None, POOL_HEAD_AXIS), (1, POOL_HEAD_AXIS))


def _with_kv_scales(heads: Heads) -> Heads:
    """Divide keys and values by the checkpoint's scales, if it has any, for an fp8 pool.

    Queries and results are multiplied by the same scales, so no kernel needs to know of them.
    """
    params, group = heads.params, heads.spec.group
    qkv, norms, rotation = heads.qkv, heads.norms, heads.rotation
    for name, part, place in (("k_scale", "keys", group), ("v_scale", "values", group + 1)):
        if name not in params or heads.spec.kv_layer is not None:
            continue
        if (norm := getattr(norms, part)) is not None:
            norms = norms._replace(**{part: norm / params[name]})
        else:
            divisors = jnp.where(jnp.arange(qkv.shape[2]) == place, params[name], 1)
            qkv = (qkv / divisors[None, None, :, None]).astype(qkv.dtype)
    if "k_scale" in params:
        gain = jnp.ones(len(qkv)) if rotation.query_gain is None else rotation.query_gain
        rotation = rotation._replace(query_gain=gain * params["k_scale"])
    return heads._replace(qkv=qkv, norms=norms, rotation=rotation)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedView:
    """Whole prompts laid end to end, with no KV cache."""

    rows: PackedRows
    is_causal: bool = field(default=False, metadata={"static": True})

    @property
    def is_live(self) -> None:
        return None

    def without_padding(self, x: Array) -> Array:
        """x, [T, E], with zeros at the padding, which the native matmul then skips."""
        return jnp.where(jnp.arange(len(x))[:, None] < self.rows.length.sum(), x, 0)

    def attend(self, heads: Heads, pool: None) -> tuple[Array, None]:
        return self.attend_to(heads.ops, *heads.split(), window=heads.spec.window), None

    def attend_to(
        self,
        ops: Operations,
        queries: Array,
        keys: Array,
        values: Array,
        window: int | None = None,
        bias: Array | None = None,
    ) -> Array:
        """The arguments are those of `packed_attention_xla`."""
        axis = None if keys.shape[1] % ops.num_shards else 1  # a tower's heads may not divide

        def attend(bias: Array | None, *inputs: Any) -> Array:
            return ops.attend_packed(*inputs, causal=self.is_causal, window=window, bias=bias)

        on_shards = ops.on_shards(attend, (axis and 0, axis, axis, axis, None), axis)
        return on_shards(bias, queries, keys, values, self.rows)


class PaddedView(NamedTuple):
    """B rows, one after another, each padded at its end to the same length L.

    A row holds one document or several. There is no KV cache, and every operation on this view has
    a gradient.
    """

    is_real: Array  # bool[B, L]
    is_long: Array | None  # bool[T], for LongRoPE
    offsets: Array | None = (
        None  # i32[B, L], each token's place in its document, if rows are packed
    )

    @property
    def is_live(self) -> Array:
        return self.is_real.ravel()

    @property
    def positions(self) -> Array:
        if self.offsets is not None:
            return self.offsets.ravel()
        num_sequences, padded_len = self.is_real.shape
        return jnp.tile(jnp.arange(padded_len, dtype=jnp.int32), num_sequences)

    def by_sequence(self, array: Array) -> Array:
        """[T, ...] -> [B, L, ...]."""
        return array.reshape(*self.is_real.shape, *array.shape[1:])

    def of(self, layer: LayerSpec) -> "PaddedView":
        return self

    def attend(self, heads: Heads, pool: Any) -> tuple[Array, Any]:
        """The pool is a layer's keys and values, for any later layer that shares them."""
        queries, *pool = heads.split() if heads.spec.kv_layer is None else (heads.queries(), *pool)
        inputs = *map(self.by_sequence, (queries, *pool)), heads.params.get("sinks")
        return heads.ops.attend_padded(*inputs, self.offsets, window=heads.spec.window), pool

    def attend_latents(
        self, ops: Operations, queries: Array, latents: Array, rank: int, pool: None
    ) -> tuple[Array, None]:
        inputs = map(self.by_sequence, (queries, latents, latents))
        attended = ops.attend_padded(*inputs, None, self.offsets, window=None)
        return attended.reshape(queries.shape)[:, :, :rank], None


class StepView(NamedTuple):
    """A step as all layers see it. `of` derives one layer's CacheView.

    A hedge's token is stored `gap` places after its position in the sequence.
    """

    whole: CacheView
    windowed: CacheView | None  # on the pages of sliding layers, if those have separate pages
    positions: Array  # i32[T]
    fork: Array  # i32[T], the position from which the gap applies
    gap: Array  # i32[T]
    is_long: Array | None  # bool[T], for LongRoPE
    num_ahead: Array | None = None  # i32[T], how many tokens of its image follow each token

    def of(self, layer: LayerSpec) -> CacheView:
        if not (attention := layer.attention):
            return self.whole
        view, window = (
            self.windowed if attention.window and self.windowed else self.whole,
            attention.window,
        )
        if attention.sees_whole_images:
            view = view._replace(num_ahead=self.num_ahead)
        if not window or window >= view.rows.page_table.shape[1] * PAGE_TOKENS:
            return view
        first = self.positions + 1 - window
        return view._replace(first_seen=first + jnp.where(first < self.fork, 0, self.gap))
