"""The two ends of a decision model. Between them lie the decoder's layers, with no cache."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxserve.architectures.records import Architecture
from jaxserve.models.decoder import Pictures, first_inputs
from jaxserve.models.layers import RMSNorm, Stream
from jaxserve.models.linear import Linear, look_up
from jaxserve.models.operations import Operations
from pallas_kernels.rope_xla import Rotation


class PromptEmbedding(nn.Module):
    arch: Architecture
    ops: Operations

    def __call__(
        self, token_ids: Array, positions: Array, pictures: Pictures | None
    ) -> tuple[Stream, Rotation]:
        table: Any = self.get_variable("params", "embedding")
        return first_inputs(self.arch, self.ops, look_up(table, token_ids), positions, pictures)


class Readout(nn.Module):
    arch: Architecture

    @nn.compact
    def __call__(self, stream: Stream, last: Array) -> Array:
        """last: i32[R], each prompt's last token -> f32[R, codes]."""
        normed = RMSNorm(self.arch.norm_eps, name="norm")(stream.total[last])
        return Linear(name="readout")(normed).astype(jnp.float32)
