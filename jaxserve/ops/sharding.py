"""The device mesh, and the one way that arrays get onto it."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

TENSOR = "tensor"  # the mesh axis over KV heads and the MLP's width


def make_mesh(devices: Sequence[Any]) -> Mesh:
    return Mesh(np.array(devices), (TENSOR,))


def split_on(axis: int | None) -> PartitionSpec:
    """Split one axis over the mesh, or with `None` keep a whole copy on every device."""
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, TENSOR)


def sharding(mesh: Mesh, split_axis: int | None = None) -> NamedSharding:
    return NamedSharding(mesh, split_on(split_axis))


def sharding_for(shape: Sequence[int], mesh: Mesh, split_axis: int | None) -> NamedSharding:
    """Split `split_axis` over the mesh, or replicate the array if it does not divide evenly."""
    if split_axis is None or shape[split_axis] % mesh.size:
        return sharding(mesh)
    return sharding(mesh, split_axis % len(shape))


def shape_on(
    mesh: Mesh, shape: Sequence[int], dtype: DTypeLike, split_axis: int | None = None
) -> Any:
    """A ShapeDtypeStruct with the sharding that the array would have on the mesh."""
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding_for(shape, mesh, split_axis))


def place(array: Any, mesh: Mesh, split_axis: int | None = None) -> jax.Array:
    """Put an array on the mesh. Each of several hosts reads only its own shards of it."""
    wanted = sharding_for(array.shape, mesh, split_axis)
    if wanted.is_fully_addressable:
        return jax.device_put(array, wanted)
    return jax.make_array_from_callback(array.shape, wanted, array.__getitem__)


def bytes_on_a_device(tree: Any) -> int:
    """The bytes that a tree of arrays, or of ShapeDtypeStructs, takes on each device."""
    shards = [(x.sharding.shard_shape(x.shape), x.dtype) for x in jax.tree.leaves(tree)]
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in shards)
