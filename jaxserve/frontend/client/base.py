"""What the clients of both kinds of engine share."""

import abc
import itertools
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from jaxserve.errors import EngineError
from jaxserve.frontend.metrics import Metrics
from jaxserve.link.messages import CoreLink, CoreOutput

Entry = TypeVar("Entry")
_request_ids = itertools.count()  # across swaps, so that late news finds no other request


class Client(abc.ABC, Generic[Entry]):
    """Any thread may call it. Reports come on one thread: the core's, or the front end's loop."""

    def __init__(self, core: CoreLink) -> None:
        self.core, self.stopped, card = core, core.stopped, core.card
        self.config, self.model_name, self.limits = card.config, card.name, card.limits
        self.arch, self.vision, self.retrieval = card.arch, card.vision, card.retrieval
        has_prefix_cache = card.config.enable_prefix_caching and card.limits.num_pages > 0
        self.metrics = Metrics(card.name, card.limits, has_prefix_cache)
        self.metrics.count_compilations(card.num_compilations)
        self._entries: dict[int, Entry] = {}  # until the core has said its last word on them
        core.listener = self._hear

    @property
    def is_idle(self) -> bool:
        return not self._entries

    @abc.abstractmethod
    def _read(self, output: CoreOutput) -> None: ...

    @abc.abstractmethod
    def _fail(self, entry: Entry, error: EngineError) -> None: ...

    def _submit(self, entries: Sequence[Entry], payloads: Sequence[Any]) -> list[int]:
        request_ids = [next(_request_ids) for _ in entries]
        self._entries.update(zip(request_ids, entries, strict=True))
        if self.stopped.done():  # asked only now, so that an ending core cannot miss them
            raise self.stopped.result()
        self.core.submit(list(zip(request_ids, payloads, strict=True)))
        return request_ids

    def _hear(self, output: CoreOutput | EngineError) -> None:
        if isinstance(output, EngineError):
            while self._entries:
                self._fail(self._entries.popitem()[1], output)
        else:
            self.metrics.count_output(output)
            self._read(output)
