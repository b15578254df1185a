"""HTTP's side of bodies, streams and errors."""

import asyncio
import contextlib
import json
import time
import uuid

from aiohttp import web
from aiohttp.typedefs import Handler

from jaxserve.api.json_body import MAX_BODY_BYTES, read_fields
from jaxserve.api.reply import Json, Reply, as_failure, error_body
from jaxserve.errors import EngineError, RequestError
from jaxserve.tasks.decisions import Decision

DECISIONS = "/v1/systemone"  # it words its errors as D3's own server does
STALL_SECONDS = 60  # for a client to send its body, or to take in a full buffer of its stream
LARGE_BODY_BYTES = 2**16
UNBLOCKED_BYTES = 2**13  # a write that leaves no more in the buffer never waits
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


async def read_json(request: web.Request) -> Json:
    too_large = RequestError(None, f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB", 413)
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise too_large
    try:
        async with asyncio.timeout(STALL_SECONDS):
            body = await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except TimeoutError:
        raise RequestError(None, f"the body took over {STALL_SECONDS} s to arrive", 408) from None
    except web.RequestPayloadError as error:
        raise RequestError(None, "the body does not match its encoding or length") from error
    is_decision = request.path == DECISIONS
    if len(body) > LARGE_BODY_BYTES:
        return await asyncio.to_thread(read_fields, body, is_decision=is_decision)
    return read_fields(body, is_decision=is_decision)


async def send(request: web.Request, reply: Reply | Decision | Json) -> web.StreamResponse:
    if isinstance(reply, dict):
        return web.json_response(reply)
    if isinstance(reply, Decision) or not reply.is_streamed:
        return web.json_response(await reply.whole())
    response = web.StreamResponse(
        headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    )
    with contextlib.suppress(ConnectionError):  # the client left in the middle of a write
        await response.prepare(request)
        try:
            async with contextlib.aclosing(reply.chunks()) as chunks:
                async for chunk in chunks:
                    await _write(request, response, _frame(chunk) if chunk else b": keep-alive\n\n")
        except Exception as error:
            if isinstance(error, ConnectionError):
                raise
            await _write(request, response, _frame(error_body(as_failure(error))))
        await _write(request, response, b"data: [DONE]\n\n")
        await response.write_eof()
    return response


async def _write(request: web.Request, response: web.StreamResponse, frame: bytes) -> None:
    """A client that has stopped reading is dropped, or it would hold up a swap for ever."""
    transport = request.transport
    if not transport or transport.get_write_buffer_size() + len(frame) < UNBLOCKED_BYTES:
        return await response.write(frame)
    try:
        async with asyncio.timeout(STALL_SECONDS):
            await response.write(frame)
    except TimeoutError:
        transport.abort()
        raise ConnectionResetError from None


def _frame(content: Json) -> bytes:
    """ASCII only, since some clients split lines at U+2028 and its like."""
    return f"data: {_encode(content)}\n\n".encode()


_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@web.middleware
async def traced(request: web.Request, handler: Handler) -> web.StreamResponse:
    started, response = time.perf_counter(), await handler(request)
    if not response.prepared:
        response.headers["x-request-id"] = uuid.uuid4().hex
        response.headers["server-timing"] = f"total;dur={(time.perf_counter() - started) * 1e3:.1f}"
    return response


@web.middleware
async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    failure: RequestError | EngineError
    try:
        return await handler(request)
    except web.HTTPError as error:
        failure = RequestError(None, f"{request.method} {request.path}: {error.text}", error.status)
    except Exception as error:
        failure = as_failure(error)
    body = error_body(failure, is_decision=request.path == DECISIONS)
    return web.json_response(body, status=failure.status, headers=_HEADERS.get(failure.status))
