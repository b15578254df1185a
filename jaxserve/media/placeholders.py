"""Expand a prompt's image pad tokens to the number of tokens that each image takes."""

from collections.abc import Container, Sequence

from jaxserve.request import ImageInput, ImagePlaceholder


def expand(
    token_ids: Sequence[int], pad_ids: Container[int], images: Sequence[ImageInput]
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
