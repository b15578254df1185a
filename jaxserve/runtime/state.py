"""What stays on the device between steps."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxserve.architectures.records import Architecture
from jaxserve.config import PAGE_TOKENS, Limits
from jaxserve.models.attention import POOL_HEAD_AXIS
from jaxserve.models.block_drafter import Model
from jaxserve.models.recurrence import cache_shapes
from jaxserve.request import Request, SamplingParams, StopPolicy, token_bits
from jaxserve.sampling.state import SamplerState
from jaxserve.sharding import shape_on


class ModelState(NamedTuple):
    pools: list[Any]  # for each layer its KV, [2, J, N, P, D], or its DeltaCache
    hidden: Array  # f32[max T, E], the last step's output; one shape, whatever that step's bucket


def pool_shapes(arch: Architecture, limits: Limits, dtype: DTypeLike) -> list[Any]:
    dims = (2, arch.num_kv_heads, limits.num_pages, PAGE_TOKENS, arch.head_dim)
    pools = [jax.ShapeDtypeStruct(dims, dtype)] * arch.num_layers
    if arch.delta:
        num_pending = limits.max_nodes if limits.max_drafts else 0
        for layer in arch.delta.layers:
            pools[layer] = cache_shapes(arch.delta, limits.num_states, num_pending, dtype)
    return pools


def model_state_shapes(model: Model, limits: Limits) -> ModelState:
    mesh, dtype = model.ops.mesh, model.ops.dtype
    pools = [pool for arch in model.stacks for pool in pool_shapes(arch, limits, dtype)]
    pools = jax.tree.map(lambda pool: shape_on(mesh, pool.shape, pool.dtype, POOL_HEAD_AXIS), pools)
    hidden = (limits.max_num_batched_tokens, model.arch.hidden_size)
    return ModelState(pools, shape_on(mesh, hidden, jnp.float32))


def slot_shapes(vocab_size: int, limits: Limits, mesh: Mesh) -> SamplerState:
    one = slot_contents(blank_request(vocab_size), [], vocab_size)
    return jax.tree.map(lambda f: shape_on(mesh, (limits.max_num_seqs, *f.shape), f.dtype), one)


def allocate(shapes: Any) -> Any:
    leaves, structure = jax.tree.flatten(shapes)
    return jax.tree.unflatten(structure, _zeros(tuple(leaves))())


@functools.lru_cache(16)
def _zeros(shapes: tuple[Any, ...]) -> Any:
    """One program for all, which fills them side by side."""

    def zeros() -> list[Array]:
        return [jnp.zeros(shape.shape, shape.dtype) for shape in shapes]

    return jax.jit(zeros, out_shardings=[shape.sharding for shape in shapes])


def blank_request(vocab_size: int) -> Request:
    no_ids = token_bits([], vocab_size)
    return Request([0], SamplingParams(temperature=0), StopPolicy(None, no_ids, no_ids), 1, (0, 0))


def slot_contents(request: Request, output_ids: list[int], vocab_size: int) -> SamplerState:
    """A request's slot, on the host. After a preemption it carries on from `output_ids`."""
    params, output_ids = request.params, [*request.earlier_ids, *output_ids]
    bias = np.zeros(vocab_size, np.float32)
    bias[list(params.logit_bias)] = np.clip(list(params.logit_bias.values()), -100, 100)
    fields: dict[str, Any] = {
        "temperature": np.float32(params.temperature),
        "top_k": np.int32(params.top_k if 0 < params.top_k < vocab_size else 0),
        "top_p": np.float32(params.top_p),
        "min_p": np.float32(params.min_p),
        "repetition_penalty": np.float32(params.repetition_penalty),
        "frequency_penalty": np.float32(params.frequency_penalty),
        "presence_penalty": np.float32(params.presence_penalty),
        "logit_bias": bias,
        "noise_key": np.array(request.noise_key, np.uint32),
        "min_tokens": np.int32(min(params.min_tokens, 2**31 - 1)),
        "max_tokens": np.int32(len(request.earlier_ids) + request.max_tokens),
        "eos_id": np.int32(-1 if request.stops.eos_id is None else request.stops.eos_id),
        "stop_bits": request.stops.stop_bits,
        "early_bits": request.stops.early_bits,
        "prompt_bits": token_bits(request.prompt_ids, vocab_size),
        "counts": np.bincount(np.array(output_ids, int), minlength=vocab_size).astype(np.int32),
        "num_output": np.int32(len(output_ids)),
        "last_token": np.int32(0),
        "is_done": np.False_,
    }
    return SamplerState(**fields)
