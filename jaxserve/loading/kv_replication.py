"""Fit a model's heads to a mesh. With fewer KV heads than devices, each is repeated."""

import dataclasses

import numpy as np

from jaxserve.architectures.records import Architecture
from jaxserve.errors import StartError
from jaxserve.weights.tensors import Shape, Tensors


def replicate_kv_heads(arch: Architecture, num_devices: int) -> Architecture:
    """The same function, with heads that divide among the devices."""
    if not _fits(arch, num_devices):
        sizes = [str(size) for size in range(1, arch.num_heads + 1) if _fits(arch, size)]
        raise StartError(
            f"--tensor-parallel-size {num_devices} does not divide this model's heads; "
            f"use one of {', '.join(sizes)}"
        )
    if delta := arch.delta:
        heads = max(delta.num_key_heads, num_devices)
        group = delta.group * delta.num_key_heads // heads
        delta = dataclasses.replace(delta, num_key_heads=heads, group=group)
    return dataclasses.replace(arch, num_kv_heads=max(arch.num_kv_heads, num_devices), delta=delta)


def _fits(arch: Architecture, size: int) -> bool:
    heads = [(arch.num_kv_heads, arch.num_heads)]
    if delta := arch.delta:
        heads.append((delta.num_key_heads, delta.num_key_heads * delta.group))
    return all(keys % size == 0 or size % keys == 0 == total % size for keys, total in heads)


class ReplicatedTensors:
    """The tensors of `stored`, as they would be had it been trained as `spread` says."""

    def __init__(self, tensors: Tensors, stored: Architecture, num_devices: int) -> None:
        self._tensors, self._stored, self._num_devices = tensors, stored, num_devices

    def names(self) -> set[str]:
        return self._tensors.names()

    def read(self, name: str, shape: Shape) -> np.ndarray:
        arch, layer = self._stored, name.rpartition(".")[0]
        if layer.endswith(("self_attn.k_proj", "self_attn.v_proj")):
            num_heads, rows, num_parts = arch.num_kv_heads, arch.head_dim, 1
        elif arch.delta and layer.endswith(("in_proj_qkv", "conv1d")):  # queries, keys, values
            num_heads, rows, num_parts = arch.delta.num_key_heads, arch.delta.key_dim, 2
        else:
            return self._tensors.read(name, shape)
        copies, num_shared = max(self._num_devices // num_heads, 1), num_parts * num_heads * rows
        tensor = self._tensors.read(name, (shape[0] - (copies - 1) * num_shared, *shape[1:]))
        heads = np.repeat(tensor[:num_shared].reshape(-1, rows, *shape[1:]), copies, axis=0)
        return np.concatenate([heads.reshape(-1, *shape[1:]), tensor[num_shared:]])
