"""Let the pages of some other origins call the API. They can never call an admin route."""

from collections.abc import Collection

from aiohttp import web
from aiohttp.typedefs import Handler


class Cors:
    def __init__(self, origins: Collection[str], closed_paths: Collection[str]) -> None:
        self._origins, self._closed = {each.rstrip("/") for each in origins}, closed_paths

    @web.middleware
    async def preflight(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """A browser asks first, and without the key."""
        if request.method != "OPTIONS" or not self._allows(request):
            return await handler(request)
        asked = request.headers.get("Access-Control-Request-Headers", "")
        headers = {"Access-Control-Allow-Methods": "GET, POST", "Access-Control-Max-Age": "600"}
        headers["Access-Control-Allow-Headers"] = asked if asked.isascii() else ""
        return web.Response(status=204, headers=headers)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if self._origins:
            response.headers["Vary"] = "Origin"
        if self._allows(request):
            origin = "*" if "*" in self._origins else request.headers["Origin"]
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "x-request-id, retry-after"

    def _allows(self, request: web.Request) -> bool:
        origin = request.headers.get("Origin")
        return bool(origin and self._origins & {origin, "*"} and request.path not in self._closed)
