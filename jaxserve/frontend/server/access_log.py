"""The access log, the server's own counters, and the headers that trace a request.

Of what a client wrote, the log holds only its request's id and a path that is no route, escaped.
"""

import json
import logging
import re
import time
import urllib.parse
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, Counter, Metric, generate_latest

logger = logging.getLogger(__name__)

CLIENT_LEFT = 499  # as nginx has it
MAX_PATH_CHARACTERS = 100
PROBES = ("/health", "/ping", "/livez")
_REQUEST_ID = re.compile(r"[ -~]{1,256}")


@dataclass
class RequestRecord:
    """What the log, a trace and the response's headers need to know of one HTTP request."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    started: float = field(default_factory=time.perf_counter)
    client_id: str | None = None  # its own X-Request-Id
    key_label: str = ""
    model: str | None = None
    reply: Any = None  # the accepted request, which counts its tokens
    route: str = "other"
    status: int = CLIENT_LEFT


current_request: ContextVar[RequestRecord] = ContextVar("current_request")
Trace = Callable[[web.Request, RequestRecord], None]


class Access:
    """Counts, logs and traces each request, and adds its id and timing to the response."""

    def __init__(self, *, is_logged: bool, prefix: str, trace: Trace | None) -> None:
        self._is_logged, self._prefix, self._trace = is_logged, prefix, trace
        self._registry = CollectorRegistry()
        labels = ["handler", "method", "status"]
        self._requests = Counter(
            "jaxserve:http_requests",
            "HTTP requests that have ended",
            labels,
            registry=self._registry,
        )

    @web.middleware
    async def recorded(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        client_id = _REQUEST_ID.fullmatch(request.headers.get("x-request-id", ""))
        current_request.set(record := RequestRecord(client_id=client_id[0] if client_id else None))
        try:
            response = await handler(request)
            record.status = response.status
            return response
        finally:
            self._record(request, record)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        record, headers = current_request.get(None) or RequestRecord(), response.headers
        headers["request-id"], headers["x-request-id"] = record.id, record.client_id or record.id
        headers["server-timing"] = f"total;dur={1e3 * (time.perf_counter() - record.started):.1f}"

    def exposition(self, families: Iterable[Metric]) -> bytes:
        """The body of /metrics: the models' series, merged, and the HTTP ones, under the prefix."""
        merged: dict[str, Metric] = {}
        for family in (*families, *self._registry.collect()):
            name = self._renamed(family.name)
            merged.setdefault(name, Metric(name, family.documentation, family.type)).samples += [
                sample._replace(name=self._renamed(sample.name)) for sample in family.samples
            ]
        return generate_latest(_Collected([*merged.values()]))

    def _record(self, request: web.Request, record: RequestRecord) -> None:
        path = urllib.parse.quote(request.path[:MAX_PATH_CHARACTERS], errors="replace")
        if resource := request.match_info.route.resource:
            record.route = path = resource.canonical
        method = request.method if request.method in hdrs.METH_ALL else "other"
        self._requests.labels(record.route, method, record.status).inc()
        if record.route in (*PROBES, "/metrics") and record.status in (200, 503):
            return
        if self._is_logged:
            logger.info("%s %s %d %s", method, path, record.status, " ".join(_facts(record)))
        if self._trace and record.model:
            self._trace(request, record)

    def _renamed(self, name: str) -> str:
        return self._prefix + name.removeprefix("jaxserve")


@dataclass
class _Collected:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def _facts(record: RequestRecord) -> Iterator[str]:
    yield f"id={record.id}"
    if reply := record.reply:
        yield f"input_tokens={reply.num_input_tokens} output_tokens={reply.num_output_tokens}"
    if first := getattr(reply, "first_token_at", None):
        yield f"first_token_ms={1e3 * (first - record.started):.0f}"
    yield f"total_ms={1e3 * (time.perf_counter() - record.started):.0f}"
    names = {"model": record.model, "key": record.key_label, "client_id": record.client_id}
    for name, text in names.items():
        if text:
            yield f"{name}={text if re.fullmatch(r'[!#-<>-~]+', text) else json.dumps(text)}"
