"""The device mesh, and the one way that arrays get onto it."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

TENSOR = "tensor"  # the mesh axis over KV heads and the MLP's width


def make_mesh(devices: Sequence[Any]) -> Mesh:
    return Mesh(np.array(devices), (TENSOR,))


def split_on(axis: int | None) -> PartitionSpec:
    """Split one axis over the mesh, or with `None` keep a whole copy on every device."""
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, TENSOR)


def sharding(mesh: Mesh, split_axis: int | None = None) -> NamedSharding:
    return NamedSharding(mesh, split_on(split_axis))


def place(array: np.ndarray, mesh: Mesh, split_axis: int | None = None) -> jax.Array:
    """Each device gets only its own part, unless the axis does not divide among them."""
    if split_axis is not None and array.shape[split_axis] % mesh.size:
        split_axis = None
    return jax.device_put(array, sharding(mesh, split_axis))
