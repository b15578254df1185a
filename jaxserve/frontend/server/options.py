"""The flags of `serve` that configure the HTTP server."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jaxserve.config import MAX_QUEUED_REQUESTS, SWAP_WAIT_SECONDS
from jaxserve.errors import StartError

# As shells, Windows, Kubernetes, Helm and CI systems write a variable.
_UNEXPANDED = re.compile(r"\$[A-Za-z_]\w*|%\w+%|.*(\$\{.*\}|\$\(.*\)|\{\{.*\}\}).*", re.DOTALL)


class ServerOptions(NamedTuple):
    host: str = "127.0.0.1"
    port: int = 0
    root_path: str = ""
    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None
    api_keys: Sequence[str] = ()
    api_key_file: Path | None = None
    admin_key: str | None = None
    allowed_origins: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()
    enable_admin: bool = False
    profile_dir: Path | None = None
    max_queued: int = MAX_QUEUED_REQUESTS
    swap_wait_seconds: float = SWAP_WAIT_SECONDS
    drain_seconds: float = 25
    access_log: bool = False
    metrics_prefix: str = "jaxserve"
    otlp_traces_endpoint: str | None = None

    @property
    def needs_key(self) -> bool:
        return bool(self.api_keys or self.api_key_file)


def filled_in(name: str, value: str) -> str:
    """Strip a value, and refuse it without showing it if it is blank or an unexpanded variable."""
    if not (value := value.strip()):
        raise StartError(f"{name} is given but empty; give it a value, or leave it out")
    if _UNEXPANDED.fullmatch(value):
        raise StartError(f"{name} holds a variable that nothing has expanded; give its value")
    return value
