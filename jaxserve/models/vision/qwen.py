"""The tower of Qwen3-VL and Qwen3.5, which takes images of any size."""

from collections.abc import Iterator

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.checkpoint.configs.vision import Vision
from jaxserve.checkpoint.tensors import Named
from jaxserve.models.rope import rotation_on_grid
from jaxserve.models.vision.parts import Patches, PlainBlock, Stage, mlp_weights
from jaxserve.models.weight_maps.decoder_map import find_prefix
from jaxserve.models.weight_maps.weight import (
    Weight,
    layer_norm,
    projection,
    reshaped,
    thirds_by_head,
    within,
)
from jaxserve.ops.matrices import Linear
from jaxserve.ops.operations import bind
from pallas_kernels.rope.reference import Rotation

Block = PlainBlock
_MLP = "linear_fc1", "linear_fc2"


class Embedding(Stage):
    @nn.compact
    def __call__(self, patches: Patches) -> tuple[Array, Rotation]:
        """Embed the patches -> f32[P, width], and their RoPE rotation."""
        vision, side = self.vision, self.vision.table_side
        x = Linear(name="project")(patches.normalised(vision))
        # The table of learned positions is stretched over the image, corner to corner.
        table = self.param("positions", nn.initializers.zeros, (side, side, vision.width))
        spans = jnp.maximum(patches.last_places, 1)
        low, rest = jnp.divmod(patches.places * (side - 1), spans)
        shares = 1 - rest / spans, rest / spans
        corners, weights = [], []
        for down, right in np.ndindex(2, 2):
            corners.append(table.at[low[0] + down, low[1] + right].get(mode="clip"))
            weights.append(shares[down][0] * shares[right][1])
        x += self.ops.weighted_sum(jnp.stack(corners, axis=1), jnp.stack(weights, axis=1))
        return x, rotation_on_grid(self.ops, patches.places, vision.rope_theta, vision.head_dim)


class Merger(Stage):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        """f32[P, width] -> [P / 4, E]. The norm for deep features spans all four patches."""
        norm_width = len(self.variables["params"]["norm"]["scale"])
        normed = self.layer_norm("norm", x.reshape(-1, norm_width))
        merged = Linear(name="up")(normed.reshape(len(x) // self.vision.merge**2, -1))
        return Linear(name="down")(self.ops.activate(merged, function="erf_gelu"))


def weights(vision: Vision, tensors: Named) -> Iterator[Weight]:
    prefix = find_prefix(tensors, "visual.", "model.visual.")
    width, side = vision.width, vision.table_side
    patch = (width, 3, vision.num_frames, vision.patch_side, vision.patch_side)
    embedding = [
        Weight("project/weight", {"patch_embed.proj.weight": patch}, reshaped(width, -1)),
        Weight("project/bias", {"patch_embed.proj.bias": (width,)}),
        Weight("positions", {"pos_embed.weight": (side**2, width)}, reshaped(side, side, -1)),
    ]
    yield from within("embedding/", prefix, embedding)
    for index in range(vision.depth):
        yield from within(f"blocks_{index}/", f"{prefix}blocks.{index}.", _block(vision))
    merged = width * vision.merge**2
    mlp = [*mlp_weights(_MLP, (merged, merged, vision.out_width))]
    yield from within("merger/", f"{prefix}merger.", [*layer_norm("norm", "norm", width), *mlp])
    for at, block in enumerate(vision.deep_blocks):
        deep = [*layer_norm("norm", "norm", merged), *mlp]
        yield from within(f"merger_{block}/", f"{prefix}deepstack_merger_list.{at}.", deep)


def _block(vision: Vision) -> Iterator[Weight]:
    width, by_head = vision.width, bind(thirds_by_head, vision.num_heads)
    yield from projection("qkv", width, {"attn.qkv": 3 * width}, 0, True, by_head)
    yield from projection("out", width, {"attn.proj": width}, -1, True)
    yield from within("", "mlp.", mlp_weights(_MLP, (width, vision.mlp_width, width)))
    for name in ("norm1", "norm2"):
        yield from layer_norm(name, name, width)
