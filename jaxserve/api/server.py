"""The routes, and HTTP's side of errors, streams and disconnects."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Mapping
from typing import Any

import prometheus_client
from aiohttp import web
from aiohttp.typedefs import Handler

from jaxserve.api import schemas
from jaxserve.api.chat import ChatReply, encode_conversation
from jaxserve.api.completions import CompletionReply
from jaxserve.api.reply import Json, Reply
from jaxserve.engine import Engine
from jaxserve.errors import EngineError, RequestError
from jaxserve.tasks.generation import Generator

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 32 * 2**20
SHUTDOWN_SECONDS = 5


class Server:
    """It answers from the moment it listens: with 503 until `attach` gives it a warm engine."""

    def __init__(self) -> None:
        self._attached: Generator | None = None
        self._created = int(time.time())
        app = web.Application(middlewares=[_errors_as_json], client_max_size=MAX_BODY_BYTES)
        app.add_routes(
            [
                web.post("/v1/completions", self._completions),
                web.post("/v1/chat/completions", self._chat),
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

    def attach(self, engine: Engine) -> None:
        self._attached = Generator(engine)

    async def close(self) -> None:
        await self._runner.cleanup()

    @property
    def _generator(self) -> Generator:
        if self._attached is None:
            raise RequestError(None, "the model is still loading", status=503)
        if self._attached.engine.stopped.done():
            raise RequestError(None, str(self._attached.engine.stopped.result()), status=503)
        return self._attached

    async def _completions(self, request: web.Request) -> web.StreamResponse:
        body = self._parse(schemas.CompletionBody, await _read_json(request))
        return await _send(request, await asyncio.to_thread(CompletionReply, self._generator, body))

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        body = self._parse(schemas.ChatBody, await _read_json(request))
        return await _send(request, await asyncio.to_thread(ChatReply, self._generator, body))

    async def _models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._model_card()]})

    async def _model(self, request: web.Request) -> web.Response:
        self._check_model(request.match_info["model"])
        return web.json_response(self._model_card())

    async def _tokenize(self, request: web.Request) -> web.Response:
        fields, engine = await _read_json(request), self._generator.engine
        if fields.get("messages") is not None:
            chat = self._parse(schemas.Conversation, fields)
            ids = await asyncio.to_thread(encode_conversation, engine.text, chat)
        else:
            body = self._parse(schemas.TokenizeBody, fields)
            ids = await asyncio.to_thread(
                engine.text.tokenizer.encode,
                body.prompt,
                add_special_tokens=body.add_special_tokens,
            )
        window = engine.limits.max_model_len
        return web.json_response({"count": len(ids), "max_model_len": window, "tokens": ids})

    async def _detokenize(self, request: web.Request) -> web.Response:
        body = self._parse(schemas.DetokenizeBody, await _read_json(request))
        self._generator.check_ids("tokens", body.tokens)
        tokenizer = self._generator.engine.text.tokenizer
        return web.json_response({"prompt": tokenizer.decode(body.tokens)})

    async def _health(self, request: web.Request) -> web.Response:
        return web.json_response({"status": "ok", "model": self._generator.engine.model_name})

    async def _metrics(self, request: web.Request) -> web.Response:
        series = prometheus_client.generate_latest(self._generator.engine.metrics.registry)
        return web.Response(body=series, headers={"Content-Type": "text/plain; version=0.0.4"})

    def _model_card(self) -> Json:
        engine = self._generator.engine
        return {
            "id": engine.model_name,
            "object": "model",
            "created": self._created,
            "owned_by": "jaxserve",
            "max_model_len": engine.limits.max_model_len,
        }

    def _parse(self, schema: type[schemas.AnyBody], fields: Mapping[str, Any]) -> schemas.AnyBody:
        body = schemas.parse(schema, fields)
        self._check_model(body.model)
        return body

    def _check_model(self, name: str | None) -> None:
        served = self._generator.engine.model_name
        if name and name != served:
            raise RequestError("model", f"{name!r} is not served here; use {served!r}", status=404)


async def _read_json(request: web.Request) -> Json:
    try:
        fields = json.loads(await request.read())
    except web.RequestPayloadError as error:
        raise RequestError(None, "the body does not match its encoding or length") from error
    except (ValueError, RecursionError) as error:
        raise RequestError(None, f"the body is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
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
                    await response.write(_frame(chunk))
        except EngineError as error:
            await response.write(_frame(_error_body(500, str(error))))
        await response.write_eof(b"data: [DONE]\n\n")
    return response


def _frame(content: Json) -> bytes:
    """ASCII only, since some clients split lines at U+2028 and its like."""
    return f"data: {json.dumps(content, separators=(',', ':'))}\n\n".encode()


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    param = None
    try:
        return await handler(request)
    except RequestError as error:
        status, message, param = error.status, str(error), error.param
    except web.HTTPError as error:
        status, message = error.status, f"{request.method} {request.path}: {error.text}"
    except EngineError as error:
        status, message = 500, str(error)
    except Exception:
        logger.exception("%s failed", request.match_info.route.resource)
        status, message = 500, "internal error; the server's log has the cause"
    return web.json_response(_error_body(status, message, param), status=status)


def _error_body(status: int, message: str, param: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}
