"""Start JAX, choose the engine's devices, and ask NVIDIA's driver about their memory."""

import ctypes
import os
from typing import Any

import jax
from jax._src.xla_bridge import backends_are_initialized

from jaxserve.config import EngineConfig
from jaxserve.errors import StartError
from jaxserve.ops.cpu.library import num_threads
from jaxserve.processes import exported

LIBRARY = "libcuda.so.1"  # NVIDIA's driver
_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_FRACTIONS = "XLA_CLIENT_MEM_FRACTION", _FRACTION
_usual_fraction = 0.75  # of a card's memory, which JAX takes unless the environment sets it


def choose_devices(config: EngineConfig) -> list[Any]:
    """The engine's devices: this process's, or equally many of each of JAX's processes."""
    count = config.tensor_parallel_size
    if config.data_parallel_size > 1 and config.data_parallel_rank is None:
        raise StartError("--data-parallel-size is for serve; batch has --ray local --replicas N")
    if config.nnodes > 1 and not jax.distributed.is_initialized():
        raise StartError("--nnodes is for serve and batch")
    if not backends_are_initialized():
        _start_jax(config)
    local, ranks = jax.local_devices(), range(jax.process_count())
    if config.devices:
        return _named(config.devices, local)
    if len(local) >= count and config.nnodes == 1:
        return local[:count]
    devices = [each for rank in ranks for each in jax.local_devices(rank)[: count // len(ranks)]]
    if count % len(ranks):
        raise StartError(f"{count} devices cannot be spread evenly over {len(ranks)} processes")
    if len(devices) < count:
        remedy = f"; set JAX_NUM_CPU_DEVICES={count}" if devices[0].platform == "cpu" else ""
        raise StartError(
            f"--tensor-parallel-size {count} is over the {len(devices)} that JAX sees{remedy}"
        )
    return devices


def memory_share(config: EngineConfig) -> float:
    """The engine's share of the memory that JAX holds on a card. Under 1 if JAX has other users."""
    return min(config.gpu_memory_utilization / jax_fraction(), 1)


def jax_fraction() -> float:
    """The part of a card's memory that JAX may hold."""
    return float(next(filter(None, map(os.environ.get, _FRACTIONS)), _usual_fraction))


def _start_jax(config: EngineConfig) -> None:
    """Start JAX's backends with the engine's memory fraction and count of CPU devices.

    XLA reads both variables once, so they are set only for this call.
    """
    global _usual_fraction
    variables = {}
    for name in _FRACTIONS if config.memory_bytes else ():
        os.environ.pop(name, None)  # it was the whole server's, and this core has only a part
    if not any(map(os.environ.get, _FRACTIONS)):
        variables[_FRACTION] = str(_usual_fraction := config.gpu_memory_utilization)
    count = config.tensor_parallel_size // config.nnodes
    if (num_cpus := count + (config.nnodes > 1)) > 1:  # the last carries the hosts' records
        flag = f"--xla_force_host_platform_device_count={num_cpus}"
        variables["XLA_FLAGS"] = f"{flag} {os.environ.get('XLA_FLAGS', '')}"
    if (rank := config.data_parallel_rank) is not None:
        cards = ",".join(map(str, range(rank * count, (rank + 1) * count)))
        jax.config.update("jax_cuda_visible_devices", cards)
        threads = max(num_threads() // config.data_parallel_size, 1)
        os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    with exported(variables):
        try:
            jax.local_devices()
        except RuntimeError as error:
            remedy = f"; replica {rank} needs the cards {cards}" if rank else ""
            raise StartError(f"JAX cannot start: {error}{remedy}") from error


def _named(asked: tuple[Any, ...], local: list[Any]) -> list[Any]:
    """The devices that the user named, as indices into `local` or as JAX's devices."""
    devices = [
        local[each] if type(each) is int and 0 <= each < len(local) else each for each in asked
    ]
    for device in devices:
        if not isinstance(device, jax.Device):
            raise StartError(
                f"devices: {device!r} is not one of this process's {len(local)} devices"
            )
    if len(set(devices)) < len(devices) or len({each.platform for each in devices}) > 1:
        raise StartError("devices: they must be different devices of one kind")
    ranks = {device.process_index for device in devices}
    if ranks not in ({jax.process_index()}, {*range(jax.process_count())}):
        raise StartError("devices: they must be this process's, or else some of every process's")
    return sorted(devices, key=lambda device: device.process_index)


def free_and_total_bytes(ordinal: int) -> tuple[int, int]:
    """Ask NVIDIA's driver for a card's memory, since some of XLA's allocators keep no statistics.

    `ordinal` counts among the cards that CUDA_VISIBLE_DEVICES leaves, as JAX's does.
    """
    device, context = ctypes.c_int(), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    _call("cuDeviceGet", ctypes.byref(device), ordinal)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)  # the context that JAX uses
    _call("cuCtxPushCurrent_v2", context)
    _call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    _call("cuCtxPopCurrent_v2", ctypes.byref(context))
    _call("cuDevicePrimaryCtxRelease_v2", device)
    return free.value, total.value


def _call(name: str, *arguments: Any) -> None:
    try:
        if status := ctypes.CDLL(LIBRARY)[name](*arguments):
            raise OSError(f"{name} gave status {status}")
    except OSError as error:
        raise StartError(
            f"neither JAX's allocator nor the driver says how much of the card is free ({error}); "
            "unset XLA_PYTHON_CLIENT_ALLOCATOR"
        ) from error
