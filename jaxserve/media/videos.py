"""Sample and resize a video's frames as D3's reference does. This needs the extra `video`."""

import contextlib
import importlib.util
import io
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxserve.checkpoint.configs.vision import Vision
from jaxserve.media.data_urls import MediaError, read_data_url
from jaxserve.media.resize import fit_grid, image_input_of, resize
from jaxserve.processes import exported
from jaxserve.request import ImageInput

MAX_BYTES, MAX_SECONDS, MAX_FRAME_PIXELS = 32_000_000, 300, 8_294_400
SUBTYPES = ("mp4", "webm", "quicktime", "x-matroska")
SAMPLES_A_SECOND, MIN_SAMPLES, MAX_SAMPLES = 2, 4, 32
MIN_PIXELS, MAX_PIXELS_A_FRAME = 4096, 200_704
# FFmpeg also reads playlists, which name files and URLs for it to open.
_FFMPEG_OPTIONS = "format_whitelist;mov,matroska|protocol_whitelist;none"


def can_read_videos() -> bool:
    return importlib.util.find_spec("cv2") is not None


class Video:
    """A video from a data URL.

    `num_tokens` is computed from its header. Frames that prove undecodable can only lower the
    count.
    """

    def __init__(self, url: Any, vision: Vision) -> None:
        self._data, self._side = read_data_url(url, "video", SUBTYPES, MAX_BYTES), vision.token_side
        with self._open() as (cv2, capture):
            self._size = (
                int(capture.get(cv2.CAP_PROP_FRAME_HEIGHT)),
                int(capture.get(cv2.CAP_PROP_FRAME_WIDTH)),
            )
            _check_frame(*self._size)
            rate, count = capture.get(cv2.CAP_PROP_FPS), capture.get(cv2.CAP_PROP_FRAME_COUNT)
            self._rate = rate if 0.1 <= rate <= 1000 else 24
            if not 0 < count < math.inf:
                count = 0
                while count <= MAX_SECONDS * self._rate and capture.grab():
                    count += 1
        if count / self._rate > MAX_SECONDS:
            raise MediaError(f"is longer than the limit of {MAX_SECONDS} seconds")
        self._indices = sample_indices(int(count), self._rate)
        self.num_tokens = -(-len(self._indices) // 2) * math.prod(self._grid(len(self._indices)))

    def decode(self) -> list[tuple[float, ImageInput]]:
        """Decode the sampled frames, and return (time in seconds, image) for each pair of them."""
        planned = self._grid(len(self._indices))
        frames = self._frames(planned)
        if (grid := self._grid(len(frames))) != planned:
            frames = self._frames(grid)
        frames += frames[-1:] * (len(frames) % 2)
        return [
            ((a / self._rate + b / self._rate) / 2, image_input_of([first, second], self._side))
            for (a, first), (b, second) in zip(frames[::2], frames[1::2], strict=True)
        ]

    def _frames(self, grid: tuple[int, int]) -> list[tuple[int, np.ndarray]]:
        frames, size = [], (grid[0] * self._side, grid[1] * self._side)
        with self._open() as (_, capture):
            for index in range(self._indices[-1] + 1):
                if not capture.grab():
                    break
                if index in self._indices and (frame := capture.retrieve()[1]) is not None:
                    _check_frame(*frame.shape[:2])
                    frames.append((index, resize(frame[:, :, ::-1], size)))
        return frames

    def _grid(self, num_frames: int) -> tuple[int, int]:
        if not num_frames:
            raise MediaError("has no frame that can be decoded")
        num_frames += num_frames % 2
        scale = max(self._side / min(self._size), 1)
        height, width = (int(length * scale) for length in self._size)
        max_pixels = MAX_PIXELS_A_FRAME * num_frames
        return fit_grid(height, width, self._side, MIN_PIXELS, max_pixels, num_frames)

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[Any, Any]]:
        with _opencv_settings():
            import cv2

            stream: Any = io.BytesIO(self._data)
            capture = cv2.VideoCapture(stream, cv2.CAP_FFMPEG, [])
        try:
            if not capture.isOpened():
                raise MediaError(
                    "is not an MP4, QuickTime, WebM or Matroska video that can be read"
                )
            yield cv2, capture
        finally:
            capture.release()


def _opencv_settings() -> contextlib.AbstractContextManager[None]:
    """Set OpenCV's options for the length of a `with` block.

    They can be given only through the environment, which the caller's own OpenCV reads too.
    """
    quiet = dict.fromkeys(("OPENCV_FFMPEG_LOGLEVEL", "OPENCV_LOG_LEVEL"), "0")  # about bad input
    return exported(quiet | {"OPENCV_FFMPEG_CAPTURE_OPTIONS": _FFMPEG_OPTIONS})


def sample_indices(num_frames: int, rate: float) -> list[int]:
    """The indices of the frames to keep, evenly spaced. `rate` is in frames a second."""
    count = min(
        max(int(num_frames / rate * SAMPLES_A_SECOND), MIN_SAMPLES), MAX_SAMPLES, num_frames
    )
    return np.linspace(0, num_frames - 1, count).round().astype(int).tolist()


def _check_frame(height: int, width: int) -> None:
    if min(height, width) < 1:
        raise MediaError("has no frame that can be decoded")
    if height * width > MAX_FRAME_PIXELS:
        raise MediaError(
            f"has {height * width:,} pixels in a frame, over the limit of {MAX_FRAME_PIXELS:,}"
        )
