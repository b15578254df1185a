"""The HTTP application: its routes, and the keys that guard them.

The first line of a handler's docstring is its summary in /openapi.json.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from jaxserve.config import VERSION
from jaxserve.errors import Asleep, RequestError, ShuttingDown, StartError, Unavailable
from jaxserve.frontend.client.base import ANYONE, current_caller
from jaxserve.frontend.protocols.dialects import RESPONSES
from jaxserve.frontend.protocols.reply import Json, Reply
from jaxserve.frontend.protocols.responses.store import ResponseStore
from jaxserve.frontend.protocols.service import ROUTES, Route
from jaxserve.frontend.served_models import ServedModel, ServedModels
from jaxserve.frontend.server.access_log import PROBES, Access, Trace, current_request
from jaxserve.frontend.server.admin import ADMIN_ROUTES, PROFILE_ROUTES, AdminRoute
from jaxserve.frontend.server.backpressure import Backpressure, Ticket
from jaxserve.frontend.server.connections import Connections, RateLimitFilter
from jaxserve.frontend.server.keys import Keys
from jaxserve.frontend.server.listening import listening
from jaxserve.frontend.server.openapi import describe
from jaxserve.frontend.server.options import ServerOptions
from jaxserve.frontend.server.origins import Origins
from jaxserve.frontend.server.wire import errors_as_json, read_body, send, stream

logger = logging.getLogger(__name__)
logger.addFilter(RateLimitFilter())  # aiohttp logs malformed requests here, and quotes them

LAST_WRITE_SECONDS = 2

PAGE = Path(__file__).with_name("page")
PAGE_FILES = {"/": "index.html"} | {f"/page/{path.name}": path.name for path in PAGE.iterdir()}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; "
    "base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
    "X-Content-Type-Options": "nosniff",
}


class Server:
    """The HTTP server. Once it listens it answers 503, until its `models` are ready."""

    def __init__(self, options: ServerOptions) -> None:
        self.models, self.responses = ServedModels(), ResponseStore()
        self.backpressure = Backpressure(options.max_queued)
        self._options, self._keys, self._is_draining = options, Keys(options), False
        self._swap_wait_seconds = options.swap_wait_seconds
        self._exit = contextlib.AsyncExitStack()
        self._access = Access(
            is_logged=options.access_log, prefix=options.metrics_prefix, trace=self._tracing()
        )
        self._origins = Origins(
            options.allowed_origins,
            options.allowed_hosts,
            ADMIN_ROUTES | PROFILE_ROUTES,
            has_key=options.needs_key,
        )
        self._connections = Connections(has_tls=bool(options.ssl_certfile))
        middlewares = [self._connections.tracked, self._access.recorded, errors_as_json]
        app = web.Application(middlewares=[*middlewares, self._origins.guarded, self._require_key])
        app.on_response_prepare.extend([self._access.add_headers, self._origins.add_headers])
        self._add_routes(app.router)
        # Cancelling the handler of a client that has left is what aborts its request.
        self._runner = web.AppRunner(
            app,
            handler_cancellation=True,
            access_log=None,
            logger=logger,
            shutdown_timeout=LAST_WRITE_SECONDS,
        )

    async def listen(self) -> str:
        """Start listening, and return the URL."""
        await self._runner.setup()
        self._exit.push_async_callback(self._runner.cleanup)
        assert self._runner.server
        url, addresses = await self._exit.enter_async_context(
            listening(self._runner.server, self._connections, self._options)
        )
        self._origins.listening(self._options.host, addresses)
        return url

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, and wait for those in flight."""
        self._is_draining = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.backpressure.num_requests:
                    await asyncio.sleep(0.05)

    async def close(self) -> None:
        """End the cores, which fails the requests in flight, and then stop listening."""
        self._is_draining = True
        await self.models.close()
        await self._exit.aclose()

    def _tracing(self) -> Trace | None:
        if not (endpoint := self._options.otlp_traces_endpoint):
            return None
        try:
            from jaxserve.frontend.server.tracing import Tracing

            tracing = Tracing(endpoint)
        except ImportError:
            raise StartError("--otlp-traces-endpoint needs `pip install jaxserve[otel]`") from None
        self._exit.push_async_callback(tracing.close)
        return tracing.record

    def _add_routes(self, router: web.UrlDispatcher) -> None:
        for path, route in ROUTES.items():
            router.add_post(path, self._handler(route))
        for path in PAGE_FILES:
            router.add_get(path, self._page)
        for path, handler in {
            "/version": self._version,
            "/v1/models": self._list_models,
            "/v1/models/{model:.+}": self._model,
            "/v1/responses/{id}": self._get_response,
            "/v1/responses/{id}/input_items": self._input_items,
            "/tokenizer_info": self._tokenizer_info,
            "/health": self._health,
            "/ping": self._health,
            "/livez": self._livez,
            "/metrics": self._metrics,
            "/openapi.json": self._openapi,
        }.items():
            router.add_get(path, handler)
        if root := self._options.root_path:
            router.add_get(root, self._to_page)
        router.add_post("/ping", self._health)
        router.add_delete("/v1/responses/{id}", self._delete_response)
        admin_routes = ADMIN_ROUTES if self._options.enable_admin else {}
        profile_routes = PROFILE_ROUTES if self._options.profile_dir else {}
        for path, (method, admin_route) in (admin_routes | profile_routes).items():
            router.add_route(method, path, self._admin_handler(admin_route))

    def _check_ready(self) -> None:
        if self._is_draining:
            raise ShuttingDown
        if not self.models.is_ready:
            raise Unavailable("The model is not ready.")

    @web.middleware
    async def _require_key(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        caller = self._keys.caller(request.headers) if self._keys.are_needed else ANYONE
        if caller is None and request.path not in (*PROBES, *PAGE_FILES, self._options.root_path):
            raise RequestError(None, "Missing or invalid API key.", status=401)
        current_caller.set(caller or ANYONE)
        current_request.get().key_label = current_caller.get().label
        return await handler(request)

    def _check_admin(self, request: web.Request) -> None:
        if self._keys.are_needed or self._keys.has_admin:
            if not self._keys.is_admin(request.headers):
                status = 403 if self._keys.are_needed else 401  # then a client's key has passed
                raise RequestError(None, "this route needs the key of --admin-key", status)
        elif "Origin" in request.headers:
            raise RequestError(None, "without --admin-key, a web page may not use this route", 403)

    def _handler(self, route: Route) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            self._check_ready()
            by_name = {model.names[0]: model for model in self.models}
            with self.backpressure.ticket(current_caller.get().digest) as ticket:
                fields = await read_body(request, ticket.hold_bytes)
                name = fields.get("model")
                if model := by_name.get(name) if isinstance(name, str) else None:
                    del fields["model"]  # it was valid on arrival, even if swapped since
                model = model or self.models.route(name, route.task)
                return await self._answer(request, route, fields, model, ticket)

        handle.__doc__ = route.summary
        return handle

    async def _answer(
        self, request: web.Request, route: Route, fields: Json, model: ServedModel, ticket: Ticket
    ) -> web.StreamResponse:
        record = current_request.get()
        record.model = model.names[0]
        num_running = model.host.service.client.num_slots if model.host else 0
        ticket.hold_choices(1, model, num_running)  # not sooner, or a slow sender holds a place
        keep = None
        if route.dialect is RESPONSES:
            fields, keep = await self.responses.resolve(fields, ticket.hold_bytes)
        async with self.models.using(model) as (host, leave), host.using() as (service, release):
            reply = await route.prepare(service, fields)
            if not isinstance(reply, dict):
                record.reply = reply
                if keep:
                    reply.keep = keep
                ticket.hold_choices(reply.num_choices - 1, model, num_running)
                ticket.hold_bytes(reply.num_bytes)
                if isinstance(reply, Reply) and reply.is_streamed:

                    def on_end() -> None:  # a slow reader holds up neither a swap nor an unloading
                        release()
                        leave()

                    return await stream(request, reply, on_end)
                reply = await reply.whole()
        return await send(request, reply)

    def _admin_handler(self, route: AdminRoute) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            self._check_admin(request)
            if not (request.path == "/stop_profile" and self.models.is_ready):  # even in a drain
                self._check_ready()
            model = self.models.route(request.query.get("model"), "generate")
            if request.method == "GET" and not model.host:  # a question is no reason to load it
                return web.json_response({request.path.removeprefix("/"): False})
            body = await read_body(request, lambda _: None) if request.body_exists else {}

            async def run() -> Json:
                async with self.models.using(model) as (host, _):
                    return await route(host, body, request.query, self._swap_wait_seconds)

            return web.json_response(await asyncio.shield(run()))  # even if the caller leaves

        handle.__doc__ = route.__doc__
        return handle

    async def _page(self, request: web.Request) -> web.StreamResponse:
        return web.FileResponse(PAGE / PAGE_FILES[request.path], headers=_PAGE_HEADERS)

    async def _to_page(self, request: web.Request) -> web.Response:
        return web.Response(status=308, headers={"Location": f"{self._options.root_path}/"})

    async def _version(self, request: web.Request) -> web.Response:
        """The server's version."""
        return web.json_response({"version": VERSION})

    async def _openapi(self, request: web.Request) -> web.Response:
        routes, options = request.app.router.routes(), self._options
        document = await asyncio.to_thread(
            describe, routes, options.root_path, needs_key=options.needs_key
        )
        return web.json_response(document)

    async def _list_models(self, request: web.Request) -> web.Response:
        """The served models and their adapters."""
        self._check_ready()
        listings = [model.listing() for model in self.models]
        lists = {key: [x for each in listings for x in each[key]] for key in ("data", "models")}
        return web.json_response({"object": "list", **lists})

    async def _model(self, request: web.Request) -> web.Response:
        """One model or adapter."""
        self._check_ready()
        model = self.models.route(name := request.match_info["model"], "generate")
        if model.host:
            return web.json_response(model.host.service.model_card(name))
        return web.json_response(model.listing()["data"][model.names.index(name)])

    async def _tokenizer_info(self, request: web.Request) -> web.Response:
        """A model's tokenizer settings and chat template."""
        self._check_ready()
        name = request.query.get("model")
        async with self.models.using(self.models.route(name, "generate")) as (host, _):
            return web.json_response(await asyncio.to_thread(host.service.tokenizer_info, name))

    async def _get_response(self, request: web.Request) -> web.Response:
        """A stored response."""
        if request.query.get("stream") == "true":
            raise RequestError("stream", "a stored response cannot be streamed again")
        body = self.responses.get(request.match_info["id"])
        return web.Response(body=body, content_type="application/json")

    async def _delete_response(self, request: web.Request) -> web.Response:
        """Delete a stored response."""
        return web.json_response(self.responses.delete(request.match_info["id"]))

    async def _input_items(self, request: web.Request) -> web.StreamResponse:
        """A page of a stored response's input."""
        page = await asyncio.to_thread(
            self.responses.input_items, request.match_info["id"], request.query
        )
        return await send(request, page)

    async def _livez(self, request: web.Request) -> web.Response:
        """200 as long as the server runs, even while it loads."""
        return web.json_response({"status": "alive"})

    async def _health(self, request: web.Request) -> web.Response:
        """200 if requests can be answered."""
        self._check_ready()
        first, *others = self.models
        health = self._health_of_all() if others else self._health_of(first)
        return web.json_response(health | {"authentication": self._keys.are_needed})

    def _health_of(self, model: ServedModel) -> Json:
        if not (host := model.host):
            raise Unavailable("the engine has stopped")
        if host.stopped.done():
            raise Unavailable(str(host.stopped.result()))
        if host.is_sleeping:
            raise Asleep
        if host.closed_since is None:
            return host.service.health()
        if (seconds := time.monotonic() - host.closed_since) > self._swap_wait_seconds:
            raise Unavailable(f"a swap has held requests for {seconds:.0f} s")
        return host.service.health() | {"swapping": True}

    def _health_of_all(self) -> Json:
        """Several models are healthy until none of them can answer."""
        states = {model.names[0]: model.state for model in self.models}
        if {*states.values()} <= {"failed", "asleep"}:
            raise Unavailable("every model has failed or is asleep")
        return {"status": "ok", "model": next(iter(states)), "models": states}

    async def _metrics(self, request: web.Request) -> web.Response:
        """Prometheus metrics."""
        self._check_ready()
        series = self._access.exposition(x for model in self.models for x in _series(model))
        return web.Response(body=series, headers={"Content-Type": "text/plain; version=0.0.4"})


def _series(model: ServedModel) -> Iterator[Metric]:
    labels = ["model_name", "engine"]
    loaded = GaugeMetricFamily("jaxserve:model_loaded", "1 while it has a core", labels=labels)
    failures = CounterMetricFamily("jaxserve:core_failures", "Cores that failed", labels=labels)
    for family, value in ((loaded, bool(model.host)), (failures, model.num_failures)):
        family.add_metric([model.names[0], "0"], value)
        yield family
    for (kind, key), count in model.tokens_by_key.items():
        family = CounterMetricFamily(
            f"jaxserve:{kind}_tokens_by_key", "Tokens by API key", labels=[*labels, "key"]
        )
        family.add_metric([model.names[0], "0", key], count)
        yield family
    if host := model.host:
        metrics = host.service.client.metrics
        metrics.swapping.set(host.closed_since is not None)
        metrics.held.set(host.num_held)
        yield from metrics.registry.collect()
