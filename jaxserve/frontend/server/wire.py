"""Read request bodies from HTTP, and write replies, streams and errors to it."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from jaxserve.errors import EngineError, RequestError
from jaxserve.frontend.protocols import executors
from jaxserve.frontend.protocols.dialects import DECISIONS, Dialect
from jaxserve.frontend.protocols.json_reader import (
    MAX_BODY_BYTES,
    VALUE_BYTES,
    count_values,
    read_fields,
)
from jaxserve.frontend.protocols.json_writer import HasLazyList, Writer
from jaxserve.frontend.protocols.reply import Json, OnEnd, Reply, as_failure
from jaxserve.frontend.protocols.service import dialect_of

CLIENT_SECONDS = 60  # for a client to send its body, or to take in a full buffer of its stream
LARGE_BODY_BYTES = 2**16
UNBLOCKED_BYTES = 2**13  # a write that leaves no more in the buffer never waits
KEEP_ALIVE_SECONDS = 2
_body_writer, _frame_writer = Writer(), Writer((",", ":"))
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


async def read_body(request: web.Request, hold: Callable[[int], None]) -> Json:
    """Read and parse a JSON body, and tell `hold` of the memory that it takes.

    `hold` gets the bytes as they come, since Content-Length may be absent or count compressed
    bytes. It then gets what their values will take, before they are parsed.
    """
    body = bytearray()
    try:
        async with asyncio.timeout(CLIENT_SECONDS):
            while part := await request.content.readany():
                if max(len(body) + len(part), request.content_length or 0) > MAX_BODY_BYTES:
                    limit = f"{MAX_BODY_BYTES >> 20} MiB"
                    raise RequestError(None, f"the body is over the limit of {limit}", 413)
                hold(len(part))
                body += part
    except TimeoutError:
        raise RequestError(None, f"the body took over {CLIENT_SECONDS} s to arrive", 408) from None
    except web.RequestPayloadError as error:
        raise RequestError(None, "the body does not match its encoding or length") from error
    parse = functools.partial(read_fields, body, is_decision=dialect_of(request.path) is DECISIONS)
    if len(body) <= LARGE_BODY_BYTES:
        hold(VALUE_BYTES * count_values(body))
        return parse()
    executors.request_executor.set(executors.LARGE)  # for the rest of this request
    hold(VALUE_BYTES * await executors.prepared(functools.partial(count_values, body), None))
    return await executors.prepared(parse, None)


async def send(request: web.Request, content: Json) -> web.StreamResponse:
    """Send a whole JSON reply. A client that has stopped reading is dropped."""
    response = web.StreamResponse()
    response.content_type = "application/json"
    with contextlib.suppress(ConnectionError):  # the client left in the middle of a write
        blocks = _body_writer.blocks(content)
        first = await anext(blocks), await anext(blocks, b"")
        if not first[1]:
            response.content_length = len(first[0])
        await response.prepare(request)
        await _write(request, response, b"".join(first))
        async for block in blocks:
            await _write(request, response, block)
        await _write_or_drop(request, response.write_eof())
    return response


async def stream(request: web.Request, reply: Reply, on_end: OnEnd) -> web.StreamResponse:
    """Send a reply as server-sent events. A client that has stopped reading is dropped."""
    response = web.StreamResponse()
    with contextlib.suppress(ConnectionError):
        await _send_events(request, response, reply, on_end)
        await _write_or_drop(request, response.write_eof())
    return response


async def _send_events(
    request: web.Request, response: web.StreamResponse, reply: Reply, on_end: OnEnd
) -> None:
    is_writing, has_written, dialect = False, False, dialect_of(request.path)

    async def keep_alive() -> None:
        """Ping a silent stream, which a proxy may cut during a queue or a long prefill."""
        nonlocal has_written
        with contextlib.suppress(ConnectionError):
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                if not (is_writing or has_written):  # it must not land inside a frame
                    await _write(request, response, dialect.keep_alive)
                has_written = False

    response.headers.update({"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    await response.prepare(request)
    pings = asyncio.create_task(keep_alive())
    try:
        async with contextlib.aclosing(reply.chunks(on_end)) as batches:
            async for chunks in batches:
                try:
                    frames = (
                        b"".join([_frame(dialect, each) for each in chunks]) or dialect.keep_alive
                    )
                except HasLazyList:
                    frames = await _long_frames(chunks)
                is_writing = True
                await _write(request, response, frames)
                is_writing, has_written = False, True
    except ConnectionError:
        raise
    except Exception as error:
        last = reply.failure_chunk(dialect.error_body(as_failure(error)))
        await _write(request, response, _frame(dialect, last))
    finally:
        pings.cancel()
    if dialect.last_frame:
        await _write(request, response, dialect.last_frame)


def _write(request: web.Request, response: web.StreamResponse, part: bytes) -> Awaitable[None]:
    transport = request.transport
    if transport and transport.get_write_buffer_size() + len(part) < UNBLOCKED_BYTES:
        return response.write(part)
    return _write_slowly(request, response, part)


async def _write_slowly(request: web.Request, response: web.StreamResponse, part: bytes) -> None:
    for start in range(0, len(part), LARGE_BODY_BYTES):
        await _write_or_drop(request, response.write(part[start : start + LARGE_BODY_BYTES]))


async def _write_or_drop(request: web.Request, writing: Awaitable[None]) -> None:
    """Wait for a write, and drop the connection if the client does not take it in time."""
    try:
        async with asyncio.timeout(CLIENT_SECONDS):
            await writing
    except TimeoutError:
        if request.transport:
            request.transport.abort()
        raise ConnectionResetError from None


def _frame(dialect: Dialect, content: Json) -> bytes:
    name = f"event: {content['type']}\n" if dialect.names_events else ""
    return f"{name}data: {_frame_writer.encode(content)}\n\n".encode()


async def _long_frames(contents: list[Json]) -> bytes:
    """The frames of chunks that hold lazy lists, which are encoded on another thread."""
    parts = []
    for content in contents:
        parts += [b"data: ", *[block async for block in _frame_writer.blocks(content)], b"\n\n"]
    return b"".join(parts)


@web.middleware
async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    failure: RequestError | EngineError
    try:
        return await handler(request)
    except web.HTTPError as error:
        failure = RequestError(None, f"{request.method} {request.path}: {error.text}", error.status)
    except Exception as error:
        failure = as_failure(error)
    body = dialect_of(request.path).error_body(failure)
    return web.json_response(body, status=failure.status, headers=_HEADERS.get(failure.status))
