"""The images and videos of a decision request, refused in the reference's order and words."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from jaxserve.checkpoint.configs.vision import Vision
from jaxserve.config import EngineConfig
from jaxserve.errors import DecisionError
from jaxserve.media.data_urls import MediaError, ShapeError
from jaxserve.media.images import Image
from jaxserve.media.videos import Video, can_read_videos
from jaxserve.request import Picture

MAX_ITEMS = 4096  # of each kind, which is as many of the smallest images as any window holds
MAX_VIDEO_TOKENS = 16_384


class RequestMedia:
    """Reads headers only, until it is asked to decode."""

    def __init__(
        self, fields: Mapping[str, Any], vision: Vision | None, config: EngineConfig
    ) -> None:
        self._misshapen: list[str] = []
        images, videos = _urls(fields, "images"), _urls(fields, "videos")
        if images and vision is None:
            raise DecisionError("This model reads text only; images are not supported.")
        if videos and vision is None:
            raise DecisionError("This model does not read videos.")
        for kind, urls, most in [
            ("images", images, config.max_images),
            ("videos", videos, config.max_videos),
        ]:
            if most is not None and len(urls) > most:
                raise DecisionError(f"This server takes at most {most} {kind} in a request.")
        if videos and not can_read_videos():
            raise DecisionError("This server does not read videos: it lacks the extra `video`.")
        self.images: list[Image] = self._open("image", Image, images, vision)
        self.videos: list[Video] = self._open("video", Video, videos, vision)

    def check_shapes(self) -> None:
        if self._misshapen:
            raise DecisionError(self._misshapen[0])
        if (num_tokens := sum(video.num_tokens for video in self.videos)) > MAX_VIDEO_TOKENS:
            raise DecisionError(
                f"the videos take {num_tokens:,} input tokens, over the {MAX_VIDEO_TOKENS:,} "
                "tokens a request may spend on videos; send fewer or shorter videos"
            )

    def decode_images(self) -> Iterator[Picture]:
        for index, image in enumerate(self.images):
            with _named("image", index):
                yield image.decode(upright=False)

    def decode_videos(self) -> Iterator[list[tuple[float, Picture]]]:
        for index, video in enumerate(self.videos):
            with _named("video", index):
                yield video.decode()

    def _open(self, kind: str, reader: type, urls: list[Any], vision: Vision | None) -> list[Any]:
        items = []
        for index, url in enumerate(urls):
            with _named(kind, index):
                try:
                    items.append(reader(url, vision))
                except ShapeError as error:
                    self._misshapen.append(
                        f"{kind} rejected by the processor: {kind}s[{index}]: {error}"
                    )
        return items


def _urls(fields: Mapping[str, Any], name: str) -> list[Any]:
    urls = [] if fields.get(name) is None else fields[name]
    if not isinstance(urls, list | tuple):
        raise DecisionError(f"{name} must be a list of base64 data URLs")
    if len(urls) > MAX_ITEMS:
        raise DecisionError(f"there are {len(urls):,} {name}, over the limit of {MAX_ITEMS:,}")
    return list(urls)


@contextlib.contextmanager
def _named(kind: str, index: int) -> Iterator[None]:
    try:
        yield
    except MediaError as error:
        raise DecisionError(f"{kind}s[{index}]: {error}") from error
