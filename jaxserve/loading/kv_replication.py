"""Fit a model's heads to a mesh. With fewer KV heads than devices, each is repeated."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxserve.architectures.records import Architecture
from jaxserve.errors import StartError
from jaxserve.models.operations import bind
from jaxserve.models.weight_map import Arrange, Weight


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


class _Repeat(NamedTuple):
    """A tensor's first `num_heads` runs of `rows` are each repeated."""

    num_heads: int
    rows: int
    copies: int


def from_stored(weight: Weight, stored: Architecture, num_devices: int) -> Weight:
    """A weight of the model with replicated heads, made from the tensors of `stored`."""
    repeats = {name: _repeat(name, stored, num_devices) for name in weight.sources}
    if not any(repeats.values()):
        return weight
    sources = dict(weight.sources)
    for name, repeat in repeats.items():
        if repeat:
            length, *rest = sources[name]
            sources[name] = (length - (repeat.copies - 1) * repeat.num_heads * repeat.rows, *rest)
    arrange = bind(_repeat_and_arrange, tuple(repeats.values()), weight.arrange)
    return weight._replace(sources=sources, arrange=arrange)


def _repeat(name: str, arch: Architecture, num_devices: int) -> _Repeat | None:
    layer = name.rpartition(".")[0]
    if layer.endswith(("self_attn.k_proj", "self_attn.v_proj")):
        num_heads, rows, num_parts = arch.num_kv_heads, arch.head_dim, 1
    elif arch.delta and layer.endswith(("in_proj_qkv", "conv1d")):  # queries, keys, values
        num_heads, rows, num_parts = arch.delta.num_key_heads, arch.delta.key_dim, 2
    else:
        return None
    copies = num_devices // num_heads
    return _Repeat(num_parts * num_heads, rows, copies) if copies > 1 else None


def _repeat_and_arrange(
    repeats: tuple[_Repeat | None, ...], arrange: Arrange, *tensors: Array
) -> Array:
    def repeated(tensor: Array, repeat: _Repeat | None) -> Array:
        if not repeat:
            return tensor
        shared, rest = jnp.split(tensor, [repeat.num_heads * repeat.rows])
        heads = jnp.repeat(shared.reshape(repeat.num_heads, -1), repeat.copies, axis=0)
        return jnp.concatenate([heads.reshape(-1, *tensor.shape[1:]), rest])

    return arrange(*map(repeated, tensors, repeats))
