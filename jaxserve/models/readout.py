"""The first and last stages of a model that reads whole prompts with no KV cache."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.models.decoder import ImageEmbeddings, Inputs, embed, first_inputs
from jaxserve.models.layers import RMSNorm, Stream
from jaxserve.ops.matrices import Linear
from jaxserve.ops.operations import Operations
from pallas_kernels import PackedRows


class PromptEmbedding(nn.Module):
    arch: Architecture
    ops: Operations

    def __call__(
        self, token_ids: Array, positions: Array, images: ImageEmbeddings | None
    ) -> Inputs:
        table: Any = self.get_variable("params", "embedding")
        embedded = embed(self.arch, self.ops, table, token_ids)
        return first_inputs(self.arch, self.ops, embedded, positions, images)


class Readout(nn.Module):
    """Pools each prompt's tokens, and applies any norm, pooler and output matrix in its params."""

    eps: float
    pooling: str

    @nn.compact
    def __call__(self, stream: Stream | Array, rows: PackedRows) -> Array:
        """stream: [T, E] -> f32[R, outputs]."""
        x, params = stream.total if isinstance(stream, Stream) else stream, self.variables["params"]
        norm = RMSNorm(self.eps, name="norm") if "norm" in params else jnp.asarray
        if self.pooling in ("first", "last"):
            x = norm(x[rows.start + (rows.length - 1) * (self.pooling == "last")])
        else:
            ends = jnp.cumsum(rows.length)
            row = (ends <= jnp.arange(len(x))[:, None]).sum(axis=1)
            if self.pooling == "max":
                x = jax.ops.segment_max(norm(x), row, len(ends))
            else:
                x = (
                    jax.ops.segment_sum(norm(x), row, len(ends))
                    / jnp.maximum(rows.length, 1)[:, None]
                )
        if "pooler" in params:
            x = jnp.tanh(Linear(name="pooler")(x).astype(jnp.float32))
        return (Linear(name="readout")(x) if "readout" in params else x).astype(jnp.float32)
