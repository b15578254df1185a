"""Choose among a repository's GGUF files by a name such as Q4_K_M."""

import re
from collections.abc import Collection, Iterable

from jaxserve.errors import StartError
from jaxserve.weights.gguf.header import PART, TYPES, parts_of

_UNSUPPORTED = re.compile(r"(^|-)(IQ\d|TQ\d|Q[123]_|NVFP4)", re.IGNORECASE)
_BESIDE = re.compile(r"mmproj|(^|/)(mtp-|dflash-|eagle3-|imatrix)", re.IGNORECASE)  # not models


def check_label(label: str) -> None:
    """Other files that mix in such a type are refused once their header can be read."""
    if _UNSUPPORTED.search(label):
        raise StartError(f"{label} is not supported; use a file made of {', '.join(TYPES)}")


def choose_files(names: Collection[str], label: str) -> list[str]:
    """-> the parts of the file whose name ends with the label. Q4_K_M wins over UD-Q4_K_M."""
    models = _by_stem(names)
    ending = re.compile(rf"(^|[-._/]){re.escape(_stem(label))}$", re.IGNORECASE)
    if found := [*filter(ending.search, models)]:
        return parts_of(models[min(found, key=lambda stem: len(stem.rpartition("/")[2]))])
    raise StartError(f"there is no GGUF file for {label}; there is {labels_of(names) or 'none'}")


def labels_of(names: Iterable[str]) -> str:
    return ", ".join(sorted({re.split(r"[-./]", stem)[-1] for stem in _by_stem(names)}))


def _by_stem(names: Iterable[str]) -> dict[str, str]:
    models = (name for name in names if name.endswith(".gguf") and not _BESIDE.search(name))
    return {_stem(name): name for name in sorted(models)}


def _stem(name: str) -> str:
    return PART.sub("", name).removesuffix(".gguf")
