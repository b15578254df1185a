"""Put a conversation's images into its prompt."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jaxserve.client import GenerationClient
from jaxserve.errors import RequestError
from jaxserve.media.data_urls import MediaError
from jaxserve.media.images import Image
from jaxserve.media.placeholders import expand
from jaxserve.request import Placed

T = TypeVar("T")


def with_images(
    engine: GenerationClient, token_ids: Sequence[int], urls: Sequence[str]
) -> tuple[list[int], list[Placed]]:
    """`token_ids` has one pad for each image. None is decoded unless they all fit the window."""
    vision, window = engine.vision, engine.limits.max_model_len
    assert vision
    if (num_pads := token_ids.count(vision.image_id)) != len(urls):
        raise RequestError(
            "messages",
            f"the prompt has {num_pads} image placeholders for {len(urls)} images; either the "
            "text holds a literal one, or the chat template does not write them",
        )
    images, num_tokens = [], len(token_ids) - num_pads
    for index, url in enumerate(urls):
        images.append(_read(index, Image, url, vision))
        num_tokens += images[-1].num_tokens
        if num_tokens > window:
            raise RequestError(
                "messages",
                f"image {index} brings the prompt to {num_tokens} tokens; "
                f"this model's maximum context length is {window} tokens",
            )
    pictures = [_read(index, image.decode, upright=True) for index, image in enumerate(images)]
    return expand(token_ids, [vision.image_id], pictures)


def _read(index: int, step: Callable[..., T], *args: Any, **options: Any) -> T:
    try:
        return step(*args, **options)
    except MediaError as error:
        raise RequestError("messages", f"image {index}: {error}") from error
