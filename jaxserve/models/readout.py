"""The two ends of a decision model. Between them lie the decoder's layers, with no cache."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxserve.architectures.records import Architecture
from jaxserve.models.decoder import Inputs, Pictures, embed, first_inputs
from jaxserve.models.layers import RMSNorm, Stream
from jaxserve.models.linear import Linear
from jaxserve.models.operations import Operations


class PromptEmbedding(nn.Module):
    arch: Architecture
    ops: Operations

    def __call__(self, token_ids: Array, positions: Array, pictures: Pictures | None) -> Inputs:
        table: Any = self.get_variable("params", "embedding")
        embedded = embed(self.arch, self.ops, table, token_ids)
        return first_inputs(self.arch, self.ops, embedded, positions, pictures)


class Readout(nn.Module):
    arch: Architecture

    @nn.compact
    def __call__(self, stream: Stream, last: Array) -> Array:
        """last: i32[R], each prompt's last token -> f32[R, codes]."""
        normed = RMSNorm(self.arch.norm_eps, name="norm")(stream.total[last])
        return Linear(name="readout")(normed).astype(jnp.float32)
