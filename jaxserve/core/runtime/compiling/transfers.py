"""Move a step's small arrays to and from the device.

Each transfer costs the host time, so many arrays are laid end to end in one int32 buffer: `split`
cuts an upload into its fields, and `Download` joins results. `Staging` keeps each upload at one
address from step to step.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxserve.core.runtime.compiling.compiler import Compiler, Program
from jaxserve.ops.sharding import shape_on

NO_TOKEN = 2**30  # padding, as an id or an index. It reads as zeros, which a native matmul skips.
MAX_COMPARED_BYTES = 2**17


def split(packed: Any, shapes: Sequence[tuple[int, ...]]) -> list[Any]:
    """Cut a flat buffer into consecutive views of these shapes, on the host or the device."""
    views, start = [], 0
    for shape in shapes:
        views.append(packed[start : (start := start + math.prod(shape))].reshape(shape))
    return views


def zeros_for(shapes: Sequence[tuple[int, ...]]) -> np.ndarray:
    return np.zeros(sum(map(math.prod, shapes)), np.int32)


def in_blocks(entries: np.ndarray, length: int) -> Iterator[np.ndarray]:
    """Cut i32[fields, count] into arrays i32[fields, length], padding the last with NO_TOKEN."""
    for start in range(0, entries.shape[1], length):
        block = np.full((len(entries), length), NO_TOKEN, np.int32)
        part = entries[:, start : start + length]
        block[:, : part.shape[1]] = part
        yield block


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Download:
    """A tree of int32 and float32 arrays that crosses to the host in one transfer."""

    words: Array
    structure: Any = field(metadata={"static": True})
    leaves: tuple[Any, ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any) -> "Download":
        leaves, structure = jax.tree.flatten(tree)
        words = [lax.bitcast_convert_type(leaf, jnp.int32).ravel() for leaf in leaves]
        bounds = itertools.pairwise(itertools.accumulate((x.size for x in leaves), initial=0))
        kinds = tuple((*at, x.dtype, x.shape) for at, x in zip(bounds, leaves, strict=True))
        return cls(jnp.concatenate(words), structure, kinds)

    def start(self) -> "Download":
        """Start the copy to the host, unless this is only a shape from compiling ahead."""
        if isinstance(self.words, Array):
            self.words.copy_to_host_async()
        return self

    def wait(self) -> Any:
        """Wait for the copy, and return the tree as numpy arrays."""
        words = np.asarray(self.words)
        views = (words[a:b].view(dtype).reshape(shape) for a, b, dtype, shape in self.leaves)
        return self.structure.unflatten(views)


def stage(_: Hashable, buffer: Array, upload: Array) -> Array:
    return buffer.at[:].set(upload)


class Staging:
    """Uploads into one device buffer for each shape, which is valid until that shape's next `put`.

    A CUDA graph holds the addresses of its buffers. XLA must update its nodes whenever one changes,
    which can take the host as long as the step takes the card.

    While the same rows decode, each upload equals the last one, and is not sent again.
    """

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._stage = Program(compiler, stage, donate=(0,), is_graph=False)
        self._buffers: dict[tuple[int, ...], Any] = {}
        self._contents: dict[tuple[int, ...], bytes | None] = {}

    def put(self, upload: np.ndarray) -> Any:
        compiler, shape = self._compiler, upload.shape
        if compiler.is_ahead:
            buffer = shape_on(compiler.mesh, shape, upload.dtype)
            return self._stage(shape, buffer, upload) if compiler.reuses_graphs else buffer
        is_compared = compiler.reuses_graphs and upload.nbytes <= MAX_COMPARED_BYTES
        content = upload.tobytes() if is_compared else None
        if content and content == self._contents.get(shape):
            return self._buffers[shape]
        self._contents[shape] = content
        if shape not in self._buffers or not compiler.reuses_graphs:
            self._buffers[shape] = compiler.upload(upload)
        if compiler.reuses_graphs:
            self._buffers[shape] = self._stage(shape, self._buffers[shape], upload)
        return self._buffers[shape]

    def any_like(self, upload: np.ndarray) -> Any:
        """The device buffer of that shape, with whatever it holds, to save an upload."""
        buffer = self._buffers.get(upload.shape)
        return self.put(upload) if buffer is None or self._compiler.is_ahead else buffer
