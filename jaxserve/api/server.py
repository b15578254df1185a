"""The routes, and who gets through to them."""

import asyncio
import contextlib
import hmac
from collections.abc import Awaitable, Callable, Iterator

import prometheus_client
from aiohttp import web
from aiohttp.typedefs import Handler

from jaxserve.api import schemas
from jaxserve.api.host import Host
from jaxserve.api.json_body import MAX_BODY_BYTES
from jaxserve.api.reply import Json, Reply
from jaxserve.api.service import Service
from jaxserve.api.wire import DECISIONS, errors_as_json, read_json, send, traced
from jaxserve.config import MAX_QUEUED_REQUESTS
from jaxserve.engine import AnyEngine
from jaxserve.errors import RequestError
from jaxserve.runtime.profiling import Profiler
from jaxserve.tasks.decisions import Decision

CLOSING_SECONDS = 2
MAX_HELD_BYTES = 16 * MAX_BODY_BYTES  # the bodies of all requests in flight
UNSIZED_BYTES = 2**20  # what a chunked body counts as

Prepare = Callable[[Service, Json], Awaitable[Reply | Decision | Json]]


class Server:
    """It answers from the moment it listens: with 503 until `attach` gives it a warm engine."""

    def __init__(
        self,
        api_key: str | None = None,
        *,
        enable_admin: bool = False,
        profiler: Profiler | None = None,
        max_queued: int = MAX_QUEUED_REQUESTS,
    ) -> None:
        self.host: Host | None = None
        self._api_key, self._profiler, self._max_queued = api_key, profiler, max_queued
        self._num_in_flight = self._held_bytes = 0
        self._is_draining = False
        app = web.Application(
            middlewares=[traced, errors_as_json, self._guarded], client_max_size=MAX_BODY_BYTES
        )
        app.router.add_post("/v1/completions", self._handler(Service.completion))
        app.router.add_post("/v1/chat/completions", self._handler(Service.chat))
        app.router.add_post(DECISIONS, self._handler(Service.decision))
        app.router.add_post("/tokenize", self._handler(Service.tokenize))
        app.router.add_post("/detokenize", self._handler(Service.detokenize))
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{model:.+}", self._model)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        if enable_admin:
            app.router.add_post("/v1/models/load", self._load)
        if profiler:
            app.router.add_post("/{switch:start|stop}_profile", self._profile)
        # Cancelling the handler of a client that has left is what aborts its request.
        self._runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, shutdown_timeout=CLOSING_SECONDS
        )

    async def listen(self, host: str, port: int) -> str:
        """-> the URL. Port 0 takes any free port."""
        await self._runner.setup()
        await web.TCPSite(self._runner, host, port, backlog=1024).start()
        return f"http://{f'[{host}]' if ':' in host else host}:{self._runner.addresses[0][1]}"

    def attach(self, engine: AnyEngine) -> Host:
        self.host = Host(engine)
        return self.host

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, and wait for those in flight."""
        self._is_draining = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._num_in_flight:
                    await asyncio.sleep(0.05)

    async def close(self) -> None:
        await self._runner.cleanup()

    @property
    def _ready(self) -> Host:
        if self.host is None:
            raise RequestError(None, "The model is not ready.", status=503)
        if self.host.stopped.done():
            raise RequestError(None, str(self.host.stopped.result()), status=503)
        if self._is_draining:
            raise RequestError(None, "the server is shutting down", status=503)
        return self.host

    @web.middleware
    async def _guarded(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if self._api_key and request.path != "/health":
            headers = request.headers.get("Authorization", ""), f"Bearer {self._api_key}"
            if not hmac.compare_digest(
                *(text.encode(errors="surrogateescape") for text in headers)
            ):
                raise RequestError(None, "Missing or invalid API key.", status=401)
        return await handler(request)

    def _handler(self, prepare: Prepare) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            host = self._ready
            num_bytes = min(request.content_length or UNSIZED_BYTES, MAX_BODY_BYTES)
            self._check_room(host.service.engine.limits.max_num_seqs, num_bytes)
            with self._queued(1, num_bytes):
                fields, name = await read_json(request), host.service.engine.model_name
                async with host.using() as service:
                    if fields.get("model") == name:  # so it was, even if it waited for a swap
                        del fields["model"]
                    reply = await prepare(service, fields)
                    with self._queued(reply.num_choices - 1 if isinstance(reply, Reply) else 0):
                        return await send(request, reply)

        return handle

    def _check_room(self, num_running: int, num_bytes: int) -> None:
        """A request that finds room is taken with all its choices."""
        if self._num_in_flight >= num_running + self._max_queued:
            raise RequestError(None, f"the queue is at its limit of {self._max_queued:,}", 429)
        if self._held_bytes + num_bytes > MAX_HELD_BYTES:
            limit = f"{MAX_HELD_BYTES >> 20} MiB"
            raise RequestError(None, f"the bodies in flight are at their limit of {limit}", 429)

    @contextlib.contextmanager
    def _queued(self, num_choices: int, num_bytes: int = 0) -> Iterator[None]:
        self._num_in_flight += num_choices
        self._held_bytes += num_bytes
        try:
            yield
        finally:
            self._num_in_flight -= num_choices
            self._held_bytes -= num_bytes

    async def _models(self, request: web.Request) -> web.Response:
        return web.json_response(self._ready.service.models())

    async def _model(self, request: web.Request) -> web.Response:
        return web.json_response(self._ready.service.model_card(request.match_info["model"]))

    async def _health(self, request: web.Request) -> web.Response:
        health = self._ready.service.health()
        return web.json_response(health | {"authentication": bool(self._api_key)})

    async def _metrics(self, request: web.Request) -> web.Response:
        series = prometheus_client.generate_latest(self._ready.service.engine.metrics.registry)
        return web.Response(body=series, headers={"Content-Type": "text/plain; version=0.0.4"})

    async def _load(self, request: web.Request) -> web.Response:
        host = self._ready
        await host.load(schemas.parse(schemas.LoadBody, await read_json(request)))
        return web.json_response(host.service.model_card(None))

    async def _profile(self, request: web.Request) -> web.Response:
        assert self._profiler
        if request.match_info["switch"] == "start":
            _ = self._ready
            await asyncio.to_thread(self._profiler.start)
            return web.json_response({"status": "recording"})
        folder = await asyncio.to_thread(self._profiler.stop)
        return web.json_response({"status": "written", "folder": str(folder)})
