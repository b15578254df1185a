"""The arrays that stay on the device between steps: their shapes, and their allocation."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxserve.checkpoint.configs.chain import ChainArchitecture
from jaxserve.checkpoint.configs.records import Architecture, Attention, LayerSpec
from jaxserve.config import PAGE_TOKENS, Limits
from jaxserve.core.runtime.hosts.replay import Hosts
from jaxserve.core.sampling.state import FLOAT_SETTINGS, SamplerState
from jaxserve.models.drafters.served import Model
from jaxserve.models.drafters.states import TargetStates
from jaxserve.models.recurrent import cache_shapes
from jaxserve.models.views import POOL_HEAD_AXIS
from jaxserve.ops.sharding import shape_on


class ModelState(NamedTuple):
    pools: list[Any]  # for each layer its KV, [1 or 2, J, N, P, D], its RecurrentCache, or None
    hidden: Array  # f32[max T, E], the last step's output; one shape, whatever that step's bucket
    adapter: Array | None = None  # i32[max T] with LoRA, the LoRA slot of each of those tokens
    target_states: TargetStates | None = None  # for a chain drafter
    routing: Array | None = None  # i32[max T, layers, K], the experts of those tokens


class SlotView(NamedTuple):
    """What the model reads of each slot."""

    last_token: Any  # i32[S]
    drafts: Any  # i32[S, C * K]
    length: Any  # i32[S]
    is_done: Any  # bool[S]
    page_tables: Any  # i32[S, M] for the whole pages, and then for any window pages


def pool_shapes(
    arch: Architecture, limits: Limits, dtype: DTypeLike, is_fp8: bool = False
) -> list[Any]:
    """The shape of each layer's KV pool or recurrent states.

    Recurrent states are never held in fp8. A layer that reads another's KV has None.
    """

    def shapes(layer: LayerSpec) -> Any:
        if not isinstance(mixer := layer.mixer, Attention):
            num_pending = limits.max_nodes if limits.max_drafts else 0
            return cache_shapes(mixer, limits.num_states, num_pending, dtype)
        if mixer.kv_layer is not None:
            return None
        num_pages = (limits.num_pages, limits.num_window_pages)[table_of(layer, limits)]
        dims = 1 if mixer.latent else 2, mixer.num_kv_heads, num_pages, PAGE_TOKENS, mixer.head_dim
        return jax.ShapeDtypeStruct(dims, jnp.uint8 if is_fp8 else dtype)

    return [*map(shapes, arch.layers)]


def table_of(layer: LayerSpec, limits: Limits) -> int:
    """The index of the page table that a layer uses: 0 for whole pages, 1 for window pages."""
    return int(bool(limits.sliding_window and layer.attention and layer.attention.window))


def drafting_limits(limits: Limits, arch: Architecture) -> Limits:
    """A drafter's limits, from the target's.

    All its KV lies in whole pages, and a hybrid drafter has two states for each slot.
    """
    num_states = 2 * limits.max_num_seqs if arch.is_recurrent else 0
    return replace(
        limits,
        max_drafts=0,
        num_chains=1,
        num_states=num_states,
        sliding_window=0,
        has_adapters=False,
    )


def model_state_shapes(model: Model, limits: Limits) -> ModelState:
    mesh, dtype, is_fp8 = model.ops.mesh, model.ops.dtype, model.ops.has_fp8_pool
    pools = pool_shapes(model.arch, limits, dtype, is_fp8)
    spec, states = model.drafter and model.drafter.spec, None
    if spec:
        arch = spec.layers
        pools += pool_shapes(arch, drafting_limits(limits, arch), dtype, is_fp8)
    pools = jax.tree.map(lambda pool: shape_on(mesh, pool.shape, pool.dtype, POOL_HEAD_AXIS), pools)
    hidden = (limits.max_num_batched_tokens, model.arch.hidden_size)
    adapter = shape_on(mesh, hidden[:1], jnp.int32) if limits.has_adapters else None
    if isinstance(spec, ChainArchitecture):
        dims = ((count, spec.state_width) for count in (limits.num_pages, limits.max_nodes))
        states = TargetStates._make(
            shape_on(mesh, each, model.ops.activation_dtype) for each in dims
        )
    routing = None
    if model.arch.expert_layers:
        routing = shape_on(mesh, (hidden[0], *model.arch.routing_shape), jnp.int32)
    return ModelState(pools, shape_on(mesh, hidden, jnp.float32), adapter, states, routing)


def slot_shapes(vocab_size: int, limits: Limits, mesh: Mesh) -> SamplerState:
    words, drafts = (-(-vocab_size // 32),), (limits.num_chains * limits.max_drafts,)
    kinds: dict[str, tuple[tuple[int, ...], DTypeLike]] = {
        **dict.fromkeys(FLOAT_SETTINGS, ((), jnp.float32)),
        **dict.fromkeys(["stop_bits", "early_bits", "prompt_bits"], (words, jnp.uint32)),
        "logit_bias": ((vocab_size,), jnp.float32),
        "counts": ((vocab_size,), jnp.int32),
        "noise_key": ((2,), jnp.uint32),
        "drafts": (drafts, jnp.int32),
        "is_done": ((), bool),
    }
    fields = (kinds.get(name, ((), jnp.int32)) for name in SamplerState._fields)
    return SamplerState._make(shape_on(mesh, (limits.max_num_seqs, *dims), t) for dims, t in fields)


def allocator(hosts: Hosts, shapes: Any) -> Callable[[], Any]:
    """A function that makes arrays of zeros for a tree of shapes with shardings."""
    leaves, structure = jax.tree.flatten(shapes)
    return hosts.share(lambda: jax.tree.unflatten(structure, _zeros(tuple(leaves))()))


@functools.lru_cache(16)
def _zeros(shapes: tuple[Any, ...]) -> Any:
    """One program that makes all the arrays, so that they are filled in parallel."""

    def zeros() -> list[Array]:
        return [jnp.zeros(shape.shape, shape.dtype) for shape in shapes]

    return jax.jit(zeros, out_shardings=[shape.sharding for shape in shapes])
