"""Decode a base64 data URL, and the errors with which images and videos are refused."""

import base64
from collections.abc import Sequence
from typing import Any


class MediaError(ValueError):
    """An image or a video is refused. The message is the reason, without the item's name."""


class ShapeError(MediaError):
    """The media is valid, but the model's preprocessing cannot take its aspect ratio."""


def read_data_url(url: Any, kind: str, subtypes: Sequence[str], max_bytes: int) -> bytes:
    header, _, text = url.partition(",") if isinstance(url, str) else ("", "", "")
    if header.lower() not in (f"data:{kind}/{subtype};base64" for subtype in subtypes):
        raise MediaError(
            f"must be a data URL, data:{kind}/{{{','.join(subtypes)}}};base64,...; "
            "the server fetches nothing and reads no paths"
        )
    num_bytes = len(text) * 3 // 4 - text[-2:].count("=")
    if num_bytes > max_bytes:
        raise MediaError(f"has {num_bytes:,} bytes, over the limit of {max_bytes:,}")
    try:
        return base64.b64decode(text, validate=True)
    except ValueError as error:
        raise MediaError("is not valid base64") from error
