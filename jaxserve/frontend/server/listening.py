"""Open the server's port, with TLS and under a path's prefix if the flags ask for those."""

import asyncio
import contextlib
import functools
import ssl
from collections.abc import AsyncIterator, Callable
from typing import Any, NoReturn

from aiohttp import web
from yarl import URL

from jaxserve.errors import StartError
from jaxserve.frontend.server.connections import HANDSHAKE_SECONDS, Connections, log_loop_error
from jaxserve.frontend.server.options import ServerOptions


@contextlib.asynccontextmanager
async def listening(
    handlers: web.Server, connections: Connections, options: ServerOptions
) -> AsyncIterator[tuple[str, list[str]]]:
    """Accept connections inside the block, and yield the URL and the addresses that were bound."""
    loop, host, tls = asyncio.get_running_loop(), options.host, _tls(options)
    loop.set_exception_handler(log_loop_error)
    if options.root_path:
        handlers.request_factory = _without_prefix(handlers.request_factory, options.root_path)
    try:
        listener = await loop.create_server(
            functools.partial(connections.accept, handlers),
            host,
            options.port,
            backlog=1024,
            ssl=tls,
            ssl_handshake_timeout=HANDSHAKE_SECONDS if tls else None,
        )
    except (OSError, OverflowError) as error:
        raise StartError(f"cannot listen on {host}, --port {options.port}: {error}") from error
    sweeping = loop.create_task(connections.sweep())
    addresses = [each.getsockname() for each in listener.sockets]
    authority = f"{f'[{host}]' if ':' in host else host}:{addresses[0][1]}"
    try:
        url = f"{'https' if tls else 'http'}://{authority}{options.root_path}"
        yield url, [address[0] for address in addresses]
    finally:
        sweeping.cancel()
        listener.close()


def _tls(options: ServerOptions) -> ssl.SSLContext | None:
    def refuse_password() -> NoReturn:
        raise StartError("the TLS key is encrypted; give one that has no password")

    if not options.ssl_certfile:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile, refuse_password)
    except OSError as error:
        is_content = isinstance(error, ssl.SSLError)
        cause = "they are not a certificate and its key in PEM" if is_content else error.strerror
        raise StartError(f"cannot use --ssl-certfile and --ssl-keyfile: {cause}") from None
    return context


def _without_prefix(make_request: Callable[..., Any], prefix: str) -> Callable[..., Any]:
    """Take the prefix off a path before any code reads it. A proxy may have done so already."""

    def make(message: Any, *rest: Any) -> Any:
        if (path := message.url.raw_path).startswith(f"{prefix}/"):
            query = message.url.raw_query_string
            url = URL.build(path=path.removeprefix(prefix), query_string=query, encoded=True)
            message = message._replace(url=url, path=str(url))
        return make_request(message, *rest)

    return make
