"""Write a prompt's images as the model's processor does, and give each its number of tokens."""

from collections.abc import Callable, Container, Sequence

from jaxserve.checkpoint.configs.vision import Vision
from jaxserve.request import ImageInput, ImagePlaceholder

TokenText = Callable[[int], str]
_AROUND_TILE = "<fake_token_around_image>"


def template_mark(vision: Vision, text_of: TokenText) -> str:
    """What a chat template writes for an image."""
    return text_of(vision.frame_ids[0] if vision.kind == "gemma3" else vision.image_id)


def image_text(vision: Vision, tiles: tuple[int, int], text_of: TokenText) -> str:
    """What takes the place of that mark, with one pad for each part of the image.

    It is text, since its newlines may form one token with their neighbours.
    """
    pad = text_of(vision.image_id)
    if vision.kind == "idefics3":
        rows, columns = (range(1, count + 1) for count in tiles)
        lines = ["".join(f"{_AROUND_TILE}<row_{i}_col_{j}>{pad}" for j in columns) for i in rows]
        return "\n".join(
            [*lines, *[""] * bool(lines), f"{_AROUND_TILE}<global-img>{pad}{_AROUND_TILE}"]
        )
    if not vision.frame_ids:
        return pad
    space = "\n\n" * (vision.kind == "gemma3")
    return space + pad.join(map(text_of, vision.frame_ids)) + space


def expand(
    token_ids: Sequence[int], pad_ids: Container[int | None], images: Sequence[ImageInput]
) -> tuple[list[int], list[ImagePlaceholder]]:
    """Repeat the n-th pad for each token of the n-th image. Returns the ids and images' places."""
    pads = [at for at, token_id in enumerate(token_ids) if token_id in pad_ids] if images else []
    expanded: list[int] = []
    placeholders, num_copied = [], 0
    for at, image in zip(pads, images, strict=True):
        expanded += token_ids[num_copied:at]
        placeholders.append(ImagePlaceholder(len(expanded), image))
        expanded += [token_ids[at]] * image.num_tokens
        num_copied = at + 1
    return [*expanded, *token_ids[num_copied:]], placeholders
