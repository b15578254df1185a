"""Choose an image's size, and resize it as torchvision's antialiased filters do.

Pillow has the same filters with finer weights, and differs by up to two grey levels.
"""

import hashlib
import math
from collections.abc import Callable, Sequence

import numpy as np

from jaxserve.checkpoint.configs.vision import MAX_ASPECT, Vision
from jaxserve.media.data_urls import ShapeError
from jaxserve.request import ImageInput

BAND = 32  # output lines that are computed at a time
# How far each filter reaches, and its weight at a distance within that.
_FILTERS: dict[str, tuple[int, Callable[[np.ndarray], np.ndarray]]] = {
    "bilinear": (1, lambda x: 1 - x),
    "bicubic": (
        2,
        lambda x: np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (((x - 5) * x + 8) * x - 4)),
    ),
    "lanczos": (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
}

Size = tuple[int, int]  # height and width, in pixels


def sizes_for(height: int, width: int, vision: Vision) -> list[Size]:
    """The sizes that an image is resized to, one after the other."""
    side, tile = vision.token_side, vision.tile_side
    if vision.kind == "idefics3":
        first = _with_longest_side(height, width, math.isqrt(vision.max_pixels))
        return [first, _in_whole_tiles(*first, tile) if vision.splits else (tile, tile)]
    if tile:
        return [(tile, tile)]
    if vision.kind == "qwen":
        rows, columns = fit_grid(height, width, side, vision.min_pixels, vision.max_pixels)
    else:
        rows, columns = _filling_grid(height, width, side, vision.max_tokens)
    return [(rows * side, columns * side)]


def _with_longest_side(height: int, width: int, length: int) -> Size:
    aspect = width / height
    other = int(length / aspect if width >= height else length * aspect)
    other = max(other + other % 2, 1)
    return (other, length) if width >= height else (length, other)


def _in_whole_tiles(height: int, width: int, tile: int) -> Size:
    aspect, longest = width / height, -(-max(height, width) // tile) * tile
    other = -(-int(longest / aspect if width >= height else longest * aspect) // tile) * tile
    return (max(other, tile), longest) if width >= height else (longest, max(other, tile))


def _filling_grid(height: int, width: int, side: int, num_tokens: int) -> tuple[int, int]:
    """The most rows and columns of tokens, up to `num_tokens`, that keep the image's aspect."""
    scale = math.sqrt(num_tokens * side**2 / (height * width))
    rows, columns = (math.floor(scale * length / side) for length in (height, width))
    if rows and columns:
        return rows, columns
    longer = min(max(height, width) // min(height, width), num_tokens)
    return (1, longer) if width > height else (longer, 1)


def fit_grid(
    height: int, width: int, side: int, min_pixels: int, max_pixels: int, num_frames: int = 1
) -> tuple[int, int]:
    """The rows and columns of tokens, each `side` pixels square, that an image is resized to.

    `min_pixels` and `max_pixels` bound the total over all frames.
    """
    aspect = max(height, width) / min(height, width)
    if aspect > MAX_ASPECT:
        raise ShapeError(f"its sides are as {aspect:g} to 1, over the limit of {MAX_ASPECT} to 1")
    rows, columns = round(height / side), round(width / side)
    area, rounded = num_frames * height * width, num_frames * rows * columns * side**2
    if rounded > max_pixels:
        scale = math.sqrt(area / max_pixels)
        rows, columns = (max(math.floor(length / scale / side), 1) for length in (height, width))
    elif rounded < min_pixels:
        scale = math.sqrt(min_pixels / area)
        rows, columns = (math.ceil(length * scale / side) for length in (height, width))
    return rows, columns


def image_input_of(frames: Sequence[np.ndarray], side: int) -> ImageInput:
    """Stack resized frames into an `ImageInput`, with a hash of their shape and pixels."""
    stacked = np.stack(frames)
    digest = hashlib.blake2b(str(stacked.shape).encode(), digest_size=16)
    digest.update(stacked.data)
    return ImageInput(
        stacked, (stacked.shape[1] // side, stacked.shape[2] // side), digest.digest()
    )


def resize(pixels: np.ndarray, size: Size, kind: str = "bicubic") -> np.ndarray:
    """Resize u8[height, width, 3]: width first, rounding to u8 after each axis."""
    narrowed = _resize_lines(pixels.swapaxes(0, 1), size[1], kind).swapaxes(0, 1)
    return np.ascontiguousarray(_resize_lines(narrowed, size[0], kind))


def _resize_lines(pixels: np.ndarray, length: int, kind: str) -> np.ndarray:
    """Resize the first axis to `length`. Sums are whole numbers, which float64 holds exactly."""
    if length == len(pixels):
        return pixels
    taps, weights, bits = _filter(len(pixels), length, kind)
    out = np.empty((length, *pixels.shape[1:]), np.uint8)
    for start in range(0, length, BAND):
        band = slice(start, start + BAND)
        first, end = taps[band].min(), taps[band].max() + 1
        matrix = np.zeros((len(taps[band]), end - first))
        np.add.at(matrix, (np.arange(len(matrix))[:, None], taps[band] - first), weights[band])
        lines = pixels[first:end].astype(np.float64, order="C")
        out[band] = np.floor(np.tensordot(matrix / 2**bits, lines, 1) + 0.5).clip(0, 255)
    return out


def _filter(source: int, length: int, kind: str) -> tuple[np.ndarray, np.ndarray, int]:
    """A filter: each output line's source lines, their weights, and the fraction bits.

    The weights are int16 fixed point.
    """
    scale, (reach, weight_at) = source / length, _FILTERS[kind]
    stretch, centres = max(scale, 1), (np.arange(length)[:, None] + 0.5) * scale
    first = np.maximum((centres - reach * stretch + 0.5).astype(int), 0)
    taps = first + np.arange(2 * math.ceil(reach * stretch) + 1)
    x = np.abs((taps - centres + 0.5) / stretch)
    weights = np.where((x < reach) & (taps < source), weight_at(x), 0)
    weights /= weights.sum(axis=1, keepdims=True)
    bits = next((n for n in range(22) if weights.max() * 2 ** (n + 1) + 0.5 >= 2**15), 22)
    return (
        np.minimum(taps, source - 1),
        np.trunc(weights * 2**bits + np.copysign(0.5, weights)),
        bits,
    )
