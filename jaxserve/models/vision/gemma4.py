"""Gemma 4's tower. Its unified model has no blocks, and norms around its embedding instead."""

from collections.abc import Iterator

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxserve.checkpoint.configs.vision import Vision
from jaxserve.checkpoint.tensors import Named, Shape
from jaxserve.models.layers import LayerNorm, RMSNorm
from jaxserve.models.rope import rotation_on_grid
from jaxserve.models.views import PackedView
from jaxserve.models.vision.parts import Patches, Stage
from jaxserve.models.weight_maps.decoder_map import find_prefix
from jaxserve.models.weight_maps.weight import (
    Weight,
    layer_norm,
    norm,
    projection,
    reshaped,
    within,
)
from jaxserve.ops.matrices import Linear
from jaxserve.ops.operations import bind
from pallas_kernels.rope.reference import HeadNorms, Rotation

UNIFIED_EPS = 1e-5
_NORMS = {
    "attention_norm": "input_layernorm",
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
_LIMITS = "input_min", "input_max", "output_min", "output_max"


class Embedding(Stage):
    @nn.compact
    def __call__(self, patches: Patches) -> tuple[Array, Rotation | None]:
        vision, ops, params = self.vision, self.ops, self.variables["params"]

        def normed(name: str, x: Array) -> Array:
            return LayerNorm(UNIFIED_EPS, ops, name=name)(x) if name in params else x

        by_colour = patches.normalised(vision).reshape(len(patches.pixels), 3, -1)
        pixels = normed("pixel_norm", by_colour.swapaxes(1, 2).reshape(len(by_colour), -1))
        x, places = normed("patch_norm", Linear(name="project")(pixels)), patches.places[::-1]
        by_axis = params["positions"].at[jnp.arange(2)[:, None], places].get(mode="clip")
        x = normed("norm", x + (by_axis[0].astype(jnp.float32) + by_axis[1]))
        if not vision.depth:
            return x, None
        rotation = rotation_on_grid(ops, places, vision.rope_theta, vision.head_dim)
        gain = jnp.full(len(x), vision.head_dim**0.5, jnp.float32)  # scores are not scaled
        return x, rotation._replace(query_gain=gain)


class Block(Stage):
    @nn.compact
    def __call__(self, x: Array, rotation: Rotation, view: PackedView) -> Array:
        """f32[P, width] -> f32[P, width]. Each image is one row of the view."""
        vision, ops, params = self.vision, self.ops, self.variables["params"]

        def project(name: str, inputs: Array) -> Array:
            if not vision.clips:
                return Linear(name=name)(inputs)
            limits = params[name]["limits"]
            out = Linear(name=name)(jnp.clip(inputs, *limits[:2]))
            return jnp.clip(out, *limits[2:]).astype(out.dtype)

        def normed(name: str, values: Array) -> Array:
            return RMSNorm(vision.norm_eps, ops, name=name)(values)

        inputs = normed("attention_norm", x)
        qkv = jnp.stack([project(name, inputs) for name in "qkv"], axis=2)
        scales = params["q_norm"]["scale"], params["k_norm"]["scale"]
        norms = HeadNorms(*scales, jnp.ones(vision.head_dim, jnp.float32))
        queries, keys, values = ops.split_heads(qkv, norms, rotation, group=1, eps=vision.norm_eps)
        attended = view.attend_to(ops, queries, keys, values).reshape(x.shape)
        x += normed("attention_output_norm", project("o", attended))
        inputs = normed("mlp_norm", x)
        wide = ops.activate(project("gate", inputs), project("up", inputs), function="gelu")
        return x + normed("mlp_output_norm", project("down", wide))


class Merger(Stage):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        """f32[P, width] -> [tokens, E]."""
        vision, params = self.vision, self.variables["params"]
        if vision.depth:
            x = self.mean_of_tokens(x * vision.width**0.5)
        if vision.standardises:
            x = (x - params["std_bias"]) * params["std_scale"]
        ones = jnp.ones(vision.width, jnp.float32)
        return Linear(name="project")(self.ops.rms_norm(x, ones, eps=vision.norm_eps))


def weights(vision: Vision, tensors: Named) -> Iterator[Weight]:
    output = find_prefix(
        tensors, "model.embed_vision.multimodal_embedder.", "embed_vision.", "model.embed_vision."
    )
    widths = {f"{output}embedding_projection": vision.out_width}
    yield from projection("merger/project", vision.width, widths, None)
    if vision.kind == "gemma4_unified":
        prefix = find_prefix(
            tensors, "model.vision_embedder.", "vision_embedder.", "model.embed_vision."
        )
        yield from within("embedding/", prefix, _unified_embedding(vision))
        return
    prefix = find_prefix(tensors, "vision_tower.", "model.vision_tower.")
    embedding = [
        *projection("project", vision.patch_values, {"input_proj": vision.width}, None),
        Weight("positions", {"position_embedding_table": (2, vision.table_side, vision.width)}),
    ]
    yield from within("embedding/", f"{prefix}patch_embedder.", embedding)
    for index in range(vision.depth):
        yield from within(f"blocks_{index}/", f"{prefix}encoder.layers.{index}.", _block(vision))
    for name in ("std_bias", "std_scale") * vision.standardises:
        yield Weight(f"merger/{name}", {prefix + name: (vision.width,)}, is_exact=True)


def _unified_embedding(vision: Vision) -> Iterator[Weight]:
    width = vision.width
    yield from layer_norm("pixel_norm", "patch_ln1", vision.patch_values)
    yield from projection("project", vision.patch_values, {"patch_dense": width}, None, True)
    yield from layer_norm("patch_norm", "patch_ln2", width)
    table: dict[str, Shape] = {"pos_embedding": (vision.table_side, 2, width)}
    yield Weight("positions", table, bind(jnp.transpose, axes=(1, 0, 2)))
    yield from layer_norm("norm", "pos_norm", width)


def _block(vision: Vision) -> Iterator[Weight]:
    width, wide, heads = vision.width, vision.mlp_width, (vision.num_heads, vision.head_dim)
    paired, plain = bind(_axes_interleaved, heads), reshaped(*heads, -1)
    for name, depth, out_width, axis, arrange in (
        ("self_attn.q", width, width, 0, paired),
        ("self_attn.k", width, width, 0, paired),
        ("self_attn.v", width, width, 0, plain),
        ("self_attn.o", width, width, -1, jnp.asarray),
        ("mlp.gate", width, wide, 0, jnp.asarray),
        ("mlp.up", width, wide, 0, jnp.asarray),
        ("mlp.down", wide, width, -1, jnp.asarray),
    ):
        path = name.partition(".")[2]
        yield from projection(path, depth, {f"{name}_proj.linear": out_width}, axis, False, arrange)
        if vision.clips:
            limits: dict[str, Shape] = {f"{name}_proj.{limit}": () for limit in _LIMITS}
            yield Weight(f"{path}/limits", limits, _stacked, is_exact=True)
    for name in ("q_norm", "k_norm"):
        scale = norm(name, f"self_attn.{name}", vision.head_dim)
        yield scale._replace(arrange=bind(_axes_interleaved, heads[1:]))
    yield from (norm(path, name, width) for path, name in _NORMS.items())


def _axes_interleaved(shape: Shape, rows: Array) -> Array:
    """Give rows this shape, with each head's reordered for RoPE that pairs its two halves.

    The checkpoint has a half for each axis of the image, and pairs dimensions within that.
    """
    by_axis = rows.reshape(-1, 2, 2, shape[-1] // 4, *rows.shape[1:])
    return by_axis.swapaxes(1, 2).reshape(*shape, *rows.shape[1:])


def _stacked(*numbers: Array) -> Array:
    return jnp.stack(numbers)
