"""What the towers share: patches, and the plain block of a vision transformer."""

from collections.abc import Iterator
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.checkpoint.configs.vision import Vision
from jaxserve.models.layers import LayerNorm
from jaxserve.models.views import PackedView
from jaxserve.models.weight_maps.weight import Weight, projection
from jaxserve.ops.matrices import Linear
from jaxserve.ops.operations import Operations
from pallas_kernels.rope.reference import HeadNorms, Rotation


class Patches(NamedTuple):
    pixels: Array  # u8[P, 3 colours * frames * side * side]
    places: Array  # i32[2, P], row and column in its image
    last_places: Array  # i32[2, P], that image's last row and column

    def normalised(self, vision: Vision) -> Array:
        mean, std = (
            np.repeat(np.float32(255) * np.array(x, np.float32), vision.patch_values // 3)
            for x in (vision.mean, vision.std)
        )
        return (self.pixels - mean) / std


class Stage(nn.Module):
    vision: Vision
    ops: Operations

    def layer_norm(self, name: str, x: Array) -> Array:
        return LayerNorm(self.vision.norm_eps, self.ops, name=name)(x)

    def mean_of_tokens(self, x: Array) -> Array:
        """The mean of each token's patches: f32[P, width] -> f32[tokens, width]."""
        by_token = x.reshape(-1, count := self.vision.merge**2, x.shape[1])
        return self.ops.weighted_sum(by_token, jnp.full(by_token.shape[:2], 1 / count, jnp.float32))


class PlainBlock(Stage):
    @nn.compact
    def __call__(self, x: Array, rotation: Rotation | None, view: PackedView) -> Array:
        """f32[P, width] -> f32[P, width]. Each image is one row of the view."""
        ops, qkv = self.ops, Linear(name="qkv")(self.layer_norm("norm1", x))
        queries, keys, values = (
            ops.split_heads(qkv, HeadNorms(), rotation, group=1, eps=self.vision.norm_eps)
            if rotation
            else jnp.unstack(qkv, axis=2)
        )
        x += Linear(name="out")(view.attend_to(ops, queries, keys, values).reshape(x.shape))
        wide = Linear(name="up")(self.layer_norm("norm2", x))
        return x + Linear(name="down")(ops.activate(wide, function="gelu"))


def mlp_weights(names: tuple[str, str], widths: tuple[int, int, int]) -> Iterator[Weight]:
    """Two matrices with biases. `widths` are those of the input, the middle and the output."""
    yield from projection("up", widths[0], {names[0]: widths[1]}, 0, True)
    yield from projection("down", widths[1], {names[1]: widths[2]}, -1, True)
