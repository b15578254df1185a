"""Qwen3.5's vision tower, in three stages, and its weight map.

The four patches that merge into one token are consecutive. P counts patches.
"""

from collections.abc import Iterator
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.checkpoint.configs.vision import FRAMES, MERGE, Vision
from jaxserve.models.layers import LayerNorm
from jaxserve.models.rope import rotation_on_grid
from jaxserve.models.views import PackedView
from jaxserve.models.weight_maps.weight import Weight, projection, reshaped, within
from jaxserve.ops.matrices import Linear
from jaxserve.ops.operations import Operations, bind
from pallas_kernels.rope.reference import HeadNorms, Rotation

NORM_EPS = 1e-6


class Patches(NamedTuple):
    pixels: Array  # u8[P, 3 colours * FRAMES * side * side]
    places: Array  # i32[2, P], row and column in its image
    last_places: Array  # i32[2, P], that image's last row and column


class PatchEmbedding(nn.Module):
    vision: Vision
    ops: Operations

    @nn.compact
    def __call__(self, patches: Patches) -> tuple[Array, Rotation]:
        """Embed the patches -> f32[P, width], and their RoPE rotation."""
        vision, side = self.vision, self.vision.table_side
        repeats = vision.patch_values // 3
        mean, std = (
            np.repeat(np.float32(255) * np.array(x, np.float32), repeats)
            for x in (vision.mean, vision.std)
        )
        x = Linear(name="project")((patches.pixels - mean) / std)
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
        head_dim = vision.width // vision.num_heads
        return x, rotation_on_grid(self.ops, patches.places, vision.rope_theta, head_dim)


class VisionBlock(nn.Module):
    ops: Operations

    @nn.compact
    def __call__(self, x: Array, rotation: Rotation, view: PackedView) -> Array:
        """f32[P, width] -> f32[P, width]. Each image is one row of the view."""
        ops = self.ops
        qkv = Linear(name="qkv")(LayerNorm(NORM_EPS, ops, name="norm1")(x))
        queries, keys, values = ops.split_heads(qkv, HeadNorms(), rotation, group=1, eps=NORM_EPS)
        x += Linear(name="out")(view.attend_to(ops, queries, keys, values).reshape(x.shape))
        wide = Linear(name="up")(LayerNorm(NORM_EPS, ops, name="norm2")(x))
        return x + Linear(name="down")(ops.activate(wide, function="gelu"))


class Merger(nn.Module):
    """Merges every four patches into one token of the decoder's hidden size."""

    ops: Operations

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """f32[P, width] -> [P / 4, E]."""
        merged = LayerNorm(NORM_EPS, self.ops, name="norm")(x).reshape(len(x) // MERGE**2, -1)
        merged = self.ops.activate(Linear(name="up")(merged), function="erf_gelu")
        return Linear(name="down")(merged)


def vision_weights(vision: Vision, prefix: str) -> Iterator[Weight]:
    width, side = vision.width, vision.table_side
    patch = (width, 3, FRAMES, vision.patch_side, vision.patch_side)
    embedding = [
        Weight("project/weight", {"patch_embed.proj.weight": patch}, reshaped(width, -1)),
        Weight("project/bias", {"patch_embed.proj.bias": (width,)}),
        Weight("positions", {"pos_embed.weight": (side**2, width)}, reshaped(side, side, -1)),
    ]
    yield from within("vision/embedding/", prefix, embedding)
    for index in range(vision.depth):
        yield from within(f"vision/blocks_{index}/", f"{prefix}blocks.{index}.", _block(vision))
    merged = width * MERGE**2
    merger = [*_norm("norm", width), *_mlp("", merged, merged, vision.out_width)]
    yield from within("vision/merger/", f"{prefix}merger.", merger)


def _block(vision: Vision) -> Iterator[Weight]:
    width, by_head = vision.width, bind(_by_head, vision.num_heads)
    yield from projection("qkv", width, {"attn.qkv": 3 * width}, 0, True, by_head)
    yield from projection("out", width, {"attn.proj": width}, -1, True)
    yield from _mlp("mlp.", width, vision.mlp_width, width)
    yield from (*_norm("norm1", width), *_norm("norm2", width))


def _by_head(num_heads: int, qkv: Array) -> Array:
    """[3 * width, ...] -> [heads, 3, head size, ...]."""
    return qkv.reshape(3, num_heads, -1, *qkv.shape[1:]).swapaxes(0, 1)


def _mlp(source: str, in_width: int, width: int, out_width: int) -> Iterator[Weight]:
    yield from projection("up", in_width, {f"{source}linear_fc1": width}, 0, True)
    yield from projection("down", width, {f"{source}linear_fc2": out_width}, -1, True)


def _norm(name: str, width: int) -> Iterator[Weight]:
    yield Weight(f"{name}/scale", {f"{name}.weight": (width,)})
    yield Weight(f"{name}/bias", {f"{name}.bias": (width,)})
