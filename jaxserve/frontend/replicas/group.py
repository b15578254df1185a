"""Replicas as one `CoreLink`: a request goes to one of them, and an operation to all.

Every replica that takes requests is in the same state. One that fails a change which another has
made is ended. One that ends is started again, and serves once its weights and adapters are right.
"""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from jaxserve.config import EngineConfig
from jaxserve.errors import EngineError, RequestError, ShuttingDown, StartError, Unavailable
from jaxserve.frontend.client import AnyClient
from jaxserve.frontend.core_process import CoreProcess, serving_client
from jaxserve.frontend.replicas.routing import Destination, choose, page_keys
from jaxserve.link.messages import (
    CoreEvent,
    CoreOutput,
    CoreRequest,
    Gauges,
    Listener,
    ModelCard,
    ignore_output,
)
from jaxserve.request import PoolingRequest, Request

logger = logging.getLogger(__name__)

MAX_DELAY_SECONDS = 60  # before a replica that keeps failing is started again
FIRST_ADAPTER_ID = 2**32  # above those that a core gives the adapters of its flags


class _Replica(Destination):
    def __init__(self, rank: int, process: CoreProcess, card: ModelCard) -> None:
        super().__init__(card.limits, card.config.enable_prefix_caching)
        self.rank, self.core = rank, process.core
        self.gauges = Gauges(0, 0, 0, card.num_compilations)
        self.is_serving = True  # unless its weights or adapters are not the others'

    def call(self, operation: str, *args: Any) -> asyncio.Future[Any]:
        return asyncio.wrap_future(self.core.call(operation, *args))


@dataclass
class _Sent:
    request: Request | PoolingRequest
    replica: _Replica
    can_move: bool  # its client has heard nothing yet, and it has not seen a replica end
    is_aborted: bool = False


class Replicas:
    """Starts and ends a model's cores. Any thread may use the link; the work is the loop's."""

    def __init__(self, config: EngineConfig, launch: Callable[[EngineConfig], CoreProcess]) -> None:
        self.stopped: Future[EngineError] = Future()  # when none is left to take requests
        self._loop = asyncio.get_running_loop()
        self._listener: Listener = ignore_output
        self._config, self._launch = config, launch
        ranks = range(config.data_parallel_size)
        self._processes = [launch(replace(config, data_parallel_rank=rank)) for rank in ranks]
        self.pid = self._processes[0].pid
        self._keepers: list[asyncio.Task[None]] = []
        self._replicas: list[_Replica] = []  # those that are up
        self._sent: dict[int, _Sent] = {}
        self._changing = asyncio.Lock()
        # The state that a new core has to be brought to.
        self._adapters: dict[int, tuple[str, str]] = {}
        self._is_paused, self._sleep_level = False, 0
        self._weight_version = 0
        self._next_adapter_id = FIRST_ADAPTER_ID

    async def connect(self) -> AnyClient:
        cards = await asyncio.gather(*(process.started() for process in self._processes))
        if len({card.placement["device"] for card in cards}) > 1:
            raise StartError("--data-parallel-size: there are too few cards, or they differ")
        card = self._common(cards, self._config)
        self._adapters = {each.id: (each.name, each.path) for each in card.adapters if each.path}
        client = await serving_client(self, card)
        for rank, process in enumerate(self._processes):
            self._add(replica := _Replica(rank, process, cards[rank]))
            self._keepers.append(asyncio.create_task(self._keep(replica)))
        return client

    async def close(self) -> None:
        self._stop(ShuttingDown())
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)
        await asyncio.gather(*(process.close() for process in self._processes))

    def listen(self, listener: Listener) -> None:
        self._listener = listener

    def submit(self, requests: Sequence[CoreRequest]) -> None:
        self._loop.call_soon_threadsafe(self._route, requests, True)

    def abort(self, request_ids: Sequence[int]) -> None:
        self._loop.call_soon_threadsafe(self._abort, request_ids)

    def call(self, operation: str, *args: Any) -> Future[Any]:
        async def change() -> Any:
            async with self._changing:
                result = await self._change(operation, *args)
                await self._compare()
                return result

        async def to_its_end() -> Any:
            return await asyncio.shield(change())

        return asyncio.run_coroutine_threadsafe(to_its_end(), self._loop)

    @property
    def _serving(self) -> list[_Replica]:
        return [replica for replica in self._replicas if replica.is_serving]

    def _route(self, requests: Iterable[CoreRequest], can_move: bool) -> None:
        """Send on each prompt with all its choices, which then share its KV."""
        if self.stopped.done():  # the client has failed them
            return
        prompts = defaultdict[int, list[CoreRequest]](list)
        batches = defaultdict[_Replica, list[CoreRequest]](list)
        for request_id, request in requests:
            prompts[id(getattr(request, "prompt_ids", request))].append((request_id, request))
        for choices in prompts.values():
            replica = choose(self._serving, keys := page_keys(choices[0][1]))
            replica.remember(keys)
            replica.load += len(choices)
            self._sent |= {key: _Sent(request, replica, can_move) for key, request in choices}
            batches[replica] += choices
        for replica, batch in batches.items():
            replica.core.submit(batch)

    def _abort(self, request_ids: Sequence[int]) -> None:
        batches = defaultdict(list)
        for request_id in request_ids:
            if sent := self._sent.get(request_id):
                sent.is_aborted = True
                batches[sent.replica].append(request_id)
            else:  # a client that has stopped reading it still waits to hear this
                self._report([(request_id, CoreEvent.ABORTED, None)])
        for replica, batch in batches.items():
            replica.core.abort(batch)

    def _receive(self, replica: _Replica, output: CoreOutput) -> None:
        if replica not in self._replicas:
            return
        scored = (key for key, event, _ in output.events if event is CoreEvent.PROMPT_SCORED)
        for request_id in (*scored, *(output.tokens.request_ids if output.tokens else ())):
            if sent := self._sent.get(request_id):
                sent.can_move = False
        for request_id in output.ended:
            replica.load -= bool(self._sent.pop(request_id, None))
        replica.gauges = output.gauges or replica.gauges
        self._listener(replace(output, gauges=self._gauges()))

    def _report(self, events: list[tuple[int, CoreEvent, Any]]) -> None:
        self._listener(CoreOutput(events, gauges=self._gauges(), time=time.monotonic()))

    def _gauges(self) -> Gauges | None:
        if not (serving := self._serving):
            return None
        running, waiting, usage, compiled, count = map(
            sum, zip(*(x.gauges for x in serving), strict=True)
        )
        return Gauges(running, waiting, usage / count, compiled, count)

    async def _change(self, operation: str, *args: Any) -> Any:
        """Run an operation of `Core` on every replica, and note what a new one would lack."""
        if operation == "load_adapter":
            return await self._load_adapter(*args)
        if operation == "replace":
            return await self._swap(*args)
        if operation == "update_weights":
            return await self._update_weights(*args)
        is_vital = not operation.endswith("_profile")
        result, *_ = await self._on_all(lambda replica: replica.call(operation, *args), is_vital)
        match operation:
            case "drop_adapter":
                self._adapters.pop(args[0], None)
            case "set_paused":
                self._is_paused = args[0]
            case "sleep" | "wake_up":
                self._sleep_level = args[0] if args else 0
                for replica in self._replicas:
                    replica.forget()
        return result

    async def _load_adapter(self, name: str, path: str) -> int:
        adapter_id = self._next_adapter_id = self._next_adapter_id + 1
        await self._or_undo(("load_adapter", name, path, adapter_id), ("drop_adapter", adapter_id))
        self._adapters[adapter_id] = name, path
        return adapter_id

    async def _update_weights(self, path: str, version: int | None) -> int:
        """All read and check the folder before any takes it."""
        version = self._weight_version + 1 if version is None else version
        await self._or_undo(("stage_weights", path), ("stage_weights", None))
        await self._on_all(lambda replica: replica.call("apply_weights", version))
        self._has_new_weights(version)
        return version

    async def _swap(self, config: EngineConfig, checkpoint: Any) -> ModelCard:
        async def swap(replica: _Replica) -> ModelCard:
            own = replace(config, data_parallel_rank=replica.rank)
            card = await replica.call("replace", own, checkpoint)
            replica.capacity = card.limits.num_pages * config.enable_prefix_caching
            return card

        card = self._common(await self._on_all(swap), config)
        self._adapters = {}
        self._has_new_weights(0)
        return card

    def _has_new_weights(self, version: int) -> None:
        self._weight_version = version
        for replica in self._replicas:
            replica.forget()

    async def _compare(self) -> None:
        """Let those serve that hold what the first serving one does. Files may have changed."""
        replicas = sorted(self._replicas, key=lambda replica: not replica.is_serving)
        asked = (replica.call("contents") for replica in replicas)
        answers = zip(replicas, await asyncio.gather(*asked, return_exceptions=True), strict=True)
        held = {replica: answer for replica, answer in answers if replica in self._replicas}
        for replica, contents in held.items():
            replica.is_serving = contents == next(iter(held.values()))
        self._report([])

    async def _or_undo(self, change: tuple[Any, ...], undo: tuple[Any, ...]) -> None:
        calls = [replica.call(*change) for replica in self._replicas]
        results = await asyncio.gather(*calls, return_exceptions=True)
        for error in (result for result in results if isinstance(result, Exception)):
            await asyncio.gather(*(x.call(*undo) for x in self._replicas), return_exceptions=True)
            raise error

    async def _on_all(self, start: Callable[[_Replica], Any], is_vital: bool = True) -> list[Any]:
        """The results of those that succeed. If none does, this raises, and nothing has changed."""
        replicas = [*self._replicas]
        results = await asyncio.gather(*map(start, replicas), return_exceptions=True)
        errors = {r: x for r, x in zip(replicas, results, strict=True) if isinstance(x, Exception)}
        if len(errors) == len(replicas):
            raise next(iter(errors.values()), None) or self.stopped.result()
        for replica, error in errors.items() if is_vital else ():
            replica.core.on_stop(EngineError(f"it could not follow the others: {error}"))
        return [result for result in results if not isinstance(result, Exception)]

    def _common(self, cards: Sequence[ModelCard], config: EngineConfig) -> ModelCard:
        """The card whose requests fit every replica. A new core must then take them too."""
        card = min(cards, key=lambda card: card.limits.max_model_len)
        self._config = replace(config, lora_modules=(), max_model_len=card.limits.max_model_len)
        return replace(card, config=config)

    def _add(self, replica: _Replica) -> None:
        replica.num_new_pages = min((each.num_new_pages for each in self._replicas), default=0)
        self._replicas.append(replica)
        replica.core.listen(lambda output: self._receive(replica, output))
        replica.core.stopped.add_done_callback(lambda done: self._remove(replica, done.result()))
        self._report([])

    def _remove(self, replica: _Replica, reason: EngineError) -> None:
        """Give the others the requests of a replica that has ended, unless they have begun."""
        self._replicas.remove(replica)
        if self.stopped.done():
            return
        logger.error("Replica %d has stopped: %s", replica.rank, reason)
        if not self._serving:
            return self._stop(reason)
        orphans = {key: sent for key, sent in self._sent.items() if sent.replica is replica}
        moving, events = [], list[tuple[int, CoreEvent, Any]]()
        for request_id, sent in orphans.items():
            del self._sent[request_id]
            if sent.is_aborted:
                events.append((request_id, CoreEvent.ABORTED, None))
            elif sent.can_move:
                moving.append((request_id, sent.request))
            else:
                events.append(
                    (request_id, CoreEvent.FAILED, Unavailable("its replica has stopped"))
                )
        self._route(moving, can_move=False)  # one of them may be the cause, and end every replica
        self._report(events)

    def _stop(self, reason: EngineError) -> None:
        if not self.stopped.done():
            self.stopped.set_result(reason)

    async def _keep(self, replica: _Replica) -> None:
        """Start a rank's core again whenever it ends, and later each time if that is soon."""
        rank, delay = replica.rank, 0
        while True:
            started = time.monotonic()
            await asyncio.shield(asyncio.wrap_future(replica.core.stopped))
            delay *= time.monotonic() - started < MAX_DELAY_SECONDS
            await self._processes[rank].close()
            await asyncio.sleep(delay)
            delay = min(2 * delay + 1, MAX_DELAY_SECONDS)
            while self._sleep_level:  # another program may have the memory
                await asyncio.sleep(1)
            try:
                replica = await self._restart(rank)
            except (StartError, RequestError, EngineError, OSError) as error:
                logger.error("Replica %d cannot start again: %s", rank, error)

    async def _restart(self, rank: int) -> _Replica:
        config = self._config
        process = self._processes[rank] = self._launch(replace(config, data_parallel_rank=rank))
        replica = _Replica(rank, process, await process.started())
        async with self._changing:
            if config is not self._config:
                raise StartError("the model was swapped meanwhile")
            for adapter_id, (name, path) in self._adapters.items():
                with contextlib.suppress(StartError):  # then it differs from the others
                    await replica.call("load_adapter", name, path, adapter_id)
            await replica.call("set_paused", self._is_paused)
            if self._sleep_level:
                await replica.call("sleep", self._sleep_level)
            replica.is_serving = False
            self._add(replica)
            await self._compare()
        if replica.is_serving:
            logger.info("Replica %d is back", rank)
        else:
            logger.warning("Replica %d is idle until it has the others' weights and adapters", rank)
        return replica
