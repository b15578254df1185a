"""Choose among a repository's GGUF files by a name such as Q4_K_M."""

import re
from collections.abc import Iterable

from jaxserve.errors import StartError
from jaxserve.weights.gguf.header import PART, TYPES, parts_of

_UNSUPPORTED = re.compile(r"(^|-)(IQ\d|TQ\d|Q[123]_|MXFP4|NVFP4)", re.IGNORECASE)


def check_label(label: str) -> None:
    """Other files that mix in such a type are refused once their header can be read."""
    if _UNSUPPORTED.search(label):
        raise StartError(f"{label} is not supported; use a file made of {', '.join(TYPES)}")


def choose_files(names: Iterable[str], label: str) -> list[str]:
    """-> the parts of the file whose name ends with the label. Q4_K_M wins over UD-Q4_K_M."""
    stems = {
        PART.sub("", name).removesuffix(".gguf"): name
        for name in sorted(names)
        if name.endswith(".gguf") and "mmproj" not in name.lower()
    }
    ending = re.compile(rf"(^|[-._/]){re.escape(label.removesuffix('.gguf'))}$", re.IGNORECASE)
    if found := [*filter(ending.search, stems)]:
        return parts_of(stems[min(found, key=lambda stem: len(stem.rpartition("/")[2]))])
    labels = ", ".join(sorted({re.split(r"[-./]", stem)[-1] for stem in stems})) or "none"
    raise StartError(f"there is no GGUF file for {label}; there is {labels}")
