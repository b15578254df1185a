"""The routes that change an engine, which `--enable-admin` and `--profile-dir` open."""

from collections.abc import Awaitable, Callable, Mapping

from jaxserve.errors import RequestError
from jaxserve.frontend.model_host import ModelHost
from jaxserve.frontend.protocols import schemas
from jaxserve.frontend.protocols.reply import Json

Query = Mapping[str, str]
# It gets the request's body and query, and the seconds that it may wait for running requests.
AdminRoute = Callable[[ModelHost, Json, Query, float], Awaitable[Json]]


async def _load_model(host: ModelHost, body: Json, query: Query, seconds: float) -> Json:
    """Swap the model for another."""
    await host.load(schemas.parse(schemas.LoadBody, body), seconds)
    return host.service.model_card(None)


async def _load_adapter(host: ModelHost, body: Json, query: Query, seconds: float) -> Json:
    """Load a LoRA adapter."""
    adapter = schemas.parse(schemas.AdapterBody, body)
    await host.load_adapter(adapter.lora_name, adapter.lora_path, may_replace=adapter.load_inplace)
    return host.service.model_card(adapter.lora_name)


async def _unload_adapter(host: ModelHost, body: Json, query: Query, seconds: float) -> Json:
    """Unload a LoRA adapter."""
    host.unload_adapter(name := schemas.parse(schemas.AdapterName, body).lora_name)
    return {"id": name, "object": "model", "deleted": True}


async def _sleep(host: ModelHost, body: Json, query: Query, seconds: float) -> Json:
    """Free the device's memory."""
    if (level := str({**body, **query}.get("level", 1))) not in ("1", "2"):
        raise RequestError("level", "must be 1 or 2")
    await host.sleep(int(level), seconds)
    return {"is_sleeping": True}


async def _wake_up(host: ModelHost, body: Json, query: Query, seconds: float) -> Json:
    """Take the device's memory back."""
    await host.sleep(0, seconds)
    return {"is_sleeping": False}


async def _is_sleeping(host: ModelHost, body: Json, query: Query, seconds: float) -> Json:
    """Whether the engine is asleep."""
    return {"is_sleeping": host.is_sleeping}


async def _pause(host: ModelHost, body: Json, query: Query, seconds: float) -> Json:
    """Stop generating."""
    options = {**body, **query}
    waits = str(options.get("wait_for_inflight_requests")).lower() in ("true", "1")  # vLLM's too
    await host.pause(options.get("mode", "wait" if waits else "abort"), seconds)
    return {"status": "paused"}


async def _resume(host: ModelHost, body: Json, query: Query, seconds: float) -> Json:
    """Go on generating."""
    await host.resume()
    return {"status": "resumed"}


async def _is_paused(host: ModelHost, body: Json, query: Query, seconds: float) -> Json:
    """Whether the engine is paused."""
    return {"is_paused": host.is_paused}


async def _update_weights(host: ModelHost, body: Json, query: Query, seconds: float) -> Json:
    """Take new weights from a folder."""
    update = schemas.parse(schemas.WeightsBody, body)
    version = await host.update_weights(update.model_path, update.weight_version, seconds)
    return {"success": True, "weight_version": version}


async def _start_profile(host: ModelHost, body: Json, query: Query, seconds: float) -> Json:
    """Start recording a trace."""
    await host.call_core("start_profile")
    return {"status": "recording"}


async def _stop_profile(host: ModelHost, body: Json, query: Query, seconds: float) -> Json:
    """Write the trace."""
    return {"status": "written", "folder": str(await host.call_core("stop_profile"))}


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
PROFILE_ROUTES: dict[str, tuple[str, AdminRoute]] = {
    "/start_profile": ("POST", _start_profile),
    "/stop_profile": ("POST", _stop_profile),
}
