"""Decode a still image and resize it and cut it into tiles for the vision tower."""

import io
import math
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import PIL.ImageOps

from jaxserve.checkpoint.configs.vision import Vision
from jaxserve.media.data_urls import MediaError, read_data_url
from jaxserve.media.resize import image_input_of, resize, sizes_for
from jaxserve.request import ImageInput

MAX_BYTES, MAX_PIXELS = 8_000_000, 16_000_000
SUBTYPES = ("png", "jpeg", "jpg", "webp")


class Decoded(NamedTuple):
    """What the tower gets of an image: any tiles, row by row, and then the whole."""

    parts: list[ImageInput]
    tiles: tuple[int, int] = (0, 0)  # rows and columns


class Image:
    """An image from a data URL. Only its header is read at first, so it can be refused cheaply."""

    def __init__(self, url: Any, vision: Vision) -> None:
        self._data, self._vision = read_data_url(url, "image", SUBTYPES, MAX_BYTES), vision
        width, height = self._open().size
        if width * height > MAX_PIXELS:
            raise MediaError(f"has {width * height:,} pixels, over the limit of {MAX_PIXELS:,}")
        size, tile = sizes_for(height, width, vision)[-1], vision.tile_side
        self.num_tokens = math.prod(size) // vision.token_side**2
        if tile:
            num_tiles = math.prod(size) // tile**2
            self.num_tokens = (num_tiles + (num_tiles > 1)) * vision.max_tokens
        self.num_pixels = self.num_tokens * vision.token_side**2  # once scaled

    def decode(self, *, as_shown: bool) -> Decoded:
        """Decode to RGB and resize.

        `as_shown` applies EXIF's orientation and puts white behind the image. Otherwise the one
        and any transparency are ignored.
        """
        image, vision = self._open(), self._vision
        try:
            pixels = np.asarray((_as_shown(image) if as_shown else image).convert("RGB"))
        except Exception as error:  # Pillow's decoders raise many kinds
            raise MediaError(f"cannot be decoded: {error}") from error
        for size in sizes_for(len(pixels), pixels.shape[1], vision):
            pixels = resize(pixels, size, vision.filter)
        if not (tile := vision.tile_side):
            return Decoded([image_input_of([pixels], vision.token_side)])
        (rows, columns), squares = (length // tile for length in size), [pixels]
        if rows * columns > 1:
            tiles = pixels.reshape(rows, tile, columns, tile, 3).swapaxes(1, 2)
            squares = [
                *tiles.reshape(-1, tile, tile, 3),
                resize(pixels, (tile, tile), vision.filter),
            ]
        used = tile - tile % vision.token_side
        parts = [image_input_of([square[:used, :used]], vision.token_side) for square in squares]
        return Decoded(parts, (rows, columns) if rows * columns > 1 else (0, 0))

    def _open(self) -> PIL.Image.Image:
        try:
            return PIL.Image.open(io.BytesIO(self._data), formats=["PNG", "JPEG", "WEBP"])
        except PIL.Image.DecompressionBombError as error:
            raise MediaError(f"has more pixels than the limit of {MAX_PIXELS:,}") from error
        except Exception as error:
            raise MediaError("is not a PNG, JPEG or WebP image") from error


def _as_shown(image: PIL.Image.Image) -> PIL.Image.Image:
    image = PIL.ImageOps.exif_transpose(image)
    if not image.has_transparency_data:
        return image
    white = PIL.Image.new("RGBA", image.size, "white")
    return PIL.Image.alpha_composite(white, image.convert("RGBA"))
