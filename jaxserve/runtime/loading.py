"""From the user's settings to a warm runner."""

import os
from typing import Any

import jax
import jax.numpy as jnp

from jaxserve.architecture import Architecture
from jaxserve.config import EngineConfig
from jaxserve.errors import StartError
from jaxserve.models.attention import AttentionBackend
from jaxserve.models.decoder import Decoder
from jaxserve.models.weight_map import load_params, settle_tying
from jaxserve.runtime.capacity import choose_limits
from jaxserve.runtime.runner import Runner
from jaxserve.runtime.warmup import enable_compile_cache, warm_up
from jaxserve.sharding import make_mesh
from jaxserve.weights.source import Source
from jaxserve.weights.tensors import DummyTensors, SafetensorsFolder, Tensors
from pallas_kernels.paged_gpu import MAX_HEAD_DIM


def load_runner(config: EngineConfig, source: Source, arch: Architecture) -> Runner:
    if (config.max_model_len or 0) > arch.max_positions:
        raise StartError(
            f"--max-model-len {config.max_model_len} is over the model's {arch.max_positions}"
        )
    enable_compile_cache()
    # JAX reads this when it first touches a GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(config.gpu_memory_utilization))
    device = jax.devices()[0]
    automatic = "bfloat16" if device.platform == "gpu" else "float32"
    dtype = jnp.dtype(automatic if config.dtype == "auto" else config.dtype)
    backend = choose_backend(config.attention_backend, arch, device)

    dummy = config.load_format == "dummy"
    tensors: Tensors = DummyTensors() if dummy else SafetensorsFolder(source.weights_folder())
    arch = settle_tying(arch, tensors)
    params = load_params(arch, tensors, dtype, backend.mesh)
    limits = choose_limits(config, arch, dtype.itemsize, device)
    runner = Runner(Decoder(arch, backend), params, limits, dtype)
    warm_up(runner)
    return runner


def choose_backend(name: str, arch: Architecture, device: Any) -> AttentionBackend:
    on_gpu = device.platform == "gpu"
    if name == "auto":
        name = "pallas" if on_gpu else "xla"
    if name == "pallas":
        remedy = "use --attention-backend xla"
        if arch.head_dim > MAX_HEAD_DIM:
            raise StartError(f"head_dim {arch.head_dim} is over {MAX_HEAD_DIM}; {remedy}")
        if on_gpu and str(getattr(device, "compute_capability", "")).startswith(("6.", "7.")):
            raise StartError(f"the attention kernel needs an Ampere card or newer; {remedy}")
    return AttentionBackend(name, make_mesh([device]), interpret=name == "pallas" and not on_gpu)
