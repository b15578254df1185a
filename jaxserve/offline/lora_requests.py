"""Load the adapters that an `LLM`'s calls bring along, and keep the latest of them."""

import asyncio
import contextlib
import os
import weakref
from collections.abc import Mapping
from typing import Any

from jaxserve.checkpoint.peft import CONFIG_FILE, WEIGHTS_FILE
from jaxserve.core.loading.adapters import InMemory
from jaxserve.errors import RequestError
from jaxserve.frontend.model_host import ModelHost
from jaxserve.frontend.protocols.service import Service
from jaxserve.request import Adapter, LoRARequest

SPARE_ADAPTERS = 16  # that stay on the host, beyond as many as the device holds

Lora = LoRARequest | str | None


class LoraRequests:
    """A cache of the adapters that calls have used, which drops the least recently used.

    Use it only on the `ModelHost`'s loop, and inside `ModelHost.using`.
    """

    def __init__(self, host: ModelHost) -> None:
        self._host, self._reading = host, asyncio.Lock()
        self._cached: dict[str, tuple[Any, Adapter]] = {}  # by name, each with its `_origin`

    async def service_for(self, lora: Lora, in_call: dict[Any, Adapter]) -> Service:
        """The service whose requests use that adapter, which is loaded if need be.

        `in_call` holds one call's adapters, so that the call reads each once however many it has.
        """
        service = self._host.service
        if lora is None:
            return service
        if isinstance(lora, LoRARequest):
            async with self._reading:
                if (key := (lora.lora_name, _origin(lora))) not in in_call:
                    in_call[key] = await self._load(lora, *key)
                return service.with_adapter(in_call[key])
        if not (isinstance(lora, str) and lora in service.adapters):
            wanted = "a LoRARequest, or a name in lora_modules"
            raise RequestError("lora_request", f"{lora!r:.200} is not {wanted}")
        return service.with_adapter(service.adapters[lora])

    async def _load(self, lora: LoRARequest, name: str, origin: Any) -> Adapter:
        host = self._host
        if name in self._cached and self._cached[name][0] == origin:
            self._cached[name] = self._cached.pop(name)
            return self._cached[name][1]
        source = (
            os.fspath(lora.lora_path)
            if lora.lora_path
            else InMemory(_as_mapping(lora.peft_config), lora.lora_tensors)
        )
        adapter = await host.read_adapter(name, source, "lora_request")
        is_full = len(self._cached) >= host.service.client.config.max_loras + SPARE_ADAPTERS
        if name in self._cached or is_full:
            host.drop_adapter(
                self._cached.pop(name if name in self._cached else next(iter(self._cached)))[1]
            )
        self._cached[name] = origin, adapter
        return adapter


def _as_mapping(config: Any) -> Mapping[str, Any]:
    """An adapter's config as a mapping. It may be given as peft's own `LoraConfig`."""
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(config, Mapping):
        raise RequestError("lora_request", "peft_config must be a dict")
    return config


def _origin(lora: LoRARequest) -> Any:
    """A key that changes whenever the adapter may have: for another object, or rewritten files."""
    if not lora.lora_path:
        return weakref.ref(lora)
    path, stats = os.path.expanduser(lora.lora_path), []
    with contextlib.suppress(OSError, ValueError):  # it may be a hub id
        stats = [os.stat(os.path.join(path, name)) for name in (CONFIG_FILE, WEIGHTS_FILE)]
    return (
        path,
        lora.lora_int_id,
        *((each.st_ino, each.st_mtime_ns, each.st_size) for each in stats),
    )
