"""Send plain data from one of JAX's processes to all others, as a sum of int32 arrays.

It runs on the hosts' CPUs, so on a GPU it neither waits for a step nor holds one up. Every host
must take part in every message, in the same order.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import serialization
from jax.sharding import Mesh

from jaxserve.ops.sharding import make_mesh, place, sharding

# The first block of a message holds its length, and all of a decoding step's launch.
BLOCK_BYTES = 2**14, 2**18, 2**22
_LENGTH_BYTES = 8


def send(value: Any) -> jax.Array:
    """Start sending lists, dicts, numbers, text and NumPy arrays. Wait on the result to confirm."""
    content = serialization.msgpack_serialize(value, in_place=True)
    message, start = memoryview(len(content).to_bytes(_LENGTH_BYTES) + content), 0
    for size in _block_sizes(len(message)):
        sent = _sum(message[start : (start := start + size)], size)
    return sent


def receive() -> Any:
    """Wait for what another host sends."""
    blocks = [np.asarray(_sum(b"", BLOCK_BYTES[0])).tobytes()]
    length = _LENGTH_BYTES + int.from_bytes(blocks[0][:_LENGTH_BYTES])
    blocks += (np.asarray(_sum(b"", size)).tobytes() for size in [*_block_sizes(length)][1:])
    return serialization.msgpack_restore(b"".join(blocks)[_LENGTH_BYTES:length])


def gather(value: Any) -> list[Any]:
    """Each host's value, by rank."""
    values = []
    for rank in range(jax.process_count()):
        if rank == jax.process_index():
            send(value).block_until_ready()
        values.append(value if rank == jax.process_index() else receive())
    return values


def shares_a_device(mesh: Mesh) -> bool:
    """Whether a message would run on one of the mesh's devices, which can only be CPUs."""
    return not {*_adder().mesh.devices}.isdisjoint(mesh.devices)


def warm_up() -> None:
    for size in BLOCK_BYTES:
        _sum(b"", size).block_until_ready()


def _block_sizes(num_bytes: int) -> Iterator[int]:
    yield (size := BLOCK_BYTES[0])
    while (num_bytes := num_bytes - size) > 0:
        yield (size := next((each for each in BLOCK_BYTES if each >= num_bytes), BLOCK_BYTES[-1]))


def _sum(content: bytes | memoryview, size: int) -> jax.Array:
    """The sum of all hosts' blocks. Those of the receivers are zeros."""
    block = np.zeros((1, size), np.uint8)
    block[0, : len(content)] = np.frombuffer(content, np.uint8)
    return _adder()(block.view(np.int32))


class _Adder:
    """Each sum takes a count from the last one, or XLA:CPU might run them in another order."""

    def __init__(self) -> None:
        def broadcast(count: jax.Array, blocks: jax.Array) -> tuple[jax.Array, jax.Array]:
            return count + 1, blocks.sum(axis=0)

        ranks = range(jax.process_count())
        self.mesh = make_mesh([jax.local_devices(rank, "cpu")[-1] for rank in ranks])
        self._add = jax.jit(broadcast, out_shardings=sharding(self.mesh))
        self._count = place(np.zeros((), np.int32), self.mesh)

    def __call__(self, block: np.ndarray) -> jax.Array:
        shape, rows = (self.mesh.size, block.size), sharding(self.mesh, 0)
        blocks = jax.make_array_from_callback(shape, rows, lambda _: block)
        self._count, total = self._add(self._count, blocks)
        return total


_adder = functools.cache(_Adder)
