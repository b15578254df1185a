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
from jaxserve.cpu_kernels.calls import (
    has_head_size,
    packed_attention_native,
    paged_attention_native,
    rope_store_native,
)
from jaxserve.cpu_kernels.library import has_fast_bfloat16
from jaxserve.errors import StartError
from jaxserve.models.linear import CoupledPanels, Dense, FloatMatrix, Panels, Transposed
from jaxserve.models.low_rank import AddLowRank, add_low_rank_native, add_low_rank_xla
from jaxserve.sharding import split_on
from pallas_kernels.cutoff import find_cutoff, find_cutoff_xla
from pallas_kernels.grouped import grouped_matmul, grouped_matmul_xla
from pallas_kernels.norm import add_norm, add_norm_xla
from pallas_kernels.prefill_gpu import prefill_tile
from pallas_kernels.quantised import quantised_matmul_xla
from pallas_kernels.quantised_gpu import quantised_matmul
from pallas_kernels.rope_gpu import rope_store
from pallas_kernels.rope_xla import rope_store_xla
from pallas_kernels.triton_rules import MAX_PAGED_HEAD_DIM

CHUNK_TOKENS = 16

# Equal arguments give the same object, so that equal tables share their compiled programs.
bind: Callable[..., Any] = functools.cache(functools.partial)


@dataclass(frozen=True)
class Operations:
    """The defaults are the plain twins. Kernels see one device's part, so call them `on_shards`."""

    mesh: Any  # None in a caller's own program, where XLA shards as the arguments say
    dtype: np.dtype
    matrix: type[FloatMatrix]
    attention_name: str = "xla"  # for people to read
    attend: Callable[..., Array] = kernels.paged_attention_xla
    attend_packed: Callable[..., Array] = kernels.packed_attention_xla
    add_norm: Callable[..., tuple[Array, Array]] = add_norm_xla
    rope_store: Callable[..., tuple[Array, Array]] = rope_store_xla
    delta_step: Callable[..., tuple[Array, Array]] = kernels.delta_step_xla
    find_cutoff: Callable[..., Array] = find_cutoff_xla
    quantised_matmul: Callable[..., Array] = quantised_matmul_xla
    grouped_matmul: Callable[..., Array] = grouped_matmul_xla
    add_low_rank: AddLowRank = add_low_rank_xla
    has_fp8_pool: bool = False
    chunk_tokens: int = CHUNK_TOKENS  # of the vocabulary, when its best tokens are selected
    is_row_by_row: bool = True  # a CPU would rather loop than pad, and a GPU the reverse
    rematerialises: bool = False  # a gradient runs each layer again, to keep less

    @property
    def num_shards(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    @property
    def draft_rows_at_once(self) -> int:
        """In a recurrent layer."""
        return 1 if self.is_row_by_row else 16

    def on_shards(
        self, function: Callable[..., Any], inputs: Any = None, outputs: Any = None
    ) -> Any:
        """`inputs` and `outputs` hold the axis that the mesh splits for each, or None."""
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
    """`is_native` says that the native CPU kernels are loaded, and may be used."""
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
    if backend == "pallas" or (backend == "auto" and not on_cpu):
        table |= _pallas(config, device, dtype, max(head_dims, default=0))
    elif backend == "auto" and is_native and all(map(has_head_size, head_dims)):
        table |= {
            "attention_name": "native",
            "attend": paged_attention_native,
            "attend_packed": packed_attention_native,
            "rope_store": rope_store_native,
        }
    return Operations(mesh, dtype, **table)


def _pallas(config: EngineConfig, device: Any, dtype: np.dtype, head_dim: int) -> dict[str, Any]:
    """On a CPU the kernels are interpreted, and all else is as on an H100, so that it is tested."""
    interpret = device.platform == "cpu"
    capability = "9.0" if interpret else str(getattr(device, "compute_capability", ""))
    remedy = "use --attention-backend xla"
    if head_dim > MAX_PAGED_HEAD_DIM:
        raise StartError(f"head_dim {head_dim} is over {MAX_PAGED_HEAD_DIM}; {remedy}")
    if capability.startswith(("6.", "7.")):
        raise StartError(f"the attention kernel needs an Ampere card or newer; {remedy}")
    has_large_tiles = config.large_prefill_tiles and dtype != jnp.float32  # no tensor cores for it
    table = {
        "attend": bind(
            _attend_on, capability if has_large_tiles else None, fused_merge=config.fused_kernels
        ),
        "attend_packed": kernels.packed_attention,
        "delta_step": kernels.delta_step,
    }
    if config.fused_kernels:
        table |= {"add_norm": add_norm, "rope_store": rope_store, "find_cutoff": find_cutoff}
        table |= {"quantised_matmul": quantised_matmul, "grouped_matmul": grouped_matmul}
    return {
        **{name: bind(kernel, interpret=interpret) for name, kernel in table.items()},
        "attention_name": "pallas (interpreted)" if interpret else "pallas",
        "is_row_by_row": False,
        "matrix": Dense,
        "add_low_rank": add_low_rank_xla,
    }


def _attend_on(capability: str | None, queries: Array, *inputs: Any, **options: Any) -> Array:
    """With the prefill tile for that card, if one is named, and for this layer's head size."""
    tile = prefill_tile(capability, queries.shape[2]) if capability else None
    return kernels.paged_attention(queries, *inputs, prefill_tile=tile, **options)
