"""The models behind one server: which one a request goes to, and when each has a core.

A core that ends is started again, unless it was the only model's. Under a limit on loaded models,
the least recently used gives way to one that a request waits for, once its own requests have ended.
"""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from typing import Any

from jaxserve.config import EngineConfig
from jaxserve.errors import EngineError, RequestError, ShuttingDown, StartError, Unavailable
from jaxserve.frontend.client import AnyClient
from jaxserve.frontend.core_process import CoreProcess
from jaxserve.frontend.model_host import ModelHost, Weights
from jaxserve.frontend.protocols.reply import Json
from jaxserve.frontend.protocols.service import model_card
from jaxserve.frontend.replicas.group import Replicas
from jaxserve.link.messages import ModelPlan

logger = logging.getLogger(__name__)

STEADY_SECONDS = 60  # a core that fails sooner than this waits twice as long each time, up to this

Waiter = asyncio.Future[ModelHost]


class ServedModel:
    """One model, loaded or not, and the requests that use it or wait for it."""

    def __init__(self, plan: ModelPlan) -> None:
        self._plan, self._created = plan, int(time.time())
        self.host: ModelHost | None = None
        self.life: asyncio.Task[None] | None = None  # from its process's start to its exit
        self.waiters: dict[Waiter, float] = {}  # with the time at which each came
        self.users: set[Waiter] = set()
        self.last_used = self.next_start = 0.0
        self.num_failures = self.num_recent_failures = 0
        self.is_due = False  # to be started again, though no request waits for it
        self.failure: Unavailable | None = None  # of its last start
        self.weights = Weights.LOADED
        self.is_leaving = False  # once its requests have ended
        self._earlier_tokens = Counter[tuple[str, str]]()

    @property
    def plan(self) -> ModelPlan:
        """What it would start again as, which follows its swaps and its adapters."""
        if not self.host:
            return self._plan
        client, adapters = self.host.service.client, self.host.service.adapters.values()
        modules = tuple((each.name, each.path) for each in adapters if each.path)
        config = client.config
        if modules != config.lora_modules:
            config = dataclasses.replace(config, lora_modules=modules)
        task = client.card.checkpoint.task
        return ModelPlan(
            config, client.model_name, task, client.limits.max_model_len, bool(client.vision)
        )

    @property
    def names(self) -> list[str]:
        """Its own name, its other names, and its adapters'."""
        if self.host:
            return [*self.host.service.model_names, *self.host.service.adapters]
        config = self._plan.config
        return [self._plan.name, *config.other_model_names, *dict(config.lora_modules)]

    @property
    def state(self) -> str:
        if self.host and self.host.weights is Weights.LOST:
            return "needs weights"
        if self.host:
            return "asleep" if self.host.is_sleeping else "ready"
        if self.failure:
            return "failed"
        return "loading" if self.is_due or self.waiters else "unloaded"

    @property
    def tokens_by_key(self) -> Counter[tuple[str, str]]:
        """`Metrics.tokens_by_key`, over all the cores that it has had."""
        live = self.host.service.client.metrics.tokens_by_key.copy() if self.host else Counter()
        live.update(self._earlier_tokens)
        return live

    @property
    def is_exiting(self) -> bool:
        return bool(self.life and self.life.cancelling())

    def listing(self) -> Json:
        """Its part of /v1/models."""
        if self.host:
            return self.host.service.models()
        plan = self._plan
        facts = (
            self._created,
            plan.task,
            plan.max_model_len,
            ["text", *["image"] * plan.reads_images],
        )
        return {"data": [model_card(name, *facts) for name in self.names], "models": []}

    def let_in(self) -> None:
        """Give the model to the requests that wait for it."""
        assert self.host
        for waiter in self._take_waiters():
            self.users.add(waiter)
            waiter.set_result(self.host)

    def refuse(self, error: EngineError) -> None:
        for waiter in self._take_waiters():
            waiter.set_exception(type(error)(*error.args))

    def drop_host(self) -> None:
        if self.host:
            self.weights = Weights.LOADED if self.host.weights is Weights.LOADED else Weights.LOST
            self._earlier_tokens = self.tokens_by_key
            self._plan, self.host = self.plan, None

    def _take_waiters(self) -> list[Waiter]:
        waiters, self.waiters = self.waiters, {}
        return [each for each in waiters if not each.done()]


class ServedModels:
    """All of a server's models. It belongs to one event loop."""

    _launch: Callable[[EngineConfig], CoreProcess]

    def __init__(self) -> None:
        self._models: list[ServedModel] = []
        self._max_loaded = math.inf
        self.is_ready = self._is_closing = False
        self.has_failed = asyncio.Event()  # the only model has ended, for a supervisor to restart

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models)

    def __len__(self) -> int:
        return len(self._models)

    async def start(
        self,
        plans: Sequence[ModelPlan],
        launch: Callable[[EngineConfig], CoreProcess],
        max_loaded: int,
    ) -> None:
        """Load the first models, one at a time so that they do not disturb each other's tuning."""
        self._models, self._launch = [*map(ServedModel, plans)], launch
        self._max_loaded = max_loaded
        names = [name for model in self for name in dict.fromkeys(model.names)]
        for name in (name for name in names if names.count(name) > 1):
            raise StartError(f"two models have the name {name}; give one a served-model-name")
        for model in self._models[:max_loaded]:
            try:
                async with self.using(model):
                    pass
            except Unavailable as error:
                raise StartError(str(error)) from None
        self.is_ready = True

    def attach(self, client: AnyClient) -> ModelHost:
        """Add a model whose core someone else has started, and will end."""
        self._models.append(model := ServedModel(ModelPlan(client.config, client.model_name)))
        self.is_ready = True
        model.host = self._host(model, client)
        return model.host

    async def close(self) -> None:
        self._is_closing = True
        lives = [model.life for model in self if model.life]
        for model in self:
            model.refuse(ShuttingDown())
            self._unload(model)
        await asyncio.gather(*lives, return_exceptions=True)

    def route(self, name: Any, task: str) -> ServedModel:
        """The model that has this name, or with no name the first that has this task."""
        if len(self) == 1:
            return self._models[0]  # which has its own words for a wrong name or task
        if not (name and isinstance(name, str)):
            return next((each for each in self if each.plan.task == task), self._models[0])
        if model := next((each for each in self if name in each.names), None):
            return model
        served = ", ".join(repr(each.names[0]) for each in self)
        raise RequestError("model", f"{name[:200]!r} is not served here; use one of {served}", 404)

    @contextlib.asynccontextmanager
    async def using(
        self, model: ServedModel
    ) -> AsyncIterator[tuple[ModelHost, Callable[[], None]]]:
        """Wait for a model to be loaded, and keep it so inside the block.

        It yields the model's host, and a function that lets the model go before the block ends.
        """
        if self._is_closing:
            raise ShuttingDown
        if model.failure and not model.life and time.monotonic() < model.next_start:
            raise Unavailable(*model.failure.args)
        waiter = asyncio.get_running_loop().create_future()
        model.waiters[waiter] = time.monotonic()

        def leave() -> None:
            model.waiters.pop(waiter, None)
            model.users.discard(waiter)
            model.last_used = time.monotonic()
            self._settle()

        try:
            self._settle()
            yield await waiter, leave
        finally:
            leave()

    def _settle(self) -> None:
        """Start and unload cores as the waiting requests need, and let in those that may go."""
        if self._is_closing:
            return
        room = self._max_loaded - sum(bool(model.life) for model in self)
        num_exiting, leaving = sum(model.is_exiting for model in self), set[ServedModel]()
        for model in self._wanted():
            if room > 0:
                room -= 1
                model.life = asyncio.create_task(self._live(model))
                model.life.add_done_callback(functools.partial(self._on_exit, model))
            elif not model.waiters:
                model.is_due = False
            elif num_exiting:
                num_exiting -= 1
            elif victim := self._next_to_leave(leaving):
                leaving.add(victim)
            elif all(each.host and each.host.is_changed for each in self if each.life):
                model.refuse(Unavailable("no loaded model can give way; see --max-loaded-models"))
        for model in self:
            model.is_leaving = model in leaving
            if model.is_leaving and not model.users:
                logger.info("Unloading %s", model.names[0])
                self._unload(model)
            elif model.host and not model.is_leaving:
                model.let_in()

    def _wanted(self) -> list[ServedModel]:
        """The models that should be started, the longest awaited first."""
        now = time.monotonic()
        down = (each for each in self if not each.life and not each.host and each.next_start <= now)
        wanted = (each for each in down if each.waiters or each.is_due)
        return sorted(wanted, key=lambda model: next(iter(model.waiters.values()), now))

    def _next_to_leave(self, leaving: set[ServedModel]) -> ServedModel | None:
        """The least recently used model. One that an admin has changed would lose the change.

        A busy one stays chosen until it is idle, or two could take turns and neither drain.
        """
        loaded = (each for each in self if each.host and not each.host.is_changed)
        return min(
            (each for each in loaded if each not in leaving),
            key=lambda model: (bool(model.users), not model.is_leaving, model.last_used),
            default=None,
        )

    def _unload(self, model: ServedModel) -> None:
        if model.life and not model.is_exiting:
            model.drop_host()
            model.life.cancel()

    async def _live(self, model: ServedModel) -> None:
        """Start a model's core, and serve with it until it ends or this task is cancelled."""
        name, ready_at, process = model.names[0], math.inf, None
        config = model.plan.config
        # Once the server is up, an adapter that has gone must not take its model with it.
        adapters = config.lora_modules if self.is_ready else ()
        try:
            config = dataclasses.replace(config, lora_modules=()) if adapters else config
            is_one = config.data_parallel_size == 1
            process = self._launch(config) if is_one else Replicas(config, self._launch)
            if len(self) > 1:
                logger.info("Loading %s in process %d", name, process.pid)
            host = self._host(model, await process.connect())
            for adapter, path in adapters:
                try:
                    await host.load_adapter(adapter, path, may_replace=False)
                except (RequestError, EngineError) as error:
                    logger.error("%s goes on without the adapter %s: %s", name, adapter, error)
            model.host = host
            model.failure, model.is_due, ready_at = None, False, time.monotonic()
            model.let_in()  # before it can be chosen to leave, or its requests might never run
            self._settle()
            reason = await asyncio.shield(asyncio.wrap_future(host.stopped))
            logger.error("%s has stopped: %s", name, reason)
            model.drop_host()
        except (StartError, OSError) as error:
            cause = " ".join(str(error).split())
            model.failure = Unavailable(f"cannot load {name}: {cause}" if len(self) > 1 else cause)
            model.refuse(model.failure)
            if self.is_ready:
                logger.error("%s", model.failure)
        finally:
            if process:
                await _uninterrupted(process.close())
        self._start_later(model, time.monotonic() - ready_at)

    def _start_later(self, model: ServedModel, seconds_served: float) -> None:
        if len(self) == 1:
            model.next_start = math.inf
            self.has_failed.set()
            return
        model.num_failures += 1
        model.num_recent_failures *= seconds_served < STEADY_SECONDS
        model.num_recent_failures += 1
        delay = min(2 ** min(model.num_recent_failures - 1, 16) - 1, STEADY_SECONDS)
        model.is_due, model.next_start = True, time.monotonic() + delay
        asyncio.get_running_loop().call_later(delay + 0.01, self._settle)

    def _on_exit(self, model: ServedModel, life: asyncio.Task[None]) -> None:
        model.life = None
        if not life.cancelled() and (error := life.exception()):
            logger.error("Starting %s failed", model.names[0], exc_info=error)
            model.failure = Unavailable(f"cannot load {model.names[0]}; the log has the cause")
            model.refuse(model.failure)
            self._start_later(model, 0)
        self._settle()

    def _host(self, model: ServedModel, client: AnyClient) -> ModelHost:
        def is_taken(name: str) -> bool:
            return any(name in other.names for other in self if other is not model)

        host = ModelHost(client, is_taken=is_taken)
        host.weights = model.weights
        return host


async def _uninterrupted(work: Coroutine[Any, Any, None]) -> None:
    """Run a coroutine to its end, even if this task is cancelled meanwhile."""
    task = asyncio.create_task(work)
    while not task.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.shield(task)
