"""The routes, and HTTP's side of errors, streams and disconnects."""

import contextlib
import hmac
import json
import logging
import time
import uuid

import prometheus_client
from aiohttp import web
from aiohttp.typedefs import Handler

from jaxserve.api.reply import Json, Reply, error_body
from jaxserve.api.service import Service
from jaxserve.engine import AnyEngine
from jaxserve.errors import DecisionError, EngineError, RequestError

logger = logging.getLogger(__name__)

DECISIONS = "/v1/systemone"  # it words its errors as D3's own server does
MAX_BODY_BYTES = 64 * 2**20  # holds the largest video, in base64
SHUTDOWN_SECONDS = 5


class Server:
    """It answers from the moment it listens: with 503 until `attach` gives it a warm engine."""

    def __init__(self, api_key: str | None = None) -> None:
        self._attached: Service | None = None
        self._api_key = api_key
        app = web.Application(
            middlewares=[_traced, _errors_as_json, self._guarded], client_max_size=MAX_BODY_BYTES
        )
        app.add_routes(
            [
                web.post("/v1/completions", self._completions),
                web.post("/v1/chat/completions", self._chat),
                web.post(DECISIONS, self._decisions),
                web.get("/v1/models", self._models),
                web.get("/v1/models/{model:.+}", self._model),
                web.post("/tokenize", self._tokenize),
                web.post("/detokenize", self._detokenize),
                web.get("/health", self._health),
                web.get("/metrics", self._metrics),
            ]
        )
        # Cancelling the handler of a client that has left is what aborts its request.
        self._runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, shutdown_timeout=SHUTDOWN_SECONDS
        )

    async def listen(self, host: str, port: int) -> str:
        """-> the URL. Port 0 takes any free port."""
        await self._runner.setup()
        await web.TCPSite(self._runner, host, port, backlog=1024).start()
        return f"http://{f'[{host}]' if ':' in host else host}:{self._runner.addresses[0][1]}"

    def attach(self, engine: AnyEngine) -> None:
        self._attached = Service(engine)

    async def close(self) -> None:
        await self._runner.cleanup()

    @property
    def _service(self) -> Service:
        if self._attached is None:
            raise RequestError(None, "The model is not ready.", status=503)
        if self._attached.engine.stopped.done():
            raise RequestError(None, str(self._attached.engine.stopped.result()), status=503)
        return self._attached

    @web.middleware
    async def _guarded(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if self._api_key and request.path != "/health":
            headers = request.headers.get("Authorization", ""), f"Bearer {self._api_key}"
            if not hmac.compare_digest(
                *(text.encode(errors="surrogateescape") for text in headers)
            ):
                raise RequestError(None, "Missing or invalid API key.", status=401)
        return await handler(request)

    async def _completions(self, request: web.Request) -> web.StreamResponse:
        return await _send(request, await self._service.completion(await _read_json(request)))

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        return await _send(request, await self._service.chat(await _read_json(request)))

    async def _decisions(self, request: web.Request) -> web.Response:
        decision = await self._service.decision(await _read_json(request))
        return web.json_response(await decision.whole())

    async def _models(self, request: web.Request) -> web.Response:
        return web.json_response(self._service.models())

    async def _model(self, request: web.Request) -> web.Response:
        return web.json_response(self._service.model_card(request.match_info["model"]))

    async def _tokenize(self, request: web.Request) -> web.Response:
        return web.json_response(await self._service.tokenize(await _read_json(request)))

    async def _detokenize(self, request: web.Request) -> web.Response:
        return web.json_response(await self._service.detokenize(await _read_json(request)))

    async def _health(self, request: web.Request) -> web.Response:
        return web.json_response(self._service.health() | {"authentication": bool(self._api_key)})

    async def _metrics(self, request: web.Request) -> web.Response:
        series = prometheus_client.generate_latest(self._service.engine.metrics.registry)
        return web.Response(body=series, headers={"Content-Type": "text/plain; version=0.0.4"})


async def _read_json(request: web.Request) -> Json:
    is_decision = request.path == DECISIONS
    try:
        fields = json.loads(await request.read())
    except web.RequestPayloadError as error:
        raise RequestError(None, "the body does not match its encoding or length") from error
    except (ValueError, RecursionError) as error:
        if is_decision:
            raise DecisionError("The request body must be JSON.") from error
        raise RequestError(None, f"the body is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        if is_decision:
            raise DecisionError("The request body must be a JSON object.")
        raise RequestError(None, "the body must be a JSON object")
    return fields


async def _send(request: web.Request, reply: Reply) -> web.StreamResponse:
    if not reply.is_streamed:
        return web.json_response(await reply.whole())
    response = web.StreamResponse(
        headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    )
    with contextlib.suppress(ConnectionError):  # the client left in the middle of a write
        await response.prepare(request)
        try:
            async with contextlib.aclosing(reply.chunks()) as chunks:
                async for chunk in chunks:
                    await response.write(_frame(chunk) if chunk else b": keep-alive\n\n")
        except EngineError as error:
            await response.write(_frame(error_body(error)))
        await response.write_eof(b"data: [DONE]\n\n")
    return response


def _frame(content: Json) -> bytes:
    """ASCII only, since some clients split lines at U+2028 and its like."""
    return f"data: {json.dumps(content, separators=(',', ':'))}\n\n".encode()


@web.middleware
async def _traced(request: web.Request, handler: Handler) -> web.StreamResponse:
    started, response = time.perf_counter(), await handler(request)
    if not response.prepared:
        response.headers["x-request-id"] = uuid.uuid4().hex
        response.headers["server-timing"] = f"total;dur={(time.perf_counter() - started) * 1e3:.1f}"
    return response


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    failure: RequestError | EngineError
    try:
        return await handler(request)
    except (RequestError, EngineError) as error:
        failure = error
    except web.HTTPError as error:
        failure = RequestError(None, f"{request.method} {request.path}: {error.text}", error.status)
    except Exception:
        logger.exception("%s failed", request.match_info.route.resource)
        failure = EngineError("internal error; the server's log has the cause")
    body = error_body(failure, is_decision=request.path == DECISIONS)
    headers = {"WWW-Authenticate": "Bearer"} if failure.status == 401 else None
    return web.json_response(body, status=failure.status, headers=headers)
