"""Send an OpenTelemetry span for each request to a model, with vLLM's names. It holds no text."""

import asyncio
import os
import time
from typing import Any

from aiohttp import web
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from jaxserve.config import VERSION
from jaxserve.errors import StartError
from jaxserve.frontend.protocols.reply import Reply
from jaxserve.frontend.server.access_log import RequestRecord

CLOSING_SECONDS = 2
_PROTOCOLS = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"


class Tracing:
    def __init__(self, endpoint: str) -> None:
        named = {} if os.environ.get("OTEL_SERVICE_NAME") else {"service.name": "jaxserve"}
        self._provider = TracerProvider(resource=Resource.create(named), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("jaxserve", VERSION)

    def record(self, request: web.Request, record: RequestRecord) -> None:
        """Make the span of a request that has ended, under the one that `traceparent` names."""
        headers = {name: request.headers.get(name, "") for name in ("traceparent", "tracestate")}
        seconds = time.perf_counter() - record.started
        span = self._tracer.start_span(
            "llm_request",
            TraceContextTextMapPropagator().extract(headers),
            SpanKind.SERVER,
            {name: value for name, value in _attributes(record, seconds).items() if value != ""},
            start_time=time.time_ns() - int(1e9 * seconds),
        )
        if record.status >= 500:
            span.set_status(StatusCode.ERROR)
        span.end()

    async def close(self) -> None:
        """Send the spans that are left, unless the collector takes long."""
        sending = asyncio.create_task(asyncio.to_thread(self._provider.shutdown))
        await asyncio.wait([sending], timeout=CLOSING_SECONDS)


def _attributes(record: RequestRecord, seconds: float) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "http.route": record.route,
        "http.response.status_code": record.status,
        "gen_ai.request.id": record.client_id or record.id,
        "gen_ai.response.model": record.model,
        "gen_ai.latency.e2e": seconds,
        "jaxserve.key": record.key_label,
    }
    if reply := record.reply:
        attributes["gen_ai.usage.prompt_tokens"] = reply.num_input_tokens
        attributes["gen_ai.usage.completion_tokens"] = reply.num_output_tokens
    if isinstance(reply, Reply):
        for name in ("temperature", "top_p", "n"):
            attributes[f"gen_ai.request.{name}"] = getattr(reply.first_request.params, name)
        attributes["gen_ai.request.max_tokens"] = reply.first_request.max_tokens
        if reply.first_token_at:
            attributes["gen_ai.latency.time_to_first_token"] = reply.first_token_at - record.started
    return attributes


def _exporter(endpoint: str) -> SpanExporter:
    """As in vLLM the protocol is gRPC, unless the environment or the endpoint's path says HTTP."""
    usual = "http/protobuf" if endpoint.endswith("/v1/traces") else "grpc"
    protocol = next(filter(None, map(os.environ.get, _PROTOCOLS)), usual)
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(endpoint)
    if protocol != "grpc":
        raise StartError(f"{_PROTOCOLS[0]} must be grpc or http/protobuf, not {protocol}")
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

    return over_grpc.OTLPSpanExporter(endpoint, insecure=not endpoint.startswith("https:"))
