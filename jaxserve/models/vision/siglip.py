"""SigLIP, the tower of SmolVLM, Idefics3 and Gemma 3. It takes squares of one size."""

from collections.abc import Iterator

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxserve.checkpoint.configs.vision import Vision
from jaxserve.checkpoint.tensors import Named, Shape
from jaxserve.models.layers import RMSNorm
from jaxserve.models.vision.parts import Patches, PlainBlock, Stage, mlp_weights
from jaxserve.models.weight_maps.decoder_map import find_prefix
from jaxserve.models.weight_maps.weight import (
    Weight,
    layer_norm,
    norm,
    projection,
    reshaped,
    thirds_by_head,
    within,
)
from jaxserve.ops.matrices import Linear
from jaxserve.ops.operations import bind

Block = PlainBlock
_PREFIXES = [
    f"{outer}{inner}"
    for outer in ("model.", "")
    for inner in ("vision_tower.vision_model.", "vision_tower.", "vision_model.")
]


class Embedding(Stage):
    @nn.compact
    def __call__(self, patches: Patches) -> tuple[Array, None]:
        x = Linear(name="project")(patches.normalised(self.vision)).astype(jnp.float32)
        return x + self.variables["params"]["positions"][*patches.places], None


class Merger(Stage):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        """f32[P, width] -> [tokens, E]. Gemma averages a token's patches; Idefics3 joins them."""
        vision, x = self.vision, self.layer_norm("norm", x)
        if vision.kind == "gemma3":
            x = RMSNorm(vision.norm_eps, self.ops, name="token_norm")(self.mean_of_tokens(x))
        else:
            x = x.reshape(len(x) // vision.merge**2, -1)
        return Linear(name="project")(x)


def weights(vision: Vision, tensors: Named) -> Iterator[Weight]:
    prefix, width, side = find_prefix(tensors, *_PREFIXES), vision.width, vision.table_side
    patch: Shape = width, 3, vision.patch_side, vision.patch_side
    embedding = [
        Weight("project/weight", {"patch_embedding.weight": patch}, reshaped(width, -1)),
        Weight("project/bias", {"patch_embedding.bias": (width,)}),
        Weight(
            "positions", {"position_embedding.weight": (side**2, width)}, reshaped(side, side, -1)
        ),
    ]
    yield from within("embedding/", f"{prefix}embeddings.", embedding)
    for index in range(vision.depth):
        yield from within(f"blocks_{index}/", f"{prefix}encoder.layers.{index}.", _block(vision))
    yield from layer_norm("merger/norm", f"{prefix}post_layernorm", width)
    if vision.kind == "gemma3":
        prefix = find_prefix(tensors, "model.multi_modal_projector.", "multi_modal_projector.")
        yield norm("merger/token_norm", f"{prefix}mm_soft_emb_norm", width, is_zero_centred=True)
        turned: dict[str, Shape] = {
            f"{prefix}mm_input_projection_weight": (width, vision.out_width)
        }
        yield Weight("merger/project/weight", turned, jnp.transpose)
    else:
        name = find_prefix(tensors, "connector.", "model.connector.") + "modality_projection.proj"
        yield from projection(
            "merger/project", width * vision.merge**2, {name: vision.out_width}, None
        )


def _block(vision: Vision) -> Iterator[Weight]:
    width, by_head = vision.width, bind(thirds_by_head, vision.num_heads)
    qkv = {f"self_attn.{part}_proj": width for part in "qkv"}
    yield from projection("qkv", width, qkv, 0, True, by_head)
    yield from projection("out", width, {"self_attn.out_proj": width}, -1, True)
    yield from mlp_weights(("mlp.fc1", "mlp.fc2"), (width, vision.mlp_width, width))
    for name in ("norm1", "norm2"):
        yield from layer_norm(name, f"layer_{name}", width)
