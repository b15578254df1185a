"""LFM2's mixer: a short causal convolution between two gates."""

import functools
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxserve.models.recurrent import RecurrentCache, convolve_padded, convolve_rows
from jaxserve.models.views import POOL_HEAD_AXIS, PackedView, PaddedView
from jaxserve.ops.matrices import Linear, rounded
from jaxserve.ops.operations import Operations


class GatedConvolution(nn.Module):
    ops: Operations

    @nn.compact
    def __call__(
        self, x: Array, cache: RecurrentCache | None, view: Any
    ) -> tuple[Array, RecurrentCache | None]:
        """x: [T, E] -> [T, E], new cache. The view is packed, padded, or one with a cache."""
        ops, weights, parts = self.ops, self.variables["params"]["conv"], POOL_HEAD_AXIS
        before, after, values = jnp.unstack(Linear(name="in")(x).astype(jnp.float32), axis=2)
        inputs = rounded(before * values, ops.dtype)  # as those in a stored window are
        if isinstance(view, PaddedView):
            out = convolve_padded(ops, inputs, weights, view)
        else:
            rows = view.rows if isinstance(view, PackedView) else view.recurrent
            convolve = functools.partial(convolve_rows, ops)
            on_shards = ops.on_shards(convolve, (parts, parts, parts, None), parts)
            out, cache = on_shards(inputs, weights, cache, rows)
        return Linear(name="out")((after * out).reshape(len(x), -1)), cache
