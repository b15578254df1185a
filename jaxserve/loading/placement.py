"""Choose devices, dtype and kernels from the flags, and put weights there."""

import contextlib
import logging
import math
import os
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.architectures.records import Architecture
from jaxserve.architectures.vision import Vision
from jaxserve.config import EngineConfig
from jaxserve.cpu_kernels import library
from jaxserve.cpu_kernels.calls import Panels, has_head_size
from jaxserve.errors import StartError
from jaxserve.loading.capacity import GIB, free_bytes
from jaxserve.loading.kv_replication import ReplicatedTensors, replicate_kv_heads
from jaxserve.models.attention import AttentionBackend
from jaxserve.models.vision import vision_weights
from jaxserve.models.weight_map import Params, Weight, find_prefix, load_params
from jaxserve.runtime.warmup import enable_compile_cache
from jaxserve.sharding import make_mesh, place
from jaxserve.weights.converted import OrbaxFolder, is_converted
from jaxserve.weights.source import Source
from jaxserve.weights.tensors import DummyTensors, SafetensorsFolder, Tensors
from pallas_kernels.triton_rules import MAX_HEAD_DIM

logger = logging.getLogger(__name__)


class Placement:
    def __init__(self, config: EngineConfig) -> None:
        enable_compile_cache()
        # JAX reads this when it first touches a GPU.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(config.gpu_memory_utilization))
        self.mesh = make_mesh(_devices(config.tensor_parallel_size))
        self._config, self._device = config, self.mesh.devices.flat[0]
        automatic = "bfloat16" if self._device.platform == "gpu" else "float32"
        self.dtype = jnp.dtype(automatic if config.dtype == "auto" else config.dtype)
        self._is_native = False
        if self._device.platform == "cpu" and config.native_kernels and self.mesh.size == 1:
            self._is_native = library.load()
        elif self._device.platform == "cpu":
            cause = "the native ones serve one device" if config.native_kernels else "as asked"
            logger.info("Using XLA's slower CPU kernels: %s", cause)

    def replicate_kv_heads(self, arch: Architecture) -> Architecture:
        return replicate_kv_heads(arch, self.mesh.size)

    def backend(self, arch: Architecture) -> AttentionBackend:
        name, on_gpu = self._config.attention_backend, self._device.platform == "gpu"
        if name == "auto":
            is_native = self._is_native and has_head_size(arch.head_dim)
            name = "pallas" if on_gpu else "native" if is_native else "xla"
        if name == "pallas":
            remedy = "use --attention-backend xla"
            if arch.head_dim > MAX_HEAD_DIM:
                raise StartError(f"head_dim {arch.head_dim} is over {MAX_HEAD_DIM}; {remedy}")
            if str(getattr(self._device, "compute_capability", "")).startswith(("6.", "7.")):
                raise StartError(f"the attention kernel needs an Ampere card or newer; {remedy}")
        return AttentionBackend(name, self.mesh, interpret=name == "pallas" and not on_gpu)

    def tensors(self, source: Source, file_name: str | None = None) -> Tensors:
        """The model's, or else those of the file that is named."""
        if self._config.load_format == "dummy":
            return DummyTensors()
        folder = source.weights_folder()
        if is_converted(folder) and not file_name:
            return OrbaxFolder(folder)
        return SafetensorsFolder(folder, file_name)

    def params(
        self,
        weights: Iterable[Weight],
        tensors: Tensors,
        stored: Architecture,
        vision: Vision | None = None,
    ) -> Params:
        """`weights` are those of `stored` once it is spread. A tower goes under "vision"."""
        prefix = find_prefix(tensors, "visual.", "model.visual.")
        weights = [*weights, *(vision_weights(vision, prefix) if vision else ())]
        tensors = ReplicatedTensors(tensors, stored, self.mesh.size)
        count = sum(math.prod(shape) for weight in weights for shape in weight.sources.values())
        is_halved = self._is_native and self._config.dtype == "auto"
        needed = count * (2 if is_halved else self.dtype.itemsize)
        # An operating system would kill the process without a word. A GPU raises an error.
        free = free_bytes(self._device) if self._device.platform == "cpu" else math.inf

        def check(num_bytes: int) -> None:
            if num_bytes > free:
                sizes = f"{num_bytes / GIB:.1f} GiB of memory, and there is {free / GIB:.1f}"
                raise StartError(f"the weights need {sizes}")

        def put(weight: Weight, array: np.ndarray) -> Any:
            if weight.is_kernel and array.dtype != jnp.bfloat16:
                check(count * self.dtype.itemsize)
            return self._put(weight, array)

        check(needed)
        try:
            return load_params(weights, tensors, put)
        except (MemoryError, jax.errors.JaxRuntimeError) as error:
            raise StartError(f"there is too little memory for the weights: {error}") from error

    def _put(self, weight: Weight, array: np.ndarray) -> Any:
        if not (self._is_native and weight.is_kernel):
            array = array.astype(np.float32 if weight.is_exact else self.dtype, order="C")
            return place(array, self.mesh, weight.split_axis)
        # The kernel widens bfloat16 exactly, so the answer is float32's for half of the bytes.
        is_kept = self._config.dtype == "auto" and array.dtype == jnp.bfloat16
        packed = Panels.of(array if is_kept else array.astype(self.dtype), self.dtype)
        return jax.tree.map(lambda panels: place(panels, self.mesh), packed)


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
