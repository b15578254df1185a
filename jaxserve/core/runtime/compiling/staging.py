"""Uploads that keep their address from step to step.

A CUDA graph holds the addresses of its buffers. XLA must update its nodes whenever one changes,
which can take the host as long as the step takes the card.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np
from jax import Array

from jaxserve.core.runtime.compiling.compiler import Compiler, Program
from jaxserve.ops.sharding import place, shape_on


def stage(_: Hashable, buffer: Array, upload: Array) -> Array:
    return buffer.at[:].set(upload)


class Staging:
    """One buffer on the device for each shape. It is good until the next `put` of that shape."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._stage = Program(compiler, stage, donate=(0,), is_graph=False)
        self._buffers: dict[tuple[int, ...], Any] = {}

    def put(self, upload: np.ndarray) -> Any:
        compiler, shape = self._compiler, upload.shape
        if compiler.is_ahead:
            buffer = shape_on(compiler.mesh, shape, upload.dtype)
            return self._stage(shape, buffer, upload) if compiler.reuses_graphs else buffer
        if shape not in self._buffers or not compiler.reuses_graphs:
            self._buffers[shape] = place(upload, compiler.mesh)
        if compiler.reuses_graphs:
            self._buffers[shape] = self._stage(shape, self._buffers[shape], upload)
        return self._buffers[shape]

    def any_like(self, upload: np.ndarray) -> Any:
        """The buffer of that shape, with whatever it holds."""
        buffer = self._buffers.get(upload.shape)
        return self.put(upload) if buffer is None or self._compiler.is_ahead else buffer
