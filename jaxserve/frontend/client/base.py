"""The base of both clients: it gives requests their ids, and fails them if the core stops."""

import abc
import functools
import itertools
from collections.abc import Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from jaxserve.errors import EngineError, RequestError
from jaxserve.frontend.metrics import Metrics
from jaxserve.link.messages import CoreLink, CoreOutput, ModelCard
from jaxserve.request import Lane

_request_ids = itertools.count()  # across swaps, so that a late event finds no other request


class Caller(NamedTuple):
    """An API key, as all but the code that checks keys knows it."""

    label: str = ""
    digest: bytes = b""


ANYONE = Caller()
# The clients mark every request with this as they submit it, so that no route can forget to.
current_caller: ContextVar[Caller] = ContextVar("current_caller", default=ANYONE)


class InFlight(Protocol):
    """What a client keeps for a request that the core has not finished."""

    def fail(self, error: EngineError) -> None: ...


Entry = TypeVar("Entry", bound=InFlight)


class Client(abc.ABC, Generic[Entry]):
    """Tracks the requests in flight, and receives the core's outputs.

    Any thread may call it. Outputs come on one thread: the engine's, or the front end's loop.
    """

    def __init__(self, core: CoreLink, card: ModelCard) -> None:
        self.core, self.stopped, self.card, checkpoint = core, core.stopped, card, card.checkpoint
        self.config, self.model_name, self.limits = card.config, card.name, card.limits
        self.arch, self.vision = checkpoint.arch, checkpoint.vision
        self.retrieval, self.decision = checkpoint.retrieval, checkpoint.decision
        has_prefix_cache = card.config.enable_prefix_caching and card.limits.num_pages > 0
        self.metrics = Metrics(card.name, card.limits, has_prefix_cache)
        self.metrics.count_compilations(card.num_compilations)
        self._entries: dict[int, Entry] = {}
        core.listen(self.receive)
        # The callback outlives a swap, so it holds the entries and not this client's tokenizer.
        core.stopped.add_done_callback(functools.partial(_fail_all, self._entries))

    @property
    def is_idle(self) -> bool:
        return not self._entries

    @property
    def num_slots(self) -> int:
        """How many requests can run at once, on all replicas together."""
        return self.limits.max_num_seqs * self.config.data_parallel_size

    def lane(self, priority: int) -> Lane:
        """The lane of a request with this priority, or a refusal if priorities are not in use."""
        if priority and self.config.scheduling_policy != "priority":
            raise RequestError("priority", "needs a server with --scheduling-policy priority")
        return Lane(priority=priority)

    @abc.abstractmethod
    def receive(self, output: CoreOutput) -> None:
        """Count one of the core's outputs, and pass its parts to their requests."""

    def _submit(self, entries: Sequence[Entry], payloads: Sequence[Any]) -> list[int]:
        if owner := current_caller.get().digest:
            payloads = [replace(each, lane=each.lane._replace(owner=owner)) for each in payloads]
        request_ids = [next(_request_ids) for _ in entries]
        self._entries.update(zip(request_ids, entries, strict=True))
        if self.stopped.done():  # asked only now, so that a core that is stopping cannot miss them
            raise self.stopped.result()
        self.core.submit(list(zip(request_ids, payloads, strict=True)))
        return request_ids


def _fail_all(entries: dict[int, Entry], stopped: Future[EngineError]) -> None:
    while entries:
        entries.popitem()[1].fail(stopped.result())
