"""The access log, the counters of HTTP statuses, and the headers that trace a request.

The log holds nothing that a client wrote: a route is named by its pattern, and not by its path.
"""

import logging
import re
import time
import uuid
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, Counter, Metric, generate_latest

logger = logging.getLogger(__name__)

CLIENT_LEFT = 499  # as nginx has it
_REQUEST_ID = re.compile(r"[ -~]{1,256}")
_POLLED = ("/health", "/metrics")


@dataclass
class RequestRecord:
    """What the log and the response headers need to know of one HTTP request."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    started: float = field(default_factory=time.perf_counter)
    reply: Any = None  # the accepted request, which counts its tokens


current_request: ContextVar[RequestRecord] = ContextVar("current_request")


class Access:
    """Counts and logs each request, and adds its id and timing to the response's headers."""

    def __init__(self, *, is_logged: bool, prefix: str, echoes_ids: bool) -> None:
        """`echoes_ids` gives a reply the x-request-id of its request, if that has one."""
        self._echoes_ids = echoes_ids
        self._is_logged, self._prefix, self._registry = is_logged, prefix, CollectorRegistry()
        labels = ["handler", "method", "status"]
        self._requests = Counter(
            "jaxserve:http_requests",
            "HTTP requests that have ended",
            labels,
            registry=self._registry,
        )

    @web.middleware
    async def recorded(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        current_request.set(record := RequestRecord())
        status = CLIENT_LEFT
        try:
            response = await handler(request)
            status = response.status
            return response
        finally:
            resource = request.match_info.route.resource
            route = resource.canonical if resource else "other"
            method = request.method if request.method in hdrs.METH_ALL else "other"
            self._requests.labels(route, method, status).inc()
            if self._is_logged and (status != 200 or route not in _POLLED):
                logger.info("%s %s %d %s", method, route, status, " ".join(_facts(record)))

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        record, headers = current_request.get(None) or RequestRecord(), response.headers
        client_id = self._echoes_ids and _REQUEST_ID.fullmatch(
            request.headers.get("x-request-id", "")
        )
        headers["request-id"], headers["x-request-id"] = (
            record.id,
            client_id[0] if client_id else record.id,
        )
        headers["server-timing"] = f"total;dur={1e3 * (time.perf_counter() - record.started):.1f}"

    def exposition(self, client: CollectorRegistry) -> bytes:
        """The body of /metrics: the engine's series and the HTTP ones, under the chosen prefix."""
        families = [*client.collect(), *self._registry.collect()]
        for family in families:
            family.name = self._renamed(family.name)
            family.samples = [
                sample._replace(name=self._renamed(sample.name)) for sample in family.samples
            ]
        return generate_latest(_Collected(families))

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
