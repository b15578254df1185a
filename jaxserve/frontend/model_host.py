"""Hold the current model, and swap, pause, update or put it to sleep, or give it adapters."""

import asyncio
import contextlib
import dataclasses
import enum
import functools
import gc
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

from jaxserve.checkpoint.checkpoint import Checkpoint, configured_checkpoint
from jaxserve.errors import Asleep, EngineError, RequestError, StartError, Unavailable
from jaxserve.frontend.client import AnyClient, connect
from jaxserve.frontend.protocols.schemas import LoadBody
from jaxserve.frontend.protocols.service import Service
from jaxserve.request import Adapter
from jaxserve.text.settings import read_model_text

logger = logging.getLogger(__name__)

T = TypeVar("T")
PAUSE_MODES = "abort", "wait", "keep"


class Weights(enum.Enum):
    LOADED = enum.auto()  # those of the checkpoint
    UPDATED = enum.auto()
    LOST = enum.auto()  # an earlier core of this model had updated ones


class ModelHost:
    """The current model's `Service`, and a gate that holds requests while the model changes.

    Its coroutines belong to one event loop. None of them waits for an engine that has ended.
    """

    def __init__(
        self,
        client: AnyClient,
        *,
        cuts_to_window: bool = False,
        is_taken: Callable[[str], bool] = lambda _: False,
    ) -> None:
        """`is_taken` says whether another model of the server has a name."""
        self._cuts_to_window, self._is_taken = cuts_to_window, is_taken
        self.stopped = client.stopped  # which is the core's, and outlasts a swap
        self.service = Service(client, cuts_to_window=cuts_to_window)
        self.num_held = 0  # requests at the gate
        self.closed_since: float | None = None
        self._opened: asyncio.Future[None] | None = None  # while the gate is closed
        self._drained: asyncio.Future[None] | None = None
        self._users: set[asyncio.Future[None]] = set()  # one for each request, set when it leaves
        self.is_sleeping = self.is_paused = False
        self.weights = Weights.LOADED

    @property
    def is_changed(self) -> bool:
        """Whether it is in a state that a new core would not be in."""
        return self.is_sleeping or self.is_paused or self.weights is Weights.UPDATED

    @contextlib.asynccontextmanager
    async def using(self) -> AsyncIterator[tuple[Service, Callable[[], None]]]:
        """Use the model for one request: wait for a swap in progress, and hold off the next.

        It yields the service, and a function that lets swaps go ahead before the block ends.
        """
        self.num_held += 1
        try:
            await self._wait_at_gate()
        finally:
            self.num_held -= 1
        if self.is_sleeping:
            raise Asleep
        if self.weights is Weights.LOST:
            raise Unavailable("the model has restarted and lost its updated weights; update again")
        self._users.add(user := asyncio.get_running_loop().create_future())
        release = functools.partial(self._release, user)
        try:
            yield self.service, release
        finally:
            release()

    @contextlib.asynccontextmanager
    async def alone(
        self, seconds: float | None = None, *, drains: bool | None = None
    ) -> AsyncIterator[None]:
        """Have the model alone: hold new requests, and wait up to `seconds` for running ones.

        By default it does not wait while paused or asleep, since they would never end.
        """
        await self._wait_at_gate()
        drains = not (self.is_paused or self.is_sleeping) if drains is None else drains
        loop = asyncio.get_running_loop()
        self._opened, self.closed_since = loop.create_future(), time.monotonic()
        try:
            async with asyncio.timeout(seconds):
                if drains and self._users:
                    self._drained = loop.create_future()
                    await self._until(self._drained)
                while drains and not self.service.client.is_idle:  # aborts may be on their way
                    await asyncio.sleep(0.002)
            yield
        finally:
            self._opened.set_result(None)
            self._opened = self._drained = self.closed_since = None

    def call_core(self, operation: str, *args: Any) -> asyncio.Future[Any]:
        """Run an operation of `Core`. It goes on to its end even if the caller leaves."""
        return asyncio.wrap_future(self.service.client.core.call(operation, *args))

    async def load(self, body: LoadBody, seconds: float) -> None:
        """Swap in another model. The swap goes on to its end even if the caller leaves."""
        loading = asyncio.create_task(self._try_load(body, seconds))
        await self._until(loading)
        if refusal := loading.result():
            raise refusal

    async def sleep(self, level: int, seconds: float | None = None) -> None:
        """Put the engine to sleep, or wake it at level 0. It goes on if the caller leaves."""

        async def change() -> None:
            async with self.alone(seconds if level else None):
                await (self.call_core("sleep", level) if level else self.call_core("wake_up"))
                self.is_sleeping = bool(level)

        if level or self.is_sleeping or self._opened:
            await _to_its_end(change(), seconds, "the engine stays awake")

    async def pause(self, mode: str, seconds: float | None = None) -> None:
        """Stop generating. Requests in flight are aborted, waited for, or kept where they are."""
        if mode not in PAUSE_MODES:
            raise RequestError("mode", f"must be one of {', '.join(PAUSE_MODES)}, not {mode!r:.80}")
        if self.service.builder.client.retrieval:
            raise RequestError(None, "a reranker cannot be paused")

        async def change() -> None:
            if mode != "abort":
                async with self.alone(seconds, drains=False if mode == "keep" else None):
                    return await self._set_paused(True)
            await self._wait_at_gate()  # for a swap, which would replace the client
            with self.service.builder.client.aborting():
                async with self.alone(seconds, drains=True):
                    await self._set_paused(True)

        await _to_its_end(change(), seconds, "the engine has not paused")

    async def resume(self) -> None:
        async def change() -> None:
            async with self.alone(drains=False):
                await self._set_paused(False)

        await asyncio.shield(change())

    async def update_weights(
        self, source: Any, version: int | None, seconds: float | None = None
    ) -> int:
        """Take weights from a tree or a folder, once requests have ended or are paused."""

        async def change() -> int:
            async with self.alone(seconds):
                _ = self.service.builder  # which refuses a pooling model
                new_version = await self.call_core("update_weights", source, version)
                self.weights = Weights.UPDATED
                return new_version

        return await _to_its_end(change(), seconds, "pause the engine first")

    async def read_adapter(self, name: str, source: Any, param: str) -> Adapter:
        """Have the core load an adapter while other requests run. Errors name `param`."""
        try:
            adapter_id = await self.call_core("load_adapter", name, source)
        except StartError as error:
            raise RequestError(param, " ".join(str(error).split())) from None
        return Adapter(name, adapter_id, source if isinstance(source, str) else None)

    async def load_adapter(self, name: str, path: str, *, may_replace: bool) -> None:
        """Load an adapter, and let requests ask for it as the model `name`."""
        service = self.service

        def check() -> None:
            if service is not self.service:
                raise RequestError(None, "the model was swapped meanwhile", 409)
            is_a_model = name in service.model_names or self._is_taken(name)
            if is_a_model or (name in service.adapters and not may_replace):
                raise RequestError(
                    "lora_name", f"{name!r} is taken; load_inplace replaces an adapter"
                )

        check()
        adapter = await self.read_adapter(name, path, "lora_path")
        try:
            check()
        except RequestError:
            self.drop_adapter(adapter)
            raise
        if name in service.adapters:
            self.unload_adapter(name)
        service.adapters[name] = adapter

    def unload_adapter(self, name: str) -> None:
        if name not in self.service.adapters:
            raise RequestError("lora_name", f"no adapter is called {name!r}", 404)
        self.drop_adapter(self.service.adapters.pop(name))

    def drop_adapter(self, adapter: Adapter) -> None:
        """Free an adapter once the requests in flight have ended, since any may yet use it."""
        core = self.service.client.core
        users = asyncio.gather(*self._users)
        users.add_done_callback(lambda _: core.call("drop_adapter", adapter.id))

    async def _try_load(self, body: LoadBody, seconds: float) -> Exception | None:
        """Run a swap, and return the error that the client is to get if it fails."""
        try:
            await self._load(body, seconds)
        except TimeoutError:
            cause = f"requests still generated after the {seconds:g} s of --swap-wait-seconds"
            logger.error("Loading failed: %s", cause)
            return RequestError(None, f"{cause}; the old model serves on", 409)
        except (EngineError, RequestError) as error:
            return error
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # a panic in Rust is not an Exception
            cause = " ".join(str(error).split()) if isinstance(error, StartError) else repr(error)
            logger.error("Loading failed: %r", cause, exc_info=not isinstance(error, StartError))
            return RequestError("model", cause)
        return None

    async def _load(self, body: LoadBody, seconds: float) -> None:
        config = self.service.client.config
        name = body.served_model_name or config.served_model_name
        if self._is_taken(name or body.model):
            raise RequestError("served_model_name", "another model of this server has that name")
        config = dataclasses.replace(
            config,
            model=body.model,
            revision=body.revision,
            served_model_name=name,
            other_model_names=() if body.served_model_name else config.other_model_names,
            lora_modules=(),
        )

        def fetch() -> Checkpoint:
            checkpoint = configured_checkpoint(config, is_swap=True)
            if config.load_format != "dummy":
                checkpoint.source.weights_folder()
            return checkpoint

        checkpoint = await asyncio.to_thread(fetch)
        async with self.alone(seconds):
            if self.is_sleeping:
                raise Asleep
            if self.is_paused:
                raise RequestError(None, "the engine is paused; resume it first", 409)
            # Read first, so that nothing can fail once the old weights are gone.
            text = await asyncio.to_thread(read_model_text, checkpoint, config)
            card = await self.call_core("replace", config, checkpoint)
            client = connect(self.service.client.core, card, text)
            self.service = Service(client, cuts_to_window=self._cuts_to_window)
            self.weights = Weights.LOADED
            gc.collect()  # the old tokenizer and grammars
        logger.info("Now serving %r", self.service.client.model_name)

    async def _set_paused(self, is_paused: bool) -> None:
        await self.call_core("set_paused", is_paused)
        self.is_paused = is_paused

    async def _wait_at_gate(self) -> None:
        while self._opened:
            await self._until(self._opened)

    async def _until(self, event: asyncio.Future[Any]) -> None:
        """Wait for `event`, or raise the core's error if it stops."""
        await asyncio.wait([event, self._ended], return_when=asyncio.FIRST_COMPLETED)
        if self.stopped.done():
            raise self.stopped.result()

    @functools.cached_property
    def _ended(self) -> asyncio.Future[EngineError]:
        return asyncio.wrap_future(self.stopped)

    def _release(self, user: asyncio.Future[None]) -> None:
        self._users.discard(user)
        if not user.done():
            user.set_result(None)
        if self._drained and not self._users and not self._drained.done():
            self._drained.set_result(None)


async def _to_its_end(change: Coroutine[Any, Any, T], seconds: float | None, outcome: str) -> T:
    """Run a change even if the caller leaves. If it waited `seconds` in vain, that is a 409."""
    try:
        return await asyncio.shield(change)
    except TimeoutError:
        cause = f"requests still generated after the {seconds:g} s of --swap-wait-seconds"
        raise RequestError(None, f"{cause}; {outcome}", 409) from None
