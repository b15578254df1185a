"""From a checkpoint's tensors to parameters on the device.

A tensor is read once and sent as the file has it. A small program on the device then joins, casts
and lays it out. The shapes of the results are known beforehand, so that the model's programs can be
compiled while its weights are read.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from flax import traverse_util
from tqdm import tqdm

from jaxserve.checkpoint.tensors import Tensors
from jaxserve.core.loading.storage import Maker, Storage
from jaxserve.errors import StartError
from jaxserve.models.weight_maps.decoder_map import check_unused_tensors
from jaxserve.models.weight_maps.weight import Params, Weight
from jaxserve.ops.jax_settings import own_settings
from jaxserve.ops.sharding import place

MAX_LOADING_VALUES = 2**27  # at once, unless one parameter has more. Each is held some three times.


class PendingParams:
    """Parameters that are not loaded yet. Every tensor's name, shape and dtype has been checked."""

    def __init__(self, weights: Iterable[Weight], tensors: Tensors, storage: Storage) -> None:
        self._weights, self._tensors, self._storage = list(weights), tensors, storage
        self._builders = {weight.path: self._builder(weight) for weight in self._weights}
        self.shapes = _tree({path: shapes for path, (_, shapes) in self._builders.items()})
        self._dispatching = threading.Lock()  # all devices must get their programs in one order
        self._is_cancelled = False
        self._changed, self._room = threading.Condition(), MAX_LOADING_VALUES
        check_unused_tensors(self._weights, tensors)

    def load(self, num_threads: int) -> Params:
        """The host holds the tensors of a few parameters, never the whole model."""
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
        sources = tuple(self._tensors.describe(*source) for source in weight.sources.items())
        return _builder(self._storage.maker(weight), sources)

    @own_settings()
    def _load(self, weight: Weight) -> Any:
        with self._room_for(sum(map(math.prod, weight.sources.values()))):
            if self._is_cancelled:
                raise StartError("loading was cancelled")
            axis = weight.split_axis and min(weight.split_axis, 0)  # a tensor has outputs first
            send = functools.partial(place, mesh=self._storage.mesh, split_axis=axis)
            sources = [
                jax.tree.map(send, self._tensors.read(*each)) for each in weight.sources.items()
            ]
            with self._dispatching:
                param = self._builders[weight.path][0](*sources)
            return jax.block_until_ready(param)

    @contextlib.contextmanager
    def _room_for(self, num_values: int) -> Iterator[None]:
        num_values = min(num_values, MAX_LOADING_VALUES)
        with self._changed:
            self._changed.wait_for(lambda: num_values <= self._room)
            self._room -= num_values
        try:
            yield
        finally:
            with self._changed:
                self._room += num_values
                self._changed.notify_all()


@functools.lru_cache(256)
def _builder(maker: Maker, sources: Any) -> tuple[Any, Any]:
    """-> the program that makes a parameter from its tensors, and the shapes of its result."""

    def make_parameter(*tensors: Any) -> Any:
        return maker(*tensors)

    shapes = maker.placed(jax.eval_shape(make_parameter, *sources))
    return jax.jit(make_parameter, out_shardings=jax.tree.map(lambda x: x.sharding, shapes)), shapes


def _tree(by_path: dict[str, Any]) -> Params:
    return traverse_util.unflatten_dict(by_path, sep="/")
