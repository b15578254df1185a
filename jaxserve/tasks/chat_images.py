"""Put a conversation's images into its prompt."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jaxserve.client import GenerationClient
from jaxserve.errors import RequestError, over_window
from jaxserve.giving_up import check_wanted
from jaxserve.media.data_urls import MediaError
from jaxserve.media.images import Image
from jaxserve.media.placeholders import expand
from jaxserve.request import Placed

T = TypeVar("T")
LOW_DETAIL_PIXELS = 512 * 512
MAX_ALL_PIXELS = 2**27


def with_images(
    engine: GenerationClient, token_ids: Sequence[int], urls: Sequence[tuple[str, str]]
) -> tuple[list[int], list[Placed]]:
    """`token_ids` has one pad for each image, which comes as its URL and its `detail`.

    None is decoded unless they all fit the window.
    """
    vision, window = engine.vision, engine.limits.max_model_len
    assert vision
    if (num_pads := token_ids.count(vision.image_id)) != len(urls):
        raise RequestError(
            "messages",
            f"the prompt has {num_pads} image placeholders for {len(urls)} images; either the "
            "text holds a literal one, or the chat template does not write them",
        )
    images, num_tokens = [], len(token_ids) - num_pads
    for index, (url, detail) in enumerate(urls):
        own = vision.within(LOW_DETAIL_PIXELS) if detail == "low" else vision
        images.append(_read(index, Image, url, own))
        num_tokens += images[-1].num_tokens
        if num_tokens > window:
            raise over_window("messages", f"image {index} brings it to {num_tokens} tokens", window)
    if sum(image.num_tokens for image in images) * vision.token_side**2 > MAX_ALL_PIXELS:
        limit = f"the limit of {MAX_ALL_PIXELS:,} pixels"
        raise RequestError("messages", f"the images together are over {limit}, once scaled")
    pictures = [_read(index, image.decode, upright=True) for index, image in enumerate(images)]
    return expand(token_ids, [vision.image_id], pictures)


def _read(index: int, step: Callable[..., T], *args: Any, **options: Any) -> T:
    check_wanted()
    try:
        return step(*args, **options)
    except MediaError as error:
        raise RequestError("messages", f"image {index}: {error}") from error
