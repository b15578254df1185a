"""The HTTP application: its routes, and the keys that guard them."""

import asyncio
import contextlib
import functools
import hmac
import logging
import time
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from jaxserve.config import VERSION
from jaxserve.errors import Asleep, RequestError
from jaxserve.frontend.client import AnyClient
from jaxserve.frontend.model_host import ModelHost
from jaxserve.frontend.protocols.reply import Reply
from jaxserve.frontend.protocols.service import ROUTES, Route
from jaxserve.frontend.server.access_log import Access, current_request
from jaxserve.frontend.server.admin import ADMIN_ROUTES, AdminRoute
from jaxserve.frontend.server.backpressure import Backpressure
from jaxserve.frontend.server.connections import Connections, RateLimitFilter, log_loop_error
from jaxserve.frontend.server.origins import Origins
from jaxserve.frontend.server.wire import errors_as_json, read_body, send, stream
from jaxserve.link.messages import ServerOptions

logger = logging.getLogger(__name__)
logger.addFilter(RateLimitFilter())  # aiohttp logs malformed requests here, and quotes them

LAST_WRITE_SECONDS = 2

ADMIN_PATHS = (*ADMIN_ROUTES, "/start_profile", "/stop_profile")
PAGE = Path(__file__).with_name("page")
PAGE_FILES = {"/": "index.html"} | {f"/page/{path.name}": path.name for path in PAGE.iterdir()}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; "
    "base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
    "X-Content-Type-Options": "nosniff",
}


class Server:
    """The HTTP server. Once it listens it answers 503, until `attach` gives it a model."""

    def __init__(self, options: ServerOptions) -> None:
        self.host: ModelHost | None = None
        self.backpressure = Backpressure(options.max_queued)
        self._api_key, self._admin_key = options.api_key, options.admin_key
        self._swap_wait_seconds, self._is_draining = options.swap_wait_seconds, False
        self._access = Access(
            is_logged=options.access_log,
            prefix=options.metrics_prefix,
            echoes_ids=options.echoes_request_ids,
        )
        self._origins = Origins(
            options.allowed_origins, options.allowed_hosts, ADMIN_PATHS, has_key=bool(self._api_key)
        )
        self._connections, self._listening = Connections(), contextlib.ExitStack()
        middlewares = [self._connections.tracked, self._access.recorded, errors_as_json]
        app = web.Application(middlewares=[*middlewares, self._origins.guarded, self._require_key])
        app.on_response_prepare.extend([self._access.add_headers, self._origins.add_headers])
        for path, route in ROUTES.items():
            app.router.add_post(path, self._handler(route))
        for path in PAGE_FILES:
            app.router.add_get(path, self._page)
        app.router.add_get("/version", self._version)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{model:.+}", self._model)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        for path, (method, admin_route) in ADMIN_ROUTES.items() if options.enable_admin else ():
            app.router.add_route(method, path, self._admin_handler(admin_route))
        if options.has_profiler:
            app.router.add_post("/{switch:start|stop}_profile", self._profile)
        # Cancelling the handler of a client that has left is what aborts its request.
        self._runner = web.AppRunner(
            app,
            handler_cancellation=True,
            access_log=None,
            logger=logger,
            shutdown_timeout=LAST_WRITE_SECONDS,
        )

    async def listen(self, host: str, port: int) -> str:
        """Start listening, and return the URL. Port 0 takes any free port."""
        await self._runner.setup()
        loop, handlers = asyncio.get_running_loop(), self._runner.server
        assert handlers
        loop.set_exception_handler(log_loop_error)
        accept = functools.partial(self._connections.accept, handlers)
        listener = await loop.create_server(accept, host, port, backlog=1024)
        self._listening.callback(listener.close)
        self._listening.callback(loop.create_task(self._connections.sweep()).cancel)
        addresses = [each.getsockname() for each in listener.sockets]
        self._origins.listening(host, [address[0] for address in addresses])
        return f"http://{f'[{host}]' if ':' in host else host}:{addresses[0][1]}"

    def attach(self, client: AnyClient) -> ModelHost:
        self.host = ModelHost(client)
        return self.host

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, and wait for those in flight."""
        self._is_draining = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.backpressure.num_requests:
                    await asyncio.sleep(0.05)

    async def close(self) -> None:
        self._listening.close()
        await self._runner.cleanup()

    @property
    def _ready_host(self) -> ModelHost:
        """The model's host, or a 503 if it cannot take requests."""
        if self.host is None:
            raise RequestError(None, "The model is not ready.", status=503)
        if self.host.stopped.done():
            raise RequestError(None, str(self.host.stopped.result()), status=503)
        if self._is_draining:
            raise RequestError(None, "the server is shutting down", status=503)
        return self.host

    @web.middleware
    async def _require_key(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        is_open = not self._api_key or request.path == "/health" or request.path in PAGE_FILES
        if not (is_open or _has_key(request, self._api_key) or _has_key(request, self._admin_key)):
            raise RequestError(None, "Missing or invalid API key.", status=401)
        return await handler(request)

    def _check_admin(self, request: web.Request) -> None:
        if self._api_key or self._admin_key:
            if not _has_key(request, self._admin_key):
                status = 403 if self._api_key else 401  # a client's key has passed, if there is one
                raise RequestError(None, "this route needs the key of --admin-key", status)
        elif "Origin" in request.headers:
            raise RequestError(None, "without --admin-key, a web page may not use this route", 403)

    def _handler(self, route: Route) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            host = self._ready_host
            name, limits = host.service.client.model_name, host.service.client.limits
            with self.backpressure.ticket(limits.max_num_seqs) as ticket:
                fields = await read_body(request, ticket.hold_bytes)
                ticket.hold_choices(1)  # not sooner, or a slow sender would hold a place
                async with host.using() as (service, release):
                    if fields.get("model") == name:  # valid on arrival, even if swapped since
                        del fields["model"]
                    reply = await route.prepare(service, fields)
                    if not isinstance(reply, dict):
                        current_request.get().reply = reply
                        ticket.hold_choices(reply.num_choices - 1)
                        ticket.hold_bytes(reply.num_bytes)
                        if isinstance(reply, Reply) and reply.is_streamed:
                            return await stream(request, reply, release)
                        reply = await reply.whole()
                return await send(request, reply)

        return handle

    async def _page(self, request: web.Request) -> web.StreamResponse:
        return web.FileResponse(PAGE / PAGE_FILES[request.path], headers=_PAGE_HEADERS)

    async def _version(self, request: web.Request) -> web.Response:
        return web.json_response({"version": VERSION})

    async def _models(self, request: web.Request) -> web.Response:
        return web.json_response(self._ready_host.service.models())

    async def _model(self, request: web.Request) -> web.Response:
        return web.json_response(self._ready_host.service.model_card(request.match_info["model"]))

    async def _health(self, request: web.Request) -> web.Response:
        host = self._ready_host
        if host.is_sleeping:
            raise Asleep
        health = host.service.health() | {"authentication": bool(self._api_key)}
        if host.closed_since is not None:
            if (seconds := time.monotonic() - host.closed_since) > self._swap_wait_seconds:
                raise RequestError(None, f"a swap has held requests for {seconds:.0f} s", 503)
            health["swapping"] = True
        return web.json_response(health)

    async def _metrics(self, request: web.Request) -> web.Response:
        host = self._ready_host
        metrics = host.service.client.metrics
        metrics.swapping.set(host.closed_since is not None)
        metrics.held.set(host.num_held)
        series = self._access.exposition(metrics.registry)
        return web.Response(body=series, headers={"Content-Type": "text/plain; version=0.0.4"})

    def _admin_handler(self, route: AdminRoute) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            self._check_admin(request)
            return web.json_response(
                await route(self._ready_host, request, self._swap_wait_seconds)
            )

        return handle

    async def _profile(self, request: web.Request) -> web.Response:
        self._check_admin(request)
        if request.match_info["switch"] == "start":
            await self._ready_host.call_core("start_profile")
            return web.json_response({"status": "recording"})
        # A trace may also be stopped while the server drains.
        folder = await (self.host or self._ready_host).call_core("stop_profile")
        return web.json_response({"status": "written", "folder": str(folder)})


def _has_key(request: web.Request, key: str | None) -> bool:
    wanted = {"Authorization": f"Bearer {key}", "x-api-key": key} if key else {}
    pairs = ((request.headers.get(name, ""), value) for name, value in wanted.items())
    return any(
        hmac.compare_digest(*(text.encode(errors="surrogateescape") for text in pair))
        for pair in pairs
    )
