"""A checkpoint's vision tower and its preprocessing, read into a record."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jaxserve.checkpoint.configs.fields import read_count, read_group
from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.errors import StartError

MERGE = 2  # patches along each side of a token
FRAMES = 2  # in a patch
MAX_ASPECT = 200


@dataclass(frozen=True)
class Vision:
    depth: int
    width: int
    mlp_width: int
    num_heads: int
    out_width: int
    patch_side: int
    table_side: int  # of the learned positions
    rope_theta: float
    mean: tuple[float, ...]  # of each colour, from 0 to 1
    std: tuple[float, ...]
    min_pixels: int
    max_pixels: int
    image_id: int
    video_id: int

    def within(self, num_pixels: int) -> "Vision":
        """A copy that scales images down to at most `num_pixels`."""
        least, most = min(self.min_pixels, num_pixels), min(self.max_pixels, num_pixels)
        return replace(self, min_pixels=least, max_pixels=most)

    @property
    def token_side(self) -> int:
        return MERGE * self.patch_side

    @property
    def max_tokens(self) -> int:
        """The most tokens of one image.

        Rounding its sides up can more than double the area of a long, thin image of the least size.
        """
        area = self.token_side**2
        return max(self.max_pixels // area, 2 * self.min_pixels // area + MAX_ASPECT)

    @property
    def patch_values(self) -> int:
        return 3 * FRAMES * self.patch_side**2


def read_vision(
    config: Mapping[str, Any], processor: Mapping[str, Any], arch: Architecture
) -> Vision | None:
    """The checkpoint's vision tower, or None if it has none that we run.

    `processor` has the settings for images and for videos, as processor_config.json does.
    """
    tower = read_group(config, "vision_config")
    has_axes = arch.delta or any(rope.sections for rope in arch.ropes)  # as Qwen3.5 alone has
    if not tower or not has_axes or "CausalLM" in str(config.get("architectures")):
        return None
    fixed = {
        "spatial_merge_size": MERGE,
        "temporal_patch_size": FRAMES,
        "in_channels": 3,
        "hidden_act": "gelu_pytorch_tanh",
        "deepstack_visual_indexes": [],
        "out_hidden_size": arch.hidden_size,
    }
    for key, wanted in fixed.items():
        if tower.get(key) not in (wanted, None):
            raise StartError(f"config.json: vision_config.{key} = {tower[key]} is not supported")
    width, num_heads = read_count(tower, "hidden_size", 1152), read_count(tower, "num_heads", 16)
    if width % (4 * num_heads):
        raise StartError("config.json: the vision tower's head size must be a multiple of 4")
    images, videos = (read_group(processor, f"{kind}_processor") for kind in ("image", "video"))
    size = read_group(images, "size")
    return Vision(
        depth=read_count(tower, "depth", 27),
        width=width,
        mlp_width=read_count(tower, "intermediate_size", 4304),
        num_heads=num_heads,
        out_width=arch.hidden_size,
        patch_side=read_count(tower, "patch_size", 16),
        table_side=math.isqrt(read_count(tower, "num_position_embeddings", 2304)),
        rope_theta=read_count(read_group(tower, "rope_parameters"), "rope_theta", 10_000),
        mean=_colours(images, videos, "image_mean"),
        std=_colours(images, videos, "image_std"),
        min_pixels=read_count(images, "min_pixels", read_count(size, "shortest_edge", 2**16)),
        max_pixels=read_count(images, "max_pixels", read_count(size, "longest_edge", 2**24)),
        image_id=read_count(config, "image_token_id", 248_056),
        video_id=read_count(config, "video_token_id", 248_057),
    )


def _colours(images: Mapping[str, Any], videos: Mapping[str, Any], key: str) -> tuple[float, ...]:
    values = images.get(key) or [0.5] * 3
    if not isinstance(values, list) or [isinstance(v, int | float) for v in values] != [True] * 3:
        raise StartError(f"preprocessor_config.json: {key} must be three numbers, not {values!r}")
    if videos.get(key) not in (values, None):
        raise StartError(f"video_preprocessor_config.json: {key} differs from that for images")
    return tuple(values)
