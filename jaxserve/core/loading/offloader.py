"""Clear the device, for a trainer or for another model, in a way that can be undone."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxserve.core.runtime.hosts.replay import Hosts
from jaxserve.core.runtime.model_runner import ModelRunner


class OnHost:
    """This host's shards of an array, each once."""

    def __init__(self, array: jax.Array) -> None:
        self.shape, self.dtype, self._sharding = array.shape, array.dtype, array.sharding
        self._shards = jax.device_get({str(x.index): x.data for x in array.addressable_shards})

    def on_device(self) -> jax.Array:
        shards = self._shards
        return jax.make_array_from_callback(self.shape, self._sharding, lambda at: shards[str(at)])


class Offloader:
    """Moves an engine's weights to the host and frees its pools, and undoes both.

    Each method does only what is left to do.
    """

    def __init__(self, holders: Sequence[Any], hosts: Hosts) -> None:
        """`holders` are the objects that have weights, each in its `params`."""
        self.holders, self.has_pools, self.has_weights = holders, True, True
        self._models = [each for each in holders if isinstance(each, ModelRunner)]
        self._to_host, self._to_device = hosts.share(OnHost, 0), hosts.share(OnHost.on_device, 0)

    def free_pools(self) -> None:
        self.has_pools = False
        for model in self._models:
            model.release()

    def offload(self) -> None:
        """Move the weights to the host, and free the pools. If that fails, nothing has changed."""
        if self.has_weights:
            self._move_weights(self._to_host)
            self.has_weights = False
        self.free_pools()

    def restore_weights(self) -> None:
        if not self.has_weights:
            self._move_weights(self._to_device)
            self.has_weights = True

    def restore(self) -> None:
        """Put the weights back on the device, and allocate the pools, which come back empty."""
        self.restore_weights()
        if not self.has_pools:
            for model in self._models:
                model.allocate()
                jax.block_until_ready(model.state)
            self.has_pools = True

    def _move_weights(self, move: Callable[[Any], Any]) -> None:
        params = jax.block_until_ready(jax.tree.map(move, [each.params for each in self.holders]))
        for holder, holder_params in zip(self.holders, params, strict=True):
            holder.params = holder_params


def forget_programs() -> None:
    """Free every compiled program that no engine holds. The disk cache still has them."""
    jax.clear_caches()
