"""Read a GGUF file's header from the hub, so that one we cannot serve costs no large download."""

import logging
import tempfile
from typing import Any

import gguf
import huggingface_hub
import numpy as np
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from jaxserve.checkpoint.gguf.folder import read_settings
from jaxserve.checkpoint.gguf.header import MAGIC

logger = logging.getLogger(__name__)

FIRST_BYTES = 2**16  # each later request asks for as many bytes as have been read
MAX_HEADER_BYTES = 2**28  # the largest vocabularies take some 16 MiB


def check_before_download(
    repository: str, revision: str | None, names: list[str], *, needs_tokenizer: bool
) -> None:
    """`names` are the parts of one model. If the hub is at fault, the download will say how."""
    cached = (
        huggingface_hub.try_to_load_from_cache(repository, n, revision=revision) for n in names
    )
    if all(isinstance(path, str) for path in cached):
        return
    parts: list[Any] = [_HubFile(repository, revision, name) for name in names]
    try:
        if parts[0].read(0, len(MAGIC)) == MAGIC:
            read_settings(parts, needs_tokenizer=needs_tokenizer)
    except OSError as error:
        logger.info("The header of %s could not be read ahead: %s", names[0], error)


class _HubFile:
    """A `GgufFile` that is read by range requests."""

    def __init__(self, repository: str, revision: str | None, name: str) -> None:
        self.name = name
        self._url = huggingface_hub.hf_hub_url(repository, name, revision=revision)

    def read(self, offset: int, num_bytes: int) -> bytes:
        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + num_bytes - 1}"}
        options: Any = {"follow_redirects": True, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
        found = bytearray()
        try:
            with get_session().stream("GET", self._url, headers=headers, **options) as response:
                if response.status_code == 416:  # the file ends before the range
                    return b""
                hf_raise_for_status(response)
                start = 0 if response.status_code == 206 else offset  # a mirror may send it all
                if start > MAX_HEADER_BYTES:
                    raise OSError("the server does not answer range requests")
                for chunk in response.iter_bytes():
                    found += chunk
                    if len(found) >= start + num_bytes:
                        break
        except Exception as error:  # the hub client passes on its HTTP library's errors
            raise OSError(" ".join(str(error).split())) from error
        return bytes(found[start : start + num_bytes])

    def reader(self) -> gguf.GGUFReader:
        return _HeaderReader(self)


class _HeaderReader(gguf.GGUFReader):
    """The library's parser over the start of a file, which is fetched as far as it reads."""

    def __init__(self, file: _HubFile) -> None:
        self._file, self._start, self._is_at_tensors = file, b"", False
        with tempfile.NamedTemporaryFile() as stand_in:  # the library insists on mapping a file
            stand_in.truncate(1)
            super().__init__(stand_in.name)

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
