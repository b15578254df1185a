"""Decode a still image and resize it for the vision tower."""

import io
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageOps

from jaxserve.checkpoint.configs.vision import Vision
from jaxserve.media.data_urls import MediaError, read_data_url
from jaxserve.media.resize import fit_grid, image_input_of, resize
from jaxserve.request import ImageInput

MAX_BYTES, MAX_PIXELS = 8_000_000, 16_000_000
SUBTYPES = ("png", "jpeg", "jpg", "webp")


class Image:
    """An image from a data URL. Only its header is read at first, so it can be refused cheaply."""

    def __init__(self, url: Any, vision: Vision) -> None:
        self._data, self._vision = read_data_url(url, "image", SUBTYPES, MAX_BYTES), vision
        width, height = self._open().size
        if width * height > MAX_PIXELS:
            raise MediaError(f"has {width * height:,} pixels, over the limit of {MAX_PIXELS:,}")
        rows, columns = self._grid(height, width)
        self.num_tokens = rows * columns
        self.num_pixels = self.num_tokens * vision.token_side**2  # once scaled

    def decode(self, *, upright: bool) -> ImageInput:
        """Decode and resize to RGB, dropping transparency. `upright` applies EXIF orientation."""
        image, side = self._open(), self._vision.token_side
        try:
            pixels = np.asarray(
                (PIL.ImageOps.exif_transpose(image) if upright else image).convert("RGB")
            )
        except Exception as error:  # Pillow's decoders raise many kinds
            raise MediaError(f"cannot be decoded: {error}") from error
        return image_input_of([resize(pixels, self._grid(*pixels.shape[:2]), side)], side)

    def _grid(self, height: int, width: int) -> tuple[int, int]:
        vision = self._vision
        return fit_grid(height, width, vision.token_side, vision.min_pixels, vision.max_pixels)

    def _open(self) -> PIL.Image.Image:
        try:
            return PIL.Image.open(io.BytesIO(self._data), formats=["PNG", "JPEG", "WEBP"])
        except PIL.Image.DecompressionBombError as error:
            raise MediaError(f"has more pixels than the limit of {MAX_PIXELS:,}") from error
        except Exception as error:
            raise MediaError("is not a PNG, JPEG or WebP image") from error
