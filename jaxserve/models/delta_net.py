"""The Gated DeltaNet layer: projections, gates and a norm around the recurrence."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxserve.checkpoint.configs.records import DeltaNet
from jaxserve.models.layers import RMSNorm
from jaxserve.models.recurrence import DeltaCache, DeltaInputs, run_padded, run_rows
from jaxserve.models.views import LayerView, PackedView, PaddedView
from jaxserve.ops.matrices import Linear
from jaxserve.ops.operations import Operations


class GatedDeltaNet(nn.Module):
    spec: DeltaNet
    eps: float
    ops: Operations

    @nn.compact
    def __call__(
        self, x: Array, cache: DeltaCache | None, view: LayerView
    ) -> tuple[Array, DeltaCache | None]:
        """x: [T, E] -> [T, E], new cache. Only a CacheView has one."""
        delta, zeros = self.spec, nn.initializers.zeros
        heads, group = delta.num_key_heads, delta.group
        # All that belongs to a key head lies together, so one split over J shards the layer.
        num_values = group * delta.value_dim
        projected = Linear(name="in")(x)
        mixed, rest = jnp.split(projected, [delta.conv_width], axis=2)
        gate, strength, step = jnp.split(
            rest.astype(jnp.float32), [num_values, num_values + group], axis=2
        )
        rate = jnp.exp(self.param("A_log", zeros, (heads, group)))
        log_decay = -rate * nn.softplus(step + self.param("dt_bias", zeros, (heads, group)))
        inputs = DeltaInputs(mixed, log_decay, nn.sigmoid(strength))
        conv = self.param("conv", zeros, (delta.conv_tokens, heads, delta.conv_width))
        if isinstance(view, PaddedView):
            out = run_padded(delta, inputs, conv, view)
        else:
            rows = view.rows if isinstance(view, PackedView) else view.recurrent
            out, cache = run_rows(delta, self.ops, inputs, conv, cache, rows)
        out = RMSNorm(self.eps, name="norm")(out) * nn.silu(gate).reshape(out.shape)
        return Linear(name="out")(out.reshape(len(x), -1)), cache
