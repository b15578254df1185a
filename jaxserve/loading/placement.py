"""Choose devices, dtype and kernels from the flags, and put weights there."""

import contextlib
import logging
import os
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

import jax
import jax.numpy as jnp

from jaxserve.architectures.records import Architecture
from jaxserve.architectures.vision import Vision
from jaxserve.config import EngineConfig
from jaxserve.cpu_kernels import library
from jaxserve.errors import StartError
from jaxserve.loading.kv_replication import replicate_kv_heads
from jaxserve.loading.params import PendingParams
from jaxserve.loading.storage import Storage
from jaxserve.models.operations import Operations, choose_operations
from jaxserve.models.vision import vision_weights
from jaxserve.models.weight_map import find_prefix
from jaxserve.models.weights import Weight
from jaxserve.runtime.compiler import Compiler
from jaxserve.runtime.warmup import enable_compile_cache
from jaxserve.sharding import make_mesh
from jaxserve.weights.opening import open_tensors
from jaxserve.weights.quantising import QuantisingTensors
from jaxserve.weights.source import Source
from jaxserve.weights.tensors import DummyTensors, FiniteTensors, SafetensorsFolder, Tensors

logger = logging.getLogger(__name__)


class Placement:
    def __init__(self, config: EngineConfig, *, checks_numbers: bool = False) -> None:
        """`checks_numbers` refuses weights that hold a NaN or an infinity."""
        self._checks_numbers = checks_numbers
        enable_compile_cache()
        # JAX reads this when it first touches a GPU.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(config.gpu_memory_utilization))
        self.mesh = make_mesh(_devices(config.tensor_parallel_size))
        self._config, device = config, self.mesh.devices.flat[0]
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
        head_dims = {attention.head_dim for attention in arch.attentions}
        return choose_operations(
            self._config, self.mesh, self.dtype, head_dims, is_native=bool(self._native)
        )

    def tensors(self, source: Source, file_name: str | None = None) -> Tensors:
        """The model's, or else those of the file that is named."""
        if self._config.load_format == "dummy":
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
        """A tower goes under "vision"."""
        prefix = find_prefix(tensors, "visual.", "model.visual.")
        weights = [*weights, *(vision_weights(vision, prefix) if vision else ())]
        if arch.quantisation and self._config.load_format == "dummy":
            logger.warning("Dummy weights are quantised only as --quantization says")
        if self._config.quantization and not is_drafter:
            tensors = QuantisingTensors(tensors, self._config.quantization)
        ops, asked = self.operations(arch), self._config.dtype
        storage = Storage(
            self.mesh,
            self.dtype,
            ops.matrix,
            is_compact=asked == "auto",
            multiply=ops.quantised_matmul,
            multiply_groups=ops.grouped_matmul,
            rounds_inputs=asked != "float32",
        )
        return PendingParams(weights, tensors, storage)


def _devices(count: int) -> list[Any]:
    if count > 1 and jax.config.values["jax_num_cpu_devices"] < 0:
        with contextlib.suppress(RuntimeError):  # JAX has started already
            jax.config.update("jax_num_cpu_devices", count)
    devices = jax.local_devices()
    if len(devices) < count:
        remedy = f"; set JAX_NUM_CPU_DEVICES={count}" if devices[0].platform == "cpu" else ""
        raise StartError(
            f"--tensor-parallel-size {count} is over the {len(devices)} that JAX sees{remedy}"
        )
    return devices[:count]
