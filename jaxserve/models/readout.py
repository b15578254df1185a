"""The first and last stages of a model that reads whole prompts with no KV cache."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.checkpoint.configs.retrieval import DenseModule
from jaxserve.models.decoder import ImageEmbeddings, Inputs, embed, first_inputs
from jaxserve.models.layers import LayerNorm, RMSNorm, Stream
from jaxserve.ops.matrices import Linear, rounded
from jaxserve.ops.operations import Operations
from jaxserve.ops.references import token_rows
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
    """Pools each prompt's tokens, and applies any norm, pooler and matrices in its params."""

    arch: Architecture
    ops: Operations
    pooling: str = "last"
    dense: tuple[DenseModule, ...] = ()
    dtype: str = "float32"  # to which the output matrix's input and result are rounded

    @nn.compact
    def __call__(self, stream: Stream | Array, rows: PackedRows) -> Array:
        """stream: [T, E] -> f32[R, outputs]."""
        x, params = stream.total if isinstance(stream, Stream) else stream, self.variables["params"]
        eps, kind = self.arch.norm_eps, LayerNorm if self.arch.bert else RMSNorm
        norm = kind(eps, self.ops, name="norm") if "norm" in params else jnp.asarray
        if self.pooling in ("first", "last"):
            x = norm(x[rows.start + (rows.length - 1) * (self.pooling == "last")])
        elif self.pooling == "max":
            x = jax.ops.segment_max(norm(x), token_rows(rows.length, len(x)), len(rows.length))
        else:
            sums = self.ops.segment_sum(norm(x), rows.start, rows.length)
            x = sums / jnp.maximum(rows.length, 1)[:, None]
        for at, dense in enumerate(self.dense):
            x = Linear(name=f"dense_{at}")(x)
            x = self.ops.activate(x, function="tanh") if dense.has_tanh else x
        if "pooler_norm" in params:
            x = self.ops.activate(Linear(name="pooler")(x), function="erf_gelu")
            x = LayerNorm(eps, self.ops, name="pooler_norm")(x)
        elif "pooler" in params:
            x = self.ops.activate(Linear(name="pooler")(x), function="tanh")
        if "readout" in params:
            dtype = jnp.dtype(self.dtype)
            x = rounded(Linear(name="readout")(rounded(x, dtype)), dtype)
        return x.astype(jnp.float32)
