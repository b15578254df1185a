"""Choose among a repository's GGUF files by a label such as Q4_K_M."""

import re
from collections.abc import Collection, Iterable

from jaxserve.checkpoint.gguf.header import PART, parts_of
from jaxserve.errors import StartError

_BESIDE = re.compile(r"mmproj|(^|/)(mtp-|dflash-|eagle3-|imatrix)", re.IGNORECASE)  # not models
_OTHER_WEIGHTS = re.compile(r"\.safetensors$|(^|/)(pytorch_model.*\.bin|jaxserve\.json)$")
_SUFFIX = r"_(?:\d|[KSMLP]|XXS|XS|XL|NL|MOE)(?![a-z\d])"  # by which Q4_K_M is not Q4_K
_LABEL = re.compile(
    rf"(?<![a-z\d])(?:[IT]?Q\d(?:{_SUFFIX})+|(?:B?FP?(?:16|32)|(?:MX|NV)FP4)(?:{_SUFFIX})*)",
    re.IGNORECASE,
)


def choose_files(names: Collection[str], label: str) -> list[str]:
    """-> the parts of the file whose name ends with the label, or else has it inside.

    Q4_K_M wins over UD-Q4_K_M.
    """
    models, word = _by_stem(names), rf"(^|[-._/]){re.escape(_stem(label))}"
    if found := [*filter(re.compile(f"{word}$", re.IGNORECASE).search, models)]:
        return parts_of(models[min(found, key=lambda stem: len(stem.rpartition("/")[2]))])
    found = [*filter(re.compile(rf"{word}(?!{_SUFFIX})[-._/]", re.IGNORECASE).search, models)]
    found = [stem for stem in found if "UD-" not in stem] or found
    if len(found) > 1:
        raise StartError(f"{label} fits {', '.join(found)}; give one of those as the label")
    if not found:
        known = labels_of(names) or "none"
        raise StartError(f"there is no GGUF file for {label}; there is {known}")
    return parts_of(models[found[0]])


def only_model(names: Collection[str]) -> list[str]:
    """-> its parts, if the files hold one GGUF model and no other weights."""
    models = [*_by_stem(names).values()]
    is_alone = len(models) == 1 and not any(map(_OTHER_WEIGHTS.search, names))
    return parts_of(models[0]) if is_alone else []


def labels_of(names: Iterable[str]) -> str:
    labels = ((_LABEL.findall(stem) or re.split(r"[-./]", stem))[-1] for stem in _by_stem(names))
    return ", ".join(sorted(set(labels)))


def _by_stem(names: Iterable[str]) -> dict[str, str]:
    models = (name for name in names if name.endswith(".gguf") and not _BESIDE.search(name))
    return {_stem(name): name for name in sorted(models)}


def _stem(name: str) -> str:
    return PART.sub("", name).removesuffix(".gguf")
