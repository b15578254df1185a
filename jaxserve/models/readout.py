"""The two ends of a decision model. Between them lie the decoder's layers, with no cache."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxserve.architectures.records import Architecture
from jaxserve.models.decoder import Pictures, first_inputs
from jaxserve.models.layers import RMSNorm, linear
from jaxserve.models.rope import Rotation


class PromptEmbedding(nn.Module):
    arch: Architecture

    @nn.compact
    def __call__(
        self, token_ids: Array, positions: Array, pictures: Pictures | None
    ) -> tuple[Array, Rotation]:
        shape = (self.arch.vocab_size, self.arch.hidden_size)
        table = self.param("embedding", nn.initializers.zeros, shape)
        embedded = table.at[token_ids].get(mode="fill", fill_value=0)  # zeros for padding
        return first_inputs(self.arch, embedded, positions, pictures)


class Readout(nn.Module):
    arch: Architecture
    num_codes: int

    @nn.compact
    def __call__(self, x: Array, last: Array) -> Array:
        """x: f32[T, E]; last: i32[R], each prompt's last token -> f32[R, codes]."""
        kernel = self.param("readout", nn.initializers.zeros, (x.shape[1], self.num_codes))
        return linear(RMSNorm(self.arch.norm_eps, name="norm")(x[last]), kernel).astype(jnp.float32)
