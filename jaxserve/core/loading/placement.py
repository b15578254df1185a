"""Choose devices, dtype and kernels from the flags, and put weights there."""

import logging
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

import jax.numpy as jnp

from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.checkpoint.configs.vision import Vision
from jaxserve.checkpoint.opening import open_tensors
from jaxserve.checkpoint.quantisation.rounding import QuantisingTensors, rounds
from jaxserve.checkpoint.source import Source
from jaxserve.checkpoint.tensors import (
    DummyTensors,
    FiniteTensors,
    Named,
    SafetensorsFolder,
    Tensors,
)
from jaxserve.config import EngineConfig
from jaxserve.core.loading.capacity import free_bytes, room_beside
from jaxserve.core.loading.devices import choose_devices, memory_share
from jaxserve.core.loading.kv_replication import replicate_kv_heads
from jaxserve.core.loading.params import PendingParams, Storage
from jaxserve.core.runtime.compiling.compiler import Compiler
from jaxserve.errors import StartError
from jaxserve.models.vision import vision_weights
from jaxserve.models.weight_maps.weight import Weight
from jaxserve.ops.cpu import library
from jaxserve.ops.operations import Operations, choose_operations
from jaxserve.ops.quantised_matrix import Multiply
from jaxserve.ops.sharding import make_mesh

logger = logging.getLogger(__name__)


class Placement:
    """The devices, dtype, kernels and compiler of one engine."""

    def __init__(self, config: EngineConfig, *, checks_numbers: bool = False) -> None:
        """`checks_numbers` refuses weights that hold a NaN or an infinity."""
        self._checks_numbers = checks_numbers
        self.mesh = make_mesh(choose_devices(config))
        self.config, device = config, self.mesh.devices.flat[0]
        automatic = "bfloat16" if device.platform == "gpu" else "float32"
        self.dtype = jnp.dtype(automatic if config.dtype == "auto" else config.dtype)
        self._native: Future[bool] | None = None
        if device.platform == "cpu" and config.native_kernels and self.mesh.size == 1:
            # Building them takes seconds and rarely fails, so loading goes on as if it had worked.
            native = library.load_soon()
            is_settled = native.done() or not config.parallel_startup
            self._native = None if is_settled and not native.result() else native
        elif device.platform == "cpu":
            cause = "the native ones serve one device" if config.native_kernels else "as asked"
            logger.info("Using XLA's slower CPU kernels: %s", cause)
        self.compiler = Compiler(self.mesh, config, self._native)

    def replicate_kv_heads(self, arch: Architecture) -> Architecture:
        return replicate_kv_heads(arch, self.mesh.size)

    def operations(self, arch: Architecture) -> Operations:
        head_dims = {attention.attended_dim for attention in arch.attentions}
        ops = choose_operations(
            self.config, self.mesh, self.dtype, head_dims, arch.max_positions, bool(self._native)
        )
        if ops.has_invariant_kernels and arch.delta:
            raise StartError(
                "--batch-invariant: on a GPU, Gated DeltaNet's prefill rounds unlike its decoding"
            )
        return ops

    def tensors(self, source: Source, file_name: str | None = None) -> Tensors:
        """Open the model's tensors, or only those in `file_name`."""
        if self.config.load_format == "dummy":
            return DummyTensors()
        folder = source.weights_folder()
        tensors: Tensors = (
            SafetensorsFolder(folder, file_name) if file_name else open_tensors(folder)
        )
        return FiniteTensors(tensors) if self._checks_numbers else tensors

    def params(
        self,
        weights: Iterable[Weight],
        tensors: Tensors,
        arch: Architecture,
        vision: Vision | None = None,
        *,
        is_drafter: bool = False,
    ) -> PendingParams:
        weights = with_tower(weights, vision, tensors)
        if arch.quantisation and self.config.load_format == "dummy":
            logger.warning("Dummy weights are quantised only as --quantization says")
        if (kind := self.rounding(arch)) and not is_drafter:
            tensors = QuantisingTensors(tensors, kind)
        return PendingParams(weights, tensors, self.storage(arch))

    def rounding(self, arch: Architecture) -> str | None:
        """The format that this model's matrices are quantised to as they load, if any."""
        asked, is_dummy = self.config.quantization, self.config.load_format == "dummy"
        return asked if is_dummy or rounds(asked, arch.quantisation) else None

    def room_beside(self, weights: Any) -> int:
        """The bytes that the fullest device will have left. Replicas on a CPU share its memory."""
        config, device, most = self.config, self.mesh.local_devices[0], self.config.memory_bytes
        if device.platform == "cpu" and config.data_parallel_size > 1:
            most = (most or free_bytes(device)) // config.data_parallel_size
        room = room_beside(weights, self.mesh, memory_share(config), most)
        return min(self.compiler.hosts.gather(room))

    def storage(self, arch: Architecture) -> Storage:
        ops, asked = self.operations(arch), self.config.dtype
        return Storage(
            self.mesh,
            self.dtype,
            ops.matrix,
            is_compact=asked == "auto",
            multiply=Multiply(ops.matmul, ops.all_reduce),
            multiply_groups=ops.grouped_matmul,
            rounds_inputs=asked != "float32",
            multiplies_floats=ops.has_invariant_kernels,
        )


def with_tower(weights: Iterable[Weight], vision: Vision | None, tensors: Named) -> list[Weight]:
    """`weights`, and those of the vision tower, if any, whose paths start with "vision"."""
    return [*weights, *(vision_weights(vision, tensors) if vision else ())]
