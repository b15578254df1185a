"""Clear the device for another model, in a way that can be undone if that one fails to load."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxserve.runtime.placed_model import PlacedModel


def offload(holders: Sequence[Any]) -> Callable[[], None]:
    """Move each holder's `params` to the host and free its pools -> what brings them back."""
    shardings = [jax.tree.map(lambda array: array.sharding, each.params) for each in holders]
    copies = jax.device_get([each.params for each in holders])  # if this fails, nothing has changed
    for holder, params in zip(holders, copies, strict=True):
        holder.params = params
        if isinstance(holder, PlacedModel):
            holder.release()

    def restore() -> None:
        for holder, placed in zip(holders, shardings, strict=True):
            holder.params = jax.device_put(holder.params, placed)
            if isinstance(holder, PlacedModel):
                holder.allocate()

    return restore


def forget_programs() -> None:
    """Free every compiled program that no engine holds. The disk cache still has them."""
    jax.clear_caches()
