"""From a checkpoint's tensors to parameters on the device.

A tensor is read once and sent as the file has it. A small program on the device then joins, casts
and lays it out. The shapes of the results are known beforehand, so that the model's programs can be
compiled while its weights are read.
"""

import functools
import logging
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh
from tqdm import tqdm

from jaxserve.errors import StartError
from jaxserve.models.linear import Matrix
from jaxserve.models.weight_map import Arrange, Params, Weight, unused_tensors
from jaxserve.sharding import place, shape_on
from jaxserve.weights.tensors import Tensors

logger = logging.getLogger(__name__)


class Storage(NamedTuple):
    """How parameters are held."""

    mesh: Mesh
    dtype: np.dtype
    matrix: type[Matrix]
    is_compact: bool = False


class PendingParams:
    """Parameters that are not loaded yet. Every tensor's name, shape and dtype has been checked."""

    def __init__(self, weights: Iterable[Weight], tensors: Tensors, storage: Storage) -> None:
        self._weights, self._tensors, self._storage = list(weights), tensors, storage
        self._builders = {weight.path: self._builder(weight) for weight in self._weights}
        self.shapes = _tree({path: shapes for path, (_, shapes) in self._builders.items()})
        self._dispatching = threading.Lock()  # all devices must get their programs in one order
        self._is_cancelled = False
        if unused := unused_tensors(self._weights, tensors):
            logger.warning(
                "config.json has no use for %d tensors, such as %s", len(unused), min(unused)
            )

    def load(self, num_threads: int) -> Params:
        """The host holds the tensors of one parameter for each thread, never the whole model."""
        with ThreadPoolExecutor(num_threads, "weights") as threads:
            loaded = threads.map(self._load, self._weights)
            bar = tqdm(loaded, "Loading weights", len(self._weights), leave=False, disable=None)
            try:
                return _tree(dict(zip(self._builders, bar, strict=True)))
            except (MemoryError, jax.errors.JaxRuntimeError) as error:
                raise StartError(f"there is too little memory for the weights: {error}") from error

    def cancel(self) -> None:
        """Make a `load` on another thread end soon."""
        self._is_cancelled = True

    def _builder(self, weight: Weight) -> tuple[Any, Any]:
        sources = tuple(
            jax.ShapeDtypeStruct(shape, self._tensors.dtype(name, shape))
            for name, shape in weight.sources.items()
        )
        storage = self._storage
        if weight.is_exact:
            storage = storage._replace(dtype=np.dtype(np.float32))
        return _builder(weight.arrange, sources, storage, weight.split_axis, weight.is_matrix)

    def _load(self, weight: Weight) -> Any:
        if self._is_cancelled:
            raise StartError("loading was cancelled")
        axis = weight.split_axis and min(weight.split_axis, 0)  # outputs lie on a tensor's first
        sources = [
            place(self._tensors.read(name, shape), self._storage.mesh, axis)
            for name, shape in weight.sources.items()
        ]
        with self._dispatching:
            param = self._builders[weight.path][0](*sources)
        return jax.block_until_ready(param)


@functools.lru_cache(256)
def _builder(
    arrange: Arrange, sources: Any, storage: Storage, split_axis: int | None, is_matrix: bool
) -> tuple[Any, Any]:
    """-> the program that makes a parameter from its tensors, and the shapes of its result."""
    mesh, dtype, matrix, is_compact = storage

    def make_parameter(*tensors: jax.Array) -> Any:
        array = arrange(*tensors)
        return matrix.of(array, dtype, is_compact=is_compact) if is_matrix else array.astype(dtype)

    shapes = jax.eval_shape(make_parameter, *sources)
    if is_matrix and split_axis is not None:
        split_axis = shapes.stored_axis(split_axis)
    shapes = jax.tree.map(lambda x: shape_on(mesh, x.shape, x.dtype, split_axis), shapes)
    return jax.jit(make_parameter, out_shardings=jax.tree.map(lambda x: x.sharding, shapes)), shapes


def _tree(by_path: dict[str, Any]) -> Params:
    return traverse_util.unflatten_dict(by_path, sep="/")
