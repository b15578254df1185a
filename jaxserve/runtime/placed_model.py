"""A model on the device, with its weights and its KV pools."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxserve.config import Limits
from jaxserve.cpu_kernels.calls import Panels
from jaxserve.models.block_drafter import Model
from jaxserve.models.weight_map import Params
from jaxserve.runtime.batch import BatchShape, NodesShape
from jaxserve.runtime.pictures import PictureEncoder, Span
from jaxserve.runtime.programs import Programs
from jaxserve.runtime.state import allocate, model_state_shapes
from jaxserve.scheduling.buckets import Buckets
from jaxserve.scheduling.scheduler import Row


class Nodes(NamedTuple):
    """Logits on the device, and the upload that says whose they are."""

    shape: NodesShape
    logits: Array
    packed: np.ndarray  # two calls upload it for less than one `device_put` costs the host


class PlacedModel:
    def __init__(
        self,
        model: Model,
        params: Params,
        limits: Limits,
        dtype: DTypeLike,
        encoder: PictureEncoder | None = None,
    ) -> None:
        self.encoder = encoder
        self.model = model
        self.params = params
        self.limits = limits
        self.dtype = dtype
        self.backend = model.backend
        self.device = model.backend.mesh.devices.flat[0]
        is_native = any(isinstance(leaf, Panels) for leaf in params.get("target", params).values())
        # XLA:CPU multiplies a single bfloat16 row by first widening every weight.
        is_slow = self.device.platform == "cpu" and dtype == jnp.bfloat16 and not is_native
        smallest = 2 if is_slow else 1
        self.token_buckets = Buckets(limits.max_num_batched_tokens, smallest, elastic=is_native)
        self.node_buckets = Buckets(limits.max_nodes, smallest)
        self._shapes = model_state_shapes(model, limits, dtype)
        self.programs = Programs(self._shapes)
        self.allocate_pools()

    @property
    def head_params(self) -> Params:
        """A call costs the host time for each array that it is given."""
        if "target" in self.params:
            return {"target": {"head": self.params["target"]["head"]}}
        return {"head": self.params["head"]}

    def allocate_pools(self) -> None:
        self.state = allocate(self._shapes)

    def release_pools(self) -> None:
        del self.state

    def forward(
        self, rows: Sequence[Row], newest: Array, is_done: Array, at_least: int = 0
    ) -> Array:
        """-> the hidden states, which stay in `state` until the next call."""
        num_tokens = max(sum(row.num_tokens for row in rows), at_least)
        shape = BatchShape(self.token_buckets.pad(num_tokens), self.limits)
        pictures = None
        if self.encoder:
            spans = [Span(row.sequence.request.pictures, row.start, row.num_tokens) for row in rows]
            pictures = self.encoder.inputs(spans, shape.num_tokens)
        inputs = newest, is_done, shape.pack(rows), pictures
        self.state = self.programs.forward(self.model, shape, self.params, self.state, *inputs)
        return self.state.hidden

    def head(self, rows: Sequence[Row], at_least: int = 0) -> Nodes:
        """`rows` are those of the last forward."""
        num_nodes = max(sum(row.num_nodes for row in rows), at_least)
        shape = NodesShape(self.node_buckets.pad(num_nodes), self.limits)
        packed = shape.pack(rows)
        logits = self.programs.head(self.model, shape, self.head_params, self.state.hidden, packed)
        return Nodes(shape, logits, packed)
