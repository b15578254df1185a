"""Choose an image's size, and resize it as torchvision's antialiased bicubic does.

Pillow's bicubic is the same filter with finer weights, and differs by up to two grey levels.
"""

import hashlib
import math
from collections.abc import Sequence

import numpy as np

from jaxserve.checkpoint.configs.vision import MAX_ASPECT
from jaxserve.media.data_urls import ShapeError
from jaxserve.request import ImageInput

BAND = 32  # output lines that are computed at a time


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


def resize(pixels: np.ndarray, grid: tuple[int, int], side: int) -> np.ndarray:
    """Resize u8[height, width, 3] to the grid: width first, rounding to u8 after each axis."""
    narrowed = _resize_lines(pixels.swapaxes(0, 1), grid[1] * side).swapaxes(0, 1)
    return np.ascontiguousarray(_resize_lines(narrowed, grid[0] * side))


def _resize_lines(pixels: np.ndarray, length: int) -> np.ndarray:
    """Resize the first axis to `length`. Sums are whole numbers, which float64 holds exactly."""
    if length == len(pixels):
        return pixels
    taps, weights, bits = _filter(len(pixels), length)
    out = np.empty((length, *pixels.shape[1:]), np.uint8)
    for start in range(0, length, BAND):
        band = slice(start, start + BAND)
        first, end = taps[band].min(), taps[band].max() + 1
        matrix = np.zeros((len(taps[band]), end - first))
        np.add.at(matrix, (np.arange(len(matrix))[:, None], taps[band] - first), weights[band])
        lines = pixels[first:end].astype(np.float64, order="C")
        out[band] = np.floor(np.tensordot(matrix / 2**bits, lines, 1) + 0.5).clip(0, 255)
    return out


def _filter(source: int, length: int) -> tuple[np.ndarray, np.ndarray, int]:
    """The bicubic filter: each output line's source lines, their weights, and the fraction bits.

    The weights are int16 fixed point.
    """
    scale = source / length
    stretch, centres = max(scale, 1), (np.arange(length)[:, None] + 0.5) * scale
    first = np.maximum((centres - 2 * stretch + 0.5).astype(int), 0)
    taps = first + np.arange(2 * math.ceil(2 * stretch) + 1)
    x = np.abs((taps - centres + 0.5) / stretch)
    cubic = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (((x - 5) * x + 8) * x - 4))
    weights = np.where((x < 2) & (taps < source), cubic, 0)
    weights /= weights.sum(axis=1, keepdims=True)
    bits = next((n for n in range(22) if weights.max() * 2 ** (n + 1) + 0.5 >= 2**15), 22)
    return (
        np.minimum(taps, source - 1),
        np.trunc(weights * 2**bits + np.copysign(0.5, weights)),
        bits,
    )
