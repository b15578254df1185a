"""Clear the device, for a trainer or for another model, in a way that can be undone."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxserve.core.runtime.model_runner import ModelRunner


class Offloader:
    """Moves an engine's weights to the host and frees its pools, and undoes both.

    Each method does only what is left to do.
    """

    def __init__(self, holders: Sequence[Any]) -> None:
        """`holders` are the objects that have weights, each in its `params`."""
        self.holders, self.has_pools = holders, True
        self._models = [each for each in holders if isinstance(each, ModelRunner)]
        self._shardings: list[Any] | None = None  # while the weights are on the host

    @property
    def has_weights(self) -> bool:
        return self._shardings is None

    def free_pools(self) -> None:
        self.has_pools = False
        for model in self._models:
            model.release()

    def offload(self) -> None:
        """Move the weights to the host, and free the pools. If that fails, nothing has changed."""
        if self._shardings is None:
            params = [each.params for each in self.holders]
            shardings = jax.tree.map(lambda array: array.sharding, params)
            self._assign_params(jax.device_get(params))
            self._shardings = shardings
        self.free_pools()

    def restore_weights(self) -> None:
        if self._shardings is not None:
            params = jax.device_put([each.params for each in self.holders], self._shardings)
            self._assign_params(jax.block_until_ready(params))
            self._shardings = None

    def restore(self) -> None:
        """Put the weights back on the device, and allocate the pools, which come back empty."""
        self.restore_weights()
        if not self.has_pools:
            for model in self._models:
                model.allocate()
                jax.block_until_ready(model.state)
            self.has_pools = True

    def _assign_params(self, params: list[Any]) -> None:
        for holder, holder_params in zip(self.holders, params, strict=True):
            holder.params = holder_params


def forget_programs() -> None:
    """Free every compiled program that no engine holds. The disk cache still has them."""
    jax.clear_caches()
