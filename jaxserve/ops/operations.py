"""The table of operations: which kernel does each job, chosen once for a model and its devices."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

import pallas_kernels as kernels
from jaxserve.config import EngineConfig
from jaxserve.errors import StartError
from jaxserve.ops.cpu.calls import (
    packed_attention_native,
    paged_attention_native,
    rope_store_native,
    supports_head_size,
)
from jaxserve.ops.cpu.library import has_fast_bfloat16
from jaxserve.ops.lora import AddLowRank, add_low_rank_native, add_low_rank_xla
from jaxserve.ops.matrices import CoupledPanels, Dense, FloatMatrix, Panels, Transposed
from jaxserve.ops.sharding import split_on
from pallas_kernels.backends import MissingBackendError, choose_backend, load_kernel
from pallas_kernels.cutoff.reference import find_cutoff_xla
from pallas_kernels.delta.reference import delta_spans_xla
from pallas_kernels.limits import MAX_PAGED_HEAD_DIM
from pallas_kernels.matmul.reference import grouped_matmul_xla, quantised_matmul_xla
from pallas_kernels.norm.reference import add_norm_xla
from pallas_kernels.rope.reference import rope_store_xla

CHUNK_TOKENS = 16

# Equal arguments give the same object, so that equal tables share their compiled programs.
bind: Callable[..., Any] = functools.cache(functools.partial)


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
    add_norm: Callable[..., tuple[Array, Array]] = add_norm_xla
    rope_store: Callable[..., tuple[Array, Array]] = rope_store_xla
    delta_step: Callable[..., tuple[Array, Array]] = kernels.delta_step_xla
    delta_spans: Callable[..., tuple[Array, Array]] = delta_spans_xla
    find_cutoff: Callable[..., Array] = find_cutoff_xla
    quantised_matmul: Callable[..., Array] = quantised_matmul_xla
    grouped_matmul: Callable[..., Array] = grouped_matmul_xla
    add_low_rank: AddLowRank = add_low_rank_xla
    has_fp8_pool: bool = False
    chunk_tokens: int = CHUNK_TOKENS  # of the vocabulary, when its best tokens are selected
    is_row_by_row: bool = True  # a CPU would rather loop than pad, and a GPU the reverse
    rematerialises: bool = False  # the backward pass recomputes each layer, to save memory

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
        if self.mesh is None:
            return function

        def specs(axes: Any) -> Any:
            return tuple(map(split_on, axes)) if isinstance(axes, tuple) else split_on(axes)

        return jax.shard_map(
            function,
            mesh=self.mesh,
            in_specs=specs(inputs),
            out_specs=specs(outputs),
            check_vma=False,
        )


def choose_operations(
    config: EngineConfig,
    mesh: Mesh,
    dtype: np.dtype,
    head_dims: set[int],
    *,
    is_native: bool = False,
) -> Operations:
    """Choose each kernel. `is_native` says that the native CPU ones are loaded and allowed."""
    device, backend = mesh.devices.flat[0], config.attention_backend
    on_cpu = device.platform == "cpu"
    panels = CoupledPanels if dtype == jnp.bfloat16 and has_fast_bfloat16() else Panels
    table: dict[str, Any] = {
        "matrix": panels if is_native else Transposed if on_cpu else Dense,
        "add_low_rank": add_low_rank_native if is_native else add_low_rank_xla,
        "chunk_tokens": CHUNK_TOKENS if config.chunked_top_k else 1,
        "is_row_by_row": on_cpu,
        "has_fp8_pool": config.kv_cache_dtype == "fp8",
    }
    if gpu_kernels := choose_gpu_kernels(config, mesh):
        table |= _pallas_operations(config, gpu_kernels, device, dtype, max(head_dims, default=0))
    elif backend == "auto" and is_native and all(map(supports_head_size, head_dims)):
        table |= {
            "attention_name": "native",
            "attend": paged_attention_native,
            "attend_packed": packed_attention_native,
            "rope_store": rope_store_native,
        }
    return Operations(mesh, dtype, **table)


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
    names = ["delta_step", "delta_spans"]
    if config.fused_kernels:
        names += ["add_norm", "rope_store", "find_cutoff", "quantised_matmul", "grouped_matmul"]
    table = {name: load_kernel(name, backend) for name in names}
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
        "add_low_rank": add_low_rank_xla,
    }


def _attend_with_tile(
    backend: str, capability: str | None, queries: Array, *inputs: Any, **options: Any
) -> Array:
    """Paged attention with the prefill tile for this head size and compute capability, if any."""
    if capability:
        options["prefill_tile"] = load_kernel("prefill_tile", backend)(capability, queries.shape[2])
    return kernels.paged_attention(queries, *inputs, backend=backend, **options)
