"""Make room for pictures in a prompt."""

from collections.abc import Container, Sequence

from jaxserve.request import Picture, Placed


def expand(
    token_ids: Sequence[int], pad_ids: Container[int], pictures: Sequence[Picture]
) -> tuple[list[int], list[Placed]]:
    """Each pad stands for the next picture, and is repeated for every token of it."""
    pads = [at for at, token_id in enumerate(token_ids) if token_id in pad_ids] if pictures else []
    expanded: list[int] = []
    placed, copied = [], 0
    for at, picture in zip(pads, pictures, strict=True):
        expanded += token_ids[copied:at]
        placed.append(Placed(len(expanded), picture))
        expanded += [token_ids[at]] * picture.num_tokens
        copied = at + 1
    return [*expanded, *token_ids[copied:]], placed
