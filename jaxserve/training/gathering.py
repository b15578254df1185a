"""Save arrays that may be sharded over several processes: all gather, and the first writes."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxserve.checkpoint.folders import check_unused
from jaxserve.errors import StartError

Write = Callable[[Path, Iterator[tuple[str, np.ndarray]]], None]


def save_gathered(folder: str | os.PathLike[str], arrays: Mapping[str, Any], write: Write) -> None:
    """Have `write` put the arrays in a new folder, or raise an OSError.

    If an array is sharded over processes, all of them must call this, and all get the outcome.
    Copies that each process holds whole need no other, so the first may then call it alone.
    """
    output = Path(folder).expanduser().resolve()
    spread: list[Any] = [
        x for x in arrays.values() if isinstance(x, Array) and not x.is_fully_addressable
    ]
    processes = {device.process_index for x in spread for device in x.sharding.device_set}
    on_host = ((name, _on_host(arrays[name])) for name in sorted(arrays))
    failure: Exception | None = None
    if jax.process_index() == min(processes, default=jax.process_index()):
        try:
            check_unused(output, "the folder")
            write(output, on_host)
        except StartError as error:
            failure = OSError(str(error))
        except Exception as error:
            failure = error
    if not all(x.is_fully_replicated for x in spread):
        deque(on_host, maxlen=0)  # the others wait in each gather, even after a failure
        if _any_process(failure is not None, spread[0]) and not failure:
            failure = OSError(f"process {min(processes)} could not write {output}")
    if failure:
        raise failure


def _on_host(array: Any) -> np.ndarray:
    if isinstance(array, Array) and not array.is_fully_addressable:
        array = _replicated(array).addressable_data(0)
    return np.asarray(array, order="C")


def _replicated(array: Array) -> Array:
    if array.is_fully_replicated:
        return array
    assert isinstance(array.sharding, NamedSharding)
    whole = NamedSharding(array.sharding.mesh, PartitionSpec())
    return jax.jit(_identity, out_shardings=whole)(array)


def _identity(array: Array) -> Array:
    return array


def _any_process(flag: bool, like: Array) -> bool:
    """Whether the flag is true in any of the processes that hold `like`. All must ask."""
    assert isinstance(like.sharding, NamedSharding)
    mesh = like.sharding.mesh
    by_device = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    flags = jax.make_array_from_callback((mesh.size,), by_device, lambda _: np.array([flag]))
    return bool(_on_host(flags).any())
