"""The table of operations: which kernel does each job, chosen once for a model and its devices.

On a CPU, a token's results have the same bits in any batch. Each native kernel sums in one order,
which only the model and the token's position decide. XLA's reductions and fused multiply-adds vary
with the shapes around them, so a layer leaves XLA only to move values, or to add or multiply once.
Any other arithmetic must go through this table. On a GPU, --batch-invariant picks a table that
keeps the same promise.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

import pallas_kernels as kernels
from jaxserve.config import EngineConfig
from jaxserve.errors import StartError
from jaxserve.ops import invariant, references
from jaxserve.ops.cpu import calls, delta, rowwise, sampling
from jaxserve.ops.differentiable import delta_padded_xla, padded_attention_xla
from jaxserve.ops.lora import (
    AddLowRank,
    add_low_rank_in_order,
    add_low_rank_native,
    add_low_rank_xla,
)
from jaxserve.ops.matrices import (
    Dense,
    FloatMatrix,
    Transposed,
    native_matrix,
)
from jaxserve.ops.sharding import split_on
from pallas_kernels.backends import MissingBackendError, choose_backend, load_kernel
from pallas_kernels.cutoff.reference import find_cutoff_xla
from pallas_kernels.delta.reference import delta_chunk, delta_fold, delta_spans_xla
from pallas_kernels.limits import MAX_PAGED_HEAD_DIM
from pallas_kernels.matmul.reference import grouped_matmul_xla, quantised_matmul_xla
from pallas_kernels.norm.reference import add_norm_xla, rms_norm
from pallas_kernels.rope.reference import (
    rope_store_xla,
    rotate_queries,
    split_heads,
    store_latents_xla,
)
from pallas_kernels.sums import sum_rows

CHUNK_TOKENS = 16

# Equal arguments give the same object, so that equal tables share their compiled programs.
bind: Callable[..., Any] = functools.cache(functools.partial)

# The native kernels that work on each token alone.
NATIVE_ROWWISE: dict[str, Callable[..., Any]] = {
    "add_norm": rowwise.add_norm_native,
    "rms_norm": rowwise.rms_norm_native,
    "layer_norm": rowwise.layer_norm_native,
    "activate": rowwise.activate_native,
    "gated": rowwise.gated_native,
    "softmax": rowwise.softmax_native,
    "weighted_sum": rowwise.weighted_sum_native,
    "convolve": rowwise.convolve_native,
    "split_heads": rowwise.split_heads_native,
    "rotate_queries": rowwise.rotate_queries_native,
}


@dataclass(frozen=True)
class Operations:
    """The kernel for each operation. The defaults are the jax.numpy references.

    A kernel sees one device's part of its arrays, so call it through `on_shards`.
    """

    mesh: Any  # None in a caller's own program, where XLA shards as the arguments say
    dtype: np.dtype
    matrix: type[FloatMatrix]
    attention_name: str = "xla"  # for people to read
    gpu_kernels: str | None = None  # the Pallas backend, if one is used
    attend: Callable[..., Array] = kernels.paged_attention_xla
    attend_packed: Callable[..., Array] = kernels.packed_attention_xla
    attend_padded: Callable[..., Array] = padded_attention_xla
    add_norm: Callable[..., tuple[Array, Array]] = add_norm_xla
    rms_norm: Callable[..., Array] = rms_norm
    layer_norm: Callable[..., Array] = references.layer_norm_xla
    activate: Callable[..., Array] = references.activate_xla
    gated: Callable[..., Array] = references.gated_xla
    softmax: Callable[..., Array] = references.softmax_xla
    weighted_sum: Callable[..., Array] = references.weighted_sum_xla
    sum_rows: Callable[..., Array] = references.sum_rows_xla
    segment_sum: Callable[..., Array] = references.segment_sum_xla
    all_reduce: Callable[..., Array] = references.all_reduce_xla
    convolve: Callable[..., Array] = references.convolve_xla
    split_heads: Callable[..., tuple[Array, Array, Array]] = split_heads
    rotate_queries: Callable[..., Array] = rotate_queries
    rope_store: Callable[..., tuple[Array, Array]] = rope_store_xla
    store_latents: Callable[..., Array] = store_latents_xla
    delta_step: Callable[..., tuple[Array, Array]] = kernels.delta_step_xla
    delta_spans: Callable[..., tuple[Array, Array]] = delta_spans_xla
    delta_chunk: Callable[..., tuple[Array, Any]] = delta_chunk
    delta_fold: Callable[..., Array] = delta_fold
    delta_padded: Callable[..., Array] = delta_padded_xla
    best_token: Callable[..., tuple[Array, Array]] = references.best_token_xla
    draw_token: Callable[..., Array] = references.draw_token_xla
    find_cutoff: Callable[..., Array] = find_cutoff_xla
    matmul: Callable[..., Array] = quantised_matmul_xla  # of a KernelMatrix
    grouped_matmul: Callable[..., Array] = grouped_matmul_xla
    add_low_rank: AddLowRank = add_low_rank_xla
    has_fp8_pool: bool = False
    has_invariant_kernels: bool = False  # those of --batch-invariant on a GPU
    chunk_tokens: int = CHUNK_TOKENS  # of the vocabulary, when its best tokens are selected
    is_row_by_row: bool = True  # a CPU would rather loop than pad, and a GPU the reverse
    rematerialises: bool = False  # the backward pass recomputes each layer, to save memory

    @property
    def activation_dtype(self) -> DTypeLike:
        """The dtype of the values between matmuls. `dtype` is that of the weights and the KV."""
        return self.matrix.activation_dtype(self.dtype)

    @property
    def num_shards(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    @property
    def draft_rows_at_once(self) -> int:
        """How many rows of drafts a recurrent layer runs together."""
        return 1 if self.is_row_by_row else 16

    def on_shards(
        self, function: Callable[..., Any], inputs: Any = None, outputs: Any = None
    ) -> Any:
        """Wrap `function` so that each device runs it on its part of the arrays.

        `inputs` and `outputs` hold the axis that the mesh splits for each array, or None.
        """
        return _on_shards(self.mesh, function, inputs, outputs)


def _on_shards(mesh: Any, function: Callable[..., Any], inputs: Any, outputs: Any) -> Any:
    def specs(axes: Any) -> Any:
        return tuple(map(split_on, axes)) if isinstance(axes, tuple) else split_on(axes)

    if mesh is None:
        return function
    return jax.shard_map(
        function, mesh=mesh, in_specs=specs(inputs), out_specs=specs(outputs), check_vma=False
    )


def choose_operations(
    config: EngineConfig,
    mesh: Mesh,
    dtype: np.dtype,
    head_dims: set[int],
    max_positions: int,
    is_native: bool,
) -> Operations:
    """Choose each kernel. `is_native` says that the native CPU ones are loaded and allowed."""
    device = mesh.devices.flat[0]
    on_cpu = device.platform == "cpu"
    table: dict[str, Any] = {
        "matrix": Transposed if on_cpu else Dense,
        "chunk_tokens": CHUNK_TOKENS if config.chunked_top_k else 1,
        "is_row_by_row": on_cpu,
        "has_fp8_pool": config.kv_cache_dtype == "fp8",
    }
    if gpu_kernels := choose_gpu_kernels(config, mesh):
        table |= _pallas_operations(config, gpu_kernels, device, dtype, max(head_dims, default=0))
        if config.batch_invariant:
            table |= _invariant_operations(config, gpu_kernels, mesh, max_positions)
    elif config.batch_invariant and not (is_native and config.attention_backend == "auto"):
        raise StartError(
            "--batch-invariant cannot use XLA's kernels. It needs --attention-backend auto, "
            "and on a CPU one device and the native kernels"
        )
    elif is_native:
        table |= _native_operations(dtype, has_attention=config.attention_backend == "auto")
    return Operations(mesh, dtype, **table)


def _native_operations(dtype: np.dtype, *, has_attention: bool) -> dict[str, Any]:
    table = NATIVE_ROWWISE | {
        "matrix": native_matrix(dtype),
        "add_low_rank": add_low_rank_native,
        "segment_sum": invariant.segment_sum_in_order,
        "rope_store": calls.rope_store_native,
        "store_latents": calls.store_latents_native,
        "delta_step": delta.delta_step_native,
        "delta_spans": delta.delta_spans_native,
        "delta_chunk": delta.delta_chunk_native,
        "delta_fold": delta.delta_fold_native,
        "delta_padded": delta.delta_padded_native,
        "best_token": sampling.best_token_native,
        "draw_token": sampling.draw_token_native,
        "find_cutoff": sampling.find_cutoff_native,
    }
    if not has_attention:
        return table | {"attend": bind(_attend_in, dtype)}
    return table | {
        "attention_name": "native",
        "attend": calls.paged_attention_native,
        "attend_packed": calls.packed_attention_native,
        "attend_padded": bind(calls.padded_attention_native, pool_dtype=dtype),
    }


def _attend_in(dtype: np.dtype, queries: Array, *inputs: Any, **options: Any) -> Array:
    """XLA's paged attention, for queries that are wider than the pool."""
    return kernels.paged_attention_xla(queries.astype(dtype), *inputs, **options)


def installed_gpu_kernels(wanted: str) -> str:
    try:
        return choose_backend(wanted)
    except MissingBackendError as error:
        raise StartError(f"--gpu-kernels {wanted}: {error}") from error


def choose_gpu_kernels(config: EngineConfig, mesh: Mesh) -> str | None:
    """The Pallas backend to use, or None. One that JAX lacks is refused even if it is not used."""
    backend = installed_gpu_kernels(config.gpu_kernels)
    on_cpu = mesh.devices.flat[0].platform == "cpu"
    if config.attention_backend == "xla" or (config.attention_backend == "auto" and on_cpu):
        return None
    if backend == "mosaic" and on_cpu and mesh.size > 1:
        raise StartError("Mosaic's interpreter runs on one device; use --attention-backend xla")
    return backend


def _pallas_operations(
    config: EngineConfig, backend: str, device: Any, dtype: np.dtype, head_dim: int
) -> dict[str, Any]:
    """The fields of Operations for a Pallas backend.

    On a CPU the kernels are interpreted and all else is chosen as for an H100, so that tests cover
    it.
    """
    interpret = device.platform == "cpu"
    capability = "9.0" if interpret else str(getattr(device, "compute_capability", ""))
    remedy = "use --attention-backend xla"
    if head_dim > MAX_PAGED_HEAD_DIM:
        raise StartError(f"head_dim {head_dim} is over {MAX_PAGED_HEAD_DIM}; {remedy}")
    if capability.startswith(("6.", "7.")):
        raise StartError(f"the attention kernel needs an Ampere card or newer; {remedy}")
    table = {name: load_kernel(name, backend) for name in ("delta_step", "delta_spans")}
    if config.fused_kernels:
        names = "add_norm", "rope_store", "find_cutoff", "grouped_matmul"
        table |= {name: load_kernel(name, backend) for name in names}
        table["matmul"] = load_kernel("quantised_matmul", backend)
    has_large_tiles = config.large_prefill_tiles and dtype != jnp.float32  # no tensor cores for it
    card = capability if has_large_tiles else None
    table["attend"] = bind(_attend_with_tile, backend, card, fused_merge=config.fused_kernels)
    table["attend_packed"] = load_kernel("packed_attention", backend)
    return {
        **{name: bind(kernel, interpret=interpret) for name, kernel in table.items()},
        "attention_name": "pallas (interpreted)" if interpret else "pallas",
        "gpu_kernels": backend,
        "is_row_by_row": False,
        "matrix": Dense,
    }


def _invariant_operations(
    config: EngineConfig, backend: str, mesh: Mesh, max_positions: int
) -> dict[str, Any]:
    """The fields that --batch-invariant changes among those of a Pallas backend."""
    if not config.fused_kernels:
        raise StartError("--batch-invariant cannot go with --no-fused-kernels")
    interpret = mesh.devices.flat[0].platform == "cpu"
    matmul = bind(load_kernel("invariant_matmul", backend), interpret=interpret)
    options = {"interpret": interpret, "split_keys": invariant.split_keys_for(max_positions)}
    return {
        "has_invariant_kernels": True,
        "attend": bind(kernels.paged_attention, backend=backend, **options),
        "matmul": matmul,
        **{
            name: bind(load_kernel(name, backend), interpret=interpret, is_invariant=True)
            for name in ("grouped_matmul", "find_cutoff")
        },
        "add_low_rank": _add_low_rank_on(mesh, matmul),
        "rms_norm": invariant.rms_norm_in_order,
        "layer_norm": invariant.layer_norm_in_order,
        "softmax": invariant.softmax_in_order,
        "weighted_sum": invariant.weighted_sum_in_order,
        "sum_rows": sum_rows,
        "segment_sum": invariant.segment_sum_in_order,
        "all_reduce": invariant.all_reduce_in_order,
        "split_heads": invariant.split_heads_in_order,
        "rotate_queries": invariant.rotate_queries_in_order,
    }


@functools.cache
def _add_low_rank_on(mesh: Mesh, matmul: Callable[..., Array]) -> AddLowRank:
    return functools.partial(add_low_rank_in_order, _on_shards(mesh, matmul, None, None))


def _attend_with_tile(
    backend: str, capability: str | None, queries: Array, *inputs: Any, **options: Any
) -> Array:
    """Paged attention with the prefill tile for this head size and compute capability, if any."""
    if capability:
        options["prefill_tile"] = load_kernel("prefill_tile", backend)(capability, queries.shape[2])
    return kernels.paged_attention(queries, *inputs, backend=backend, **options)
