"""A checkpoint's vision tower and its preprocessing, read into a record."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from jaxserve.checkpoint.configs.families import family_of
from jaxserve.checkpoint.configs.fields import (
    Config,
    read_count,
    read_group,
    read_list,
    read_number,
    refuse_others,
)
from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.errors import StartError

MAX_ASPECT = 200
MAX_TILED_SIDE = 4096
FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers


@dataclass(frozen=True)
class Vision:
    """How an image becomes tokens.

    Qwen keeps an image's size, within the limits on pixels. Gemma 4 scales it to `max_pixels`.
    Gemma 3 makes it one square tile, and Idefics3 may cut it into several.
    """

    kind: Literal["qwen", "idefics3", "gemma3", "gemma4", "gemma4_unified"]
    depth: int
    width: int
    mlp_width: int
    num_heads: int
    patch_side: int
    merge: int  # patches along each side of a token
    table_side: int  # of the learned positions
    min_pixels: int
    max_pixels: int
    image_id: int
    out_width: int = 0
    mean: tuple[float, ...] = (0.5,) * 3  # of each colour, from 0 to 1
    std: tuple[float, ...] = (0.5,) * 3
    filter: str = "bicubic"
    norm_eps: float = 1e-6
    rope_theta: float = 0
    num_frames: int = 1  # in a patch
    video_id: int | None = None
    frame_ids: tuple[int, ...] = ()  # the tokens before and after an image, in Gemma
    tile_side: int = 0  # in pixels, for a tower that takes only squares
    splits: bool = False  # into tiles, which a small copy of the whole image follows
    deep_blocks: tuple[int, ...] = ()  # whose features are added to the decoder's first layers
    clips: bool = False  # each matrix has limits on its inputs and outputs
    standardises: bool = False  # its features

    def within(self, num_pixels: int) -> "Vision":
        """A copy that scales images down to at most `num_pixels`, or to one tile."""
        if side := self.tile_side:
            num_pixels = (max(math.isqrt(num_pixels) // side, 1) * side) ** 2
        least, most = min(self.min_pixels, num_pixels), min(self.max_pixels, num_pixels)
        return replace(self, min_pixels=least, max_pixels=most)

    @property
    def token_side(self) -> int:
        return self.merge * self.patch_side

    @property
    def head_dim(self) -> int:
        return self.width // self.num_heads

    @property
    def max_tokens(self) -> int:
        """The most tokens of one image or tile.

        Qwen rounds sides up, which can more than double the area of a thin image of the least size.
        """
        if self.tile_side:
            return (self.tile_side // self.token_side) ** 2
        area = self.token_side**2
        thin = 2 * self.min_pixels // area + MAX_ASPECT if self.kind == "qwen" else 1
        return max(self.max_pixels // area, thin)

    @property
    def patch_values(self) -> int:
        return 3 * self.num_frames * self.patch_side**2


def read_vision(config: Config, processor: Config, arch: Architecture) -> Vision | None:
    """The checkpoint's vision tower, or None if it has none that we run.

    `processor` has the settings for images and for videos, as processor_config.json does.
    """
    tower, reader = read_group(config, "vision_config"), _READERS.get(family_of(config))
    if not (tower and reader) or "CausalLM" in str(config.get("architectures")):
        return None
    images, videos = (read_group(processor, f"{kind}_processor") for kind in ("image", "video"))
    try:
        neutral = {"do_resize": (True,), "do_rescale": (True,), "do_pan_and_scan": (False,)}
        refuse_others(images, neutral | {"resample": tuple(FILTERS)})
        vision = reader(config, tower, images)
        if vision.width % (vision.num_heads * (4 if vision.rope_theta else 1)):
            raise StartError("config.json: the vision tower's heads do not divide its width")
        refuse_others(
            tower, {"out_hidden_size": (arch.hidden_size,), "head_dim": (vision.head_dim,)}
        )
        if not vision.kind.startswith("gemma4"):
            mean, std = (_colours(images, videos, key) for key in ("image_mean", "image_std"))
            vision = replace(vision, mean=mean, std=std)
    except StartError as error:
        raise StartError(f"{error}, for images; --language-model-only serves text") from error
    kind = FILTERS.get(images.get("resample") or 0, vision.filter)
    return replace(vision, out_width=arch.hidden_size, filter=kind)


def _qwen(config: Config, tower: Config, images: Config, deep_blocks: Any = ()) -> Vision:
    fixed = {"spatial_merge_size": (2,), "temporal_patch_size": (2,), "in_channels": (3,)}
    refuse_others(tower, fixed | {"hidden_act": ("gelu_pytorch_tanh",)})
    if family_of(config).startswith("qwen3_5"):
        refuse_others(tower, {"deepstack_visual_indexes": ([],)})
    size = read_group(images, "size")
    return Vision(
        "qwen",
        depth=read_count(tower, "depth", 27),
        width=read_count(tower, "hidden_size", 1152),
        mlp_width=read_count(tower, "intermediate_size", 4304),
        num_heads=read_count(tower, "num_heads", 16),
        patch_side=read_count(tower, "patch_size", 16),
        merge=2,
        table_side=math.isqrt(read_count(tower, "num_position_embeddings", 2304)),
        min_pixels=read_count(images, "min_pixels", read_count(size, "shortest_edge", 2**16)),
        max_pixels=read_count(images, "max_pixels", read_count(size, "longest_edge", 2**24)),
        image_id=read_count(config, "image_token_id", 248_056),
        video_id=read_count(config, "video_token_id", 248_057),
        rope_theta=read_count(read_group(tower, "rope_parameters"), "rope_theta", 10_000),
        num_frames=2,
        deep_blocks=tuple(deep_blocks),
    )


def _qwen3_vl(config: Config, tower: Config, images: Config) -> Vision:
    key = "deepstack_visual_indexes"
    blocks = read_list({key: [8, 16, 24], **tower}, key, None, int)
    vision = _qwen(
        {"image_token_id": 151_655, "video_token_id": 151_656, **config}, tower, images, blocks
    )
    if blocks != sorted({*blocks} & {*range(vision.depth)}):
        raise StartError(f"config.json: {key} must name blocks of the tower, in order")
    return vision


def _siglip(kind: Any, tower: Config, merge: Callable[[int], int], image_id: int) -> Vision:
    """`merge` gives the patches along a token's side, from those along the image's."""
    refuse_others(tower, {"hidden_act": ("gelu_pytorch_tanh",), "num_channels": (3,)})
    side, patch_side = read_count(tower, "image_size", 224), read_count(tower, "patch_size")
    if not (count := merge(side // patch_side)) or side // patch_side % count:
        raise StartError("config.json: the vision tower's patches do not make whole tokens")
    return Vision(
        kind,
        depth=read_count(tower, "num_hidden_layers", 12),
        width=read_count(tower, "hidden_size"),
        mlp_width=read_count(tower, "intermediate_size", 3072),
        num_heads=read_count(tower, "num_attention_heads"),
        patch_side=patch_side,
        merge=count,
        table_side=side // patch_side,
        min_pixels=side**2,
        max_pixels=side**2,
        image_id=image_id,
        norm_eps=read_number(tower, "layer_norm_eps", 1e-6),
        tile_side=side,
    )


def _idefics3(config: Config, tower: Config, images: Config) -> Vision:
    tower = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32, **tower}
    merge = read_count(config, "scale_factor", 2)
    vision = _siglip(
        "idefics3", tower, lambda _: merge, read_count(config, "image_token_id", 128_257)
    )
    refuse_others(images, {"max_image_size": ({"longest_edge": vision.tile_side},)})
    longest = read_count(read_group(images, "size"), "longest_edge", 4 * vision.tile_side)
    return replace(
        vision,
        max_pixels=min(longest, MAX_TILED_SIDE) ** 2,
        filter="lanczos",
        splits=images.get("do_image_splitting") is not False,
    )


def _gemma3(config: Config, tower: Config, images: Config) -> Vision:
    tower = {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16, **tower}
    num_tokens = math.isqrt(read_count(config, "mm_tokens_per_image", 256))
    image_id = read_count(config, "image_token_index", 262_144)
    vision = _siglip("gemma3", tower, lambda num_patches: num_patches // num_tokens, image_id)
    frame = (
        read_count(config, "boi_token_index", 255_999),
        read_count(config, "eoi_token_index", 256_000),
    )
    return replace(vision, filter="bilinear", frame_ids=frame)


def _gemma4(config: Config, tower: Config, images: Config) -> Vision:
    num_heads = read_count(tower, "num_attention_heads", 12)
    fixed = {"hidden_activation": ("gelu_pytorch_tanh",), "attention_bias": (False,)}
    refuse_others(tower, fixed | {"num_key_value_heads": (num_heads,)})
    refuse_others(images, {"do_normalize": (False,)})
    patch_side, merge = (
        read_count(tower, "patch_size", 16),
        read_count(tower, "pooling_kernel_size", 3),
    )
    return Vision(
        "gemma4",
        depth=read_count(tower, "num_hidden_layers", 16),
        width=read_count(tower, "hidden_size", 768),
        mlp_width=read_count(tower, "intermediate_size", 3072),
        num_heads=num_heads,
        patch_side=patch_side,
        merge=merge,
        table_side=read_count(tower, "position_embedding_size", 10_240),
        min_pixels=1,
        max_pixels=read_count(images, "max_soft_tokens", 280) * (merge * patch_side) ** 2,
        image_id=read_count(config, "image_token_id", 258_880),
        norm_eps=read_number(tower, "rms_norm_eps", 1e-6),
        rope_theta=read_number(read_group(tower, "rope_parameters"), "rope_theta", 100),
        frame_ids=(
            read_count(config, "boi_token_id", 255_999),
            read_count(config, "eoi_token_id", 258_882),
        ),
        clips=bool(tower.get("use_clipped_linears")),
        standardises=bool(tower.get("standardize")),
    )


def _gemma4_unified(config: Config, tower: Config, images: Config) -> Vision:
    """It has no blocks, and a token is one large patch."""
    vision = _gemma4(config, tower, images)
    return replace(
        vision,
        kind="gemma4_unified",
        depth=0,
        width=read_count(tower, "mm_embed_dim", 3840),
        num_heads=1,
        patch_side=vision.token_side,
        merge=1,
        table_side=read_count(tower, "mm_posemb_size", 1120),
        mean=(0,) * 3,
        std=(1,) * 3,
        rope_theta=0,
    )


def _colours(images: Config, videos: Config, key: str) -> tuple[float, ...]:
    values = images.get(key) or [0.5] * 3
    if not isinstance(values, list) or [isinstance(v, int | float) for v in values] != [True] * 3:
        raise StartError(f"preprocessor_config.json: {key} must be three numbers, not {values!r}")
    if videos.get(key) not in (values, None):
        raise StartError(f"video_preprocessor_config.json: {key} differs from that for images")
    return tuple(values)


_READERS: dict[str, Callable[[Config, Config, Config], Vision]] = {
    "qwen3_5": _qwen,
    "qwen3_5_moe": _qwen,
    "qwen3_vl": _qwen3_vl,
    "qwen3_vl_moe": _qwen3_vl,
    "idefics3": _idefics3,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gemma4_unified": _gemma4_unified,
}
