"""Make room for images in a prompt."""

from collections.abc import Container, Sequence

from jaxserve.request import ImageInput, ImagePlaceholder


def expand(
    token_ids: Sequence[int], pad_ids: Container[int], images: Sequence[ImageInput]
) -> tuple[list[int], list[ImagePlaceholder]]:
    """Each pad stands for the next image, and is repeated for every token of it."""
    pads = [at for at, token_id in enumerate(token_ids) if token_id in pad_ids] if images else []
    expanded: list[int] = []
    placed, copied = [], 0
    for at, image in zip(pads, images, strict=True):
        expanded += token_ids[copied:at]
        placed.append(ImagePlaceholder(len(expanded), image))
        expanded += [token_ids[at]] * image.num_tokens
        copied = at + 1
    return [*expanded, *token_ids[copied:]], placed
