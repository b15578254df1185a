"""A model on the device, with its weights and its KV pools."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxserve.config import Limits
from jaxserve.models.block_drafter import Model
from jaxserve.models.weight_map import Params
from jaxserve.runtime.batch import BatchShape, NodesShape
from jaxserve.runtime.programs import Programs
from jaxserve.runtime.state import allocate, model_state_shapes
from jaxserve.scheduling.buckets import Buckets
from jaxserve.scheduling.scheduler import Row
from jaxserve.sharding import place


class Trial(NamedTuple):
    """A launch of one shape with no rows, for warm-up to compile and to time."""

    launch: Callable[[], Any]  # returns arrays to wait for
    buckets: Buckets | None = None  # where its time belongs
    bucket: int = 0


class Nodes(NamedTuple):
    """Logits on the device, and the upload that says whose they are."""

    shape: NodesShape
    logits: Array
    packed: Array


def trials_of(buckets: Buckets, launch: Callable[[int], Any]) -> Iterator[Trial]:
    for bucket, length in enumerate(buckets.lengths):
        yield Trial(functools.partial(launch, length), buckets, bucket)


class PlacedModel:
    def __init__(self, model: Model, params: Params, limits: Limits, dtype: DTypeLike) -> None:
        self.model = model
        self.params = params
        self.limits = limits
        self.dtype = dtype
        self.device = model.backend.mesh.devices.flat[0]
        # XLA:CPU multiplies a single bfloat16 row by first widening every weight.
        smallest = 2 if self.device.platform == "cpu" and dtype == jnp.bfloat16 else 1
        self.token_buckets = Buckets(limits.max_num_batched_tokens, smallest)
        self.node_buckets = Buckets(limits.max_nodes, smallest)
        shapes = model_state_shapes(model, limits, dtype)
        self.programs = Programs(shapes)
        self.state = allocate(shapes)

    def forward(
        self, rows: Sequence[Row], newest: Array, is_done: Array, at_least: int = 0
    ) -> Array:
        """-> the hidden states, which stay in `state` until the next call."""
        num_tokens = max(sum(row.num_tokens for row in rows), at_least)
        shape = BatchShape(self.token_buckets.pad(num_tokens), self.limits)
        self.state = self.programs.forward(
            self.model, shape, self.params, self.state, newest, is_done, shape.pack(rows)
        )
        return self.state.hidden

    def head(self, rows: Sequence[Row], at_least: int = 0) -> Nodes:
        """`rows` are those of the last forward."""
        num_nodes = max(sum(row.num_nodes for row in rows), at_least)
        shape = NodesShape(self.node_buckets.pad(num_nodes), self.limits)
        packed = place(shape.pack(rows), self.model.backend.mesh)
        logits = self.programs.head(self.model, shape, self.params, self.state.hidden, packed)
        return Nodes(shape, logits, packed)
