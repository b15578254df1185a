"""Choose among a repository's GGUF files by a label such as Q4_K_M, and check the choice.

The check reads only the header, by range requests, so a model that we cannot serve costs no large
download.
"""

import logging
import re
import tempfile
from collections.abc import Collection, Iterable
from typing import Any

import gguf
import huggingface_hub
import numpy as np
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from jaxserve.checkpoint.gguf.folder import read_settings
from jaxserve.checkpoint.gguf.header import MAGIC, PART, parts_of
from jaxserve.errors import StartError

logger = logging.getLogger(__name__)

FIRST_BYTES = 2**16  # each later request asks for as many bytes as have been read
MAX_HEADER_BYTES = 2**28  # the largest vocabularies take some 16 MiB
_NOT_A_MODEL = re.compile(r"mmproj|(^|/)(mtp-|dflash-|eagle3-|imatrix)", re.IGNORECASE)
_OTHER_WEIGHTS = re.compile(r"\.safetensors$|(^|/)(pytorch_model.*\.bin|jaxserve\.json)$")
_SUFFIX = r"_(?:\d|[KSMLP]|XXS|XS|XL|NL|MOE)(?![a-z\d])"  # by which Q4_K_M is not Q4_K
_LABEL = re.compile(
    rf"(?<![a-z\d])(?:[IT]?Q\d(?:{_SUFFIX})+|(?:B?FP?(?:16|32)|(?:MX|NV)FP4)(?:{_SUFFIX})*)",
    re.IGNORECASE,
)


def choose_files(names: Collection[str], label: str) -> list[str]:
    """The parts of the model whose name ends with the label, or else contains it.

    Q4_K_M wins over UD-Q4_K_M.
    """
    models, word = _by_stem(names), rf"(^|[-._/]){re.escape(_stem(label))}"
    if matches := [*filter(re.compile(f"{word}$", re.IGNORECASE).search, models)]:
        return parts_of(models[min(matches, key=lambda stem: len(stem.rpartition("/")[2]))])
    matches = [*filter(re.compile(rf"{word}(?!{_SUFFIX})[-._/]", re.IGNORECASE).search, models)]
    matches = [stem for stem in matches if "UD-" not in stem] or matches
    if len(matches) > 1:
        raise StartError(f"{label} fits {', '.join(matches)}; give one of those as the label")
    if not matches:
        labels = labels_of(names) or "none"
        raise StartError(f"there is no GGUF file for {label}; there is {labels}")
    return parts_of(models[matches[0]])


def only_model(names: Collection[str]) -> list[str]:
    """The parts of the only GGUF model, or none if there are several or any other weights."""
    models = [*_by_stem(names).values()]
    is_alone = len(models) == 1 and not any(map(_OTHER_WEIGHTS.search, names))
    return parts_of(models[0]) if is_alone else []


def labels_of(names: Iterable[str]) -> str:
    """The labels of the GGUF models among `names`, as text for an error message."""
    labels = ((_LABEL.findall(stem) or re.split(r"[-./]", stem))[-1] for stem in _by_stem(names))
    return ", ".join(sorted(set(labels)))


def _by_stem(names: Iterable[str]) -> dict[str, str]:
    models = (name for name in names if name.endswith(".gguf") and not _NOT_A_MODEL.search(name))
    return {_stem(name): name for name in sorted(models)}


def _stem(name: str) -> str:
    return PART.sub("", name).removesuffix(".gguf")


def check_before_download(parts: list[Any], *, needs_tokenizer: bool) -> None:
    """Refuse a model that we cannot serve, from the headers of its parts on the hub.

    Errors of the hub are only logged, since the download will report them.
    """
    try:
        if parts[0].read(0, len(MAGIC)) == MAGIC:
            read_settings(parts, needs_tokenizer=needs_tokenizer)
    except OSError as error:
        logger.info("The header of %s could not be read ahead: %s", parts[0].name, error)


class HubFile:
    """A file that is read by range requests. It can serve as a `GgufFile`."""

    def __init__(self, repository: str, revision: str | None, name: str) -> None:
        self.name, self._repository, self._revision = name, repository, revision
        self._url = huggingface_hub.hf_hub_url(repository, name, revision=revision)
        self.received: dict[int, bytes] = {}  # all that has been read, by its offset

    def is_cached(self) -> bool:
        path = huggingface_hub.try_to_load_from_cache(
            self._repository, self.name, revision=self._revision
        )
        return isinstance(path, str)

    def read(self, offset: int, num_bytes: int) -> bytes:
        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + num_bytes - 1}"}
        options: Any = {"follow_redirects": True, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
        received = bytearray()
        try:
            with get_session().stream("GET", self._url, headers=headers, **options) as response:
                if response.status_code == 416:  # the file ends before the range
                    return b""
                hf_raise_for_status(response)
                start = 0 if response.status_code == 206 else offset  # a mirror may send it all
                if start > MAX_HEADER_BYTES:
                    raise OSError("the server does not answer range requests")
                for chunk in response.iter_bytes():
                    received += chunk
                    if len(received) >= start + num_bytes:
                        break
        except Exception as error:  # the hub client passes on its HTTP library's errors
            raise OSError(" ".join(str(error).split())) from error
        self.received[offset] = wanted = bytes(received[start : start + num_bytes])
        return wanted

    def reader(self) -> gguf.GGUFReader:
        return _HeaderReader(self)


class _HeaderReader(gguf.GGUFReader):
    """The library's parser over the start of a file, which is fetched as far as it reads."""

    def __init__(self, file: HubFile) -> None:
        self._file, self._start, self._is_at_tensors = file, b"", False
        with tempfile.NamedTemporaryFile() as placeholder:  # the library insists on mapping a file
            placeholder.truncate(1)
            super().__init__(placeholder.name)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if self._is_at_tensors:
            return np.broadcast_to(np.zeros((), dtype), (int(count),))
        if (end := offset + np.dtype(dtype).itemsize * int(count)) > (have := len(self._start)):
            if end > MAX_HEADER_BYTES:
                raise ValueError(f"its header is over {MAX_HEADER_BYTES} bytes")
            self._start += self._file.read(have, max(end - have, have, FIRST_BYTES))
            self.data: Any = np.frombuffer(self._start, np.uint8)
        return super()._get(offset, dtype, count, override_order)

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        self._is_at_tensors = True
        super()._build_tensors(start_offs, fields)
