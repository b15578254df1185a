"""The API keys that the server accepts, and the file that some of them come from.

Keys are held and compared as digests. No message or log line quotes a key, or a line of the file.
"""

import hashlib
import logging
import re
from collections.abc import Iterator, Mapping

from jaxserve.errors import StartError
from jaxserve.frontend.client.base import Caller
from jaxserve.frontend.server.options import ServerOptions, filled_in

logger = logging.getLogger(__name__)

_COMMENT = re.compile(r"(^|\s)#.*")
_LINE = re.compile(r"(?:(?P<label>[\w.@+-]{1,64}):\s+)?(?P<key>[!#-&(-~]*[!#-&(-9;-~])")


class Keys:
    def __init__(self, options: ServerOptions) -> None:
        self.are_needed, self._file = options.needs_key, options.api_key_file
        self._admin = Caller("admin", _digest(options.admin_key)) if options.admin_key else None
        given = (Caller(f"key-{n}", _digest(key)) for n, key in enumerate(options.api_keys, 1))
        self._given = {caller.digest: caller for caller in filter(None, [*given, self._admin])}
        self._version = self._file_version()
        self._listed, faults = self._read_file()
        for fault in faults:
            raise StartError(fault)
        if self._file and not self._listed:
            raise StartError(f"--api-key-file {self._file} has no key")

    @property
    def has_admin(self) -> bool:
        return self._admin is not None

    def caller(self, headers: Mapping[str, str]) -> Caller | None:
        """Whose key a request has, if it has one that is accepted now."""
        self._follow_file()
        callers = (self._given.get(each) or self._listed.get(each) for each in _digests(headers))
        return next(filter(None, callers), None)

    def is_admin(self, headers: Mapping[str, str]) -> bool:
        return self._admin is not None and self._admin.digest in _digests(headers)

    def _follow_file(self) -> None:
        """Read the file again if it has changed. A fault takes keys away, and never adds one."""
        if (version := self._file_version()) != self._version:
            self._version = version
            self._listed, faults = self._read_file()
            for fault in faults:
                logger.warning("%s", fault)
            logger.info("--api-key-file has changed; keys in it: %d", len(self._listed))

    def _file_version(self) -> object:
        """What changes with the file. A pipe has none, since it can be read only once."""
        if not self._file:
            return None
        try:
            status = self._file.stat()
        except OSError as error:
            return error.errno
        return self._file.is_file() and (status.st_ino, status.st_size, status.st_ctime_ns)

    def _read_file(self) -> tuple[dict[bytes, Caller], list[str]]:
        """The file's keys by their digests, and what is wrong with it."""
        name, callers, faults = f"--api-key-file {self._file}", dict[bytes, Caller](), []
        try:
            lines = self._file.read_text(encoding="utf-8-sig").split("\n") if self._file else []
        except OSError as error:
            return {}, [f"cannot read {name}: {error.strerror}"]
        except UnicodeDecodeError:
            return {}, [f"cannot read {name}: it is not UTF-8"]
        for number, line in enumerate(lines, 1):
            try:
                if text := _COMMENT.sub("", line).strip():
                    caller = self._parse(text, f"line {number} of {name}", f"line-{number}")
                    callers.setdefault(caller.digest, caller)
            except StartError as error:
                faults.append(str(error))
        return callers, faults

    def _parse(self, text: str, where: str, default_label: str) -> Caller:
        if not (match := _LINE.fullmatch(text)):
            raise StartError(f"{where} is neither KEY nor LABEL: KEY, in ASCII and with no quotes")
        caller = Caller(match["label"] or default_label, _digest(filled_in(where, match["key"])))
        if self._admin and caller.digest == self._admin.digest:
            raise StartError(f"{where} has the admin key, which must differ from the clients'")
        return caller


def _digest(key: str) -> bytes:
    text = key.encode(errors="surrogateescape")
    return hashlib.blake2b(text, digest_size=16, person=b"key").digest()


def _digests(headers: Mapping[str, str]) -> Iterator[bytes]:
    scheme, _, bearer = headers.get("Authorization", "").partition(" ")
    keys = bearer if scheme == "Bearer" else None, headers.get("x-api-key")
    return map(_digest, filter(None, keys))
