"""The routes that change the engine, which `--enable-admin` opens."""

import asyncio
from collections.abc import Awaitable, Callable

from aiohttp import web

from jaxserve.errors import RequestError
from jaxserve.frontend.model_host import ModelHost
from jaxserve.frontend.protocols import schemas
from jaxserve.frontend.protocols.reply import Json
from jaxserve.frontend.server.wire import read_body

# The float is the seconds that a route may wait for running requests to end.
AdminRoute = Callable[[ModelHost, web.Request, float], Awaitable[Json]]


async def _load_model(host: ModelHost, request: web.Request, seconds: float) -> Json:
    await host.load(await _body(schemas.LoadBody, request), seconds)
    return host.service.model_card(None)


async def _load_adapter(host: ModelHost, request: web.Request, _: float) -> Json:
    body = await _body(schemas.AdapterBody, request)
    await asyncio.shield(
        host.load_adapter(body.lora_name, body.lora_path, may_replace=body.load_inplace)
    )
    return host.service.model_card(body.lora_name)


async def _unload_adapter(host: ModelHost, request: web.Request, _: float) -> Json:
    host.unload_adapter(name := (await _body(schemas.AdapterName, request)).lora_name)
    return {"id": name, "object": "model", "deleted": True}


async def _sleep(host: ModelHost, request: web.Request, seconds: float) -> Json:
    if (level := str((await _options(request)).get("level", 1))) not in ("1", "2"):
        raise RequestError("level", "must be 1 or 2")
    await host.sleep(int(level), seconds)
    return {"is_sleeping": True}


async def _wake_up(host: ModelHost, request: web.Request, seconds: float) -> Json:
    await host.sleep(0, seconds)
    return {"is_sleeping": False}


async def _is_sleeping(host: ModelHost, request: web.Request, _: float) -> Json:
    return {"is_sleeping": host.is_sleeping}


async def _pause(host: ModelHost, request: web.Request, seconds: float) -> Json:
    options = await _options(request)
    waits = str(options.get("wait_for_inflight_requests")).lower() in ("true", "1")  # vLLM's too
    await host.pause(options.get("mode", "wait" if waits else "abort"), seconds)
    return {"status": "paused"}


async def _resume(host: ModelHost, request: web.Request, _: float) -> Json:
    await host.resume()
    return {"status": "resumed"}


async def _is_paused(host: ModelHost, request: web.Request, _: float) -> Json:
    return {"is_paused": host.is_paused}


async def _update_weights(host: ModelHost, request: web.Request, seconds: float) -> Json:
    body = await _body(schemas.WeightsBody, request)
    version = await host.update_weights(body.model_path, body.weight_version, seconds)
    return {"success": True, "weight_version": version}


async def _options(request: web.Request) -> Json:
    """A route's options, which may be in its query or its body."""
    fields = await read_body(request, lambda _: None) if request.body_exists else {}
    return fields | dict(request.query)


async def _body(schema: type[schemas.AnyBody], request: web.Request) -> schemas.AnyBody:
    return schemas.parse(schema, await read_body(request, lambda _: None))


ADMIN_ROUTES: dict[str, tuple[str, AdminRoute]] = {
    "/v1/models/load": ("POST", _load_model),
    "/v1/load_lora_adapter": ("POST", _load_adapter),
    "/v1/unload_lora_adapter": ("POST", _unload_adapter),
    "/sleep": ("POST", _sleep),
    "/wake_up": ("POST", _wake_up),
    "/is_sleeping": ("GET", _is_sleeping),
    "/pause": ("POST", _pause),
    "/resume": ("POST", _resume),
    "/is_paused": ("GET", _is_paused),
    "/update_weights_from_disk": ("POST", _update_weights),
}
