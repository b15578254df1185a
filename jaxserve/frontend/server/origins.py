"""Keep other sites' web pages out, and let in those of the origins that were allowed.

Any page may post to a local port. It can even make its own name lead there, and then read the
replies as its own. A key stops both, so names are checked on a server that has none.
"""

import ipaddress
import socket
from collections.abc import Collection

from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from jaxserve.errors import RequestError


class Origins:
    """Checks Host and Origin, and answers CORS. `closed_paths` never open to another origin."""

    def __init__(
        self,
        origins: Collection[str],
        hosts: Collection[str],
        closed_paths: Collection[str],
        *,
        has_key: bool,
    ) -> None:
        self._origins, self._closed = {each.rstrip("/").lower() for each in origins}, closed_paths
        self._allowed_hosts, self._has_key = {*map(_host_in, hosts)}, has_key
        self._own_hosts: set[str] = set()
        self._is_on_loopback = True

    def listening(self, host: str, addresses: Collection[str]) -> None:
        """Note the server's own names: `host` as it was asked for, and the bound `addresses`."""
        self._is_on_loopback = all(ipaddress.ip_address(each).is_loopback for each in addresses)
        names = [host] if self._is_on_loopback else [host, socket.gethostname()]
        self._own_hosts = {*map(_host_in, names)}

    @web.middleware
    async def guarded(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not self._accepts_host(request):
            cause = "this server does not answer to that Host; add it to --allowed-hosts"
            raise RequestError(None, cause, 403)
        if "Origin" in request.headers and not (
            self._is_same_origin(request) or self._allows(request)
        ):
            cause = "a web page of another origin may not use this route"
            remedy = "" if request.path in self._closed else "; add it to --allowed-origins"
            raise RequestError(None, cause + remedy, 403)
        if request.method != "OPTIONS" or not self._allows(request):
            return await handler(request)
        asked = request.headers.get("Access-Control-Request-Headers", "")  # it comes with no key
        headers = {
            "Access-Control-Allow-Methods": "GET, POST, DELETE",
            "Access-Control-Max-Age": "600",
        }
        headers["Access-Control-Allow-Headers"] = asked if asked.isascii() else ""
        return web.Response(status=204, headers=headers)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if self._origins:
            response.headers["Vary"] = "Origin"
        if self._allows(request):
            origin = "*" if "*" in self._origins else request.headers["Origin"]
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "x-request-id, retry-after"

    def _accepts_host(self, request: web.Request) -> bool:
        if "Host" not in request.headers:  # which no browser leaves out
            return True
        host = _host_in(request.headers["Host"])
        if self._allowed_hosts & {host, "*"} or host in self._own_hosts or _is_loopback(host):
            return True
        if _address(host) and not self._is_on_loopback:  # a probe's, and no page can rebind it
            return True
        if self._allowed_hosts or (self._is_on_loopback and not self._has_key):
            return False
        # On a network, programs reach the server by any name. A page needs one that it cannot own.
        is_local_name = "." not in host or host.endswith(".local")
        return self._has_key or is_local_name or "Origin" not in request.headers

    def _is_same_origin(self, request: web.Request) -> bool:
        """Whether the page is this server's. Sec-Fetch-Site holds even if a proxy rewrote Host."""
        if request.headers.get("Sec-Fetch-Site") == "same-origin":
            return True
        authority = request.headers["Origin"].partition("://")[2]
        return authority.lower() == request.headers.get("Host", "?").lower()

    def _allows(self, request: web.Request) -> bool:
        origin = request.headers.get("Origin", "").lower()
        return bool(origin and self._origins & {origin, "*"} and request.path not in self._closed)


def _host_in(authority: str) -> str:
    """The host of an authority, without its port, brackets, capitals or final dot."""
    if _address(authority):
        return authority.lower()
    try:
        url = URL(f"//{authority.rpartition('://')[2]}")
    except ValueError:
        return "?."
    return "?." if url.user or not url.raw_host else url.raw_host.rstrip(".")


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _is_loopback(host: str) -> bool:
    if address := _address(host):
        return address.is_loopback or address.is_unspecified
    return host.rpartition(".")[2] == "localhost"
