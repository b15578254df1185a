"""Give each adapter that requests want a berth on the device, before they reach the scheduler.

An adapter keeps its berth until its last request has finished. While another waits for one, the
adapter that came first takes no new requests, so nobody waits for ever.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from jaxserve.scheduling.sequence import Sequence


@dataclass
class _Tenant:
    berth: int
    users: set[Sequence] = field(default_factory=set)


@dataclass
class _Queue:
    arrays: Any
    sequences: dict[Sequence, None] = field(default_factory=dict)


class Berths:
    def __init__(self, count: int) -> None:
        self._count = count
        self._tenants: dict[int, _Tenant] = {}  # by their adapters' ids, oldest first
        self._queues: OrderedDict[int, _Queue] = OrderedDict()

    def add(self, sequence: Sequence, arrays: Any) -> None:
        """`arrays` are its adapter's, which may be unloaded while it waits."""
        queue = self._queues.setdefault(sequence.request.adapter_id, _Queue(arrays))
        queue.sequences[sequence] = None

    def finished(self, sequence: Sequence) -> None:
        if tenant := self._tenants.get(own := sequence.request.adapter_id):
            tenant.users.discard(sequence)
        if queue := self._queues.get(own):
            queue.sequences.pop(sequence, None)
            if not queue.sequences:
                del self._queues[own]

    def admit(self) -> Iterator[tuple[int, Any, list[Sequence]]]:
        """-> a berth, the arrays to put there unless it has them, and who may now use it."""
        leaving = None
        for own, queue in [*self._queues.items()]:
            arrays = None
            if own == leaving:
                continue
            if own not in self._tenants:
                if (berth := self._vacate()) is None:
                    leaving = next(iter(self._tenants))
                    continue
                self._tenants[own], arrays = _Tenant(berth), queue.arrays
            tenant = self._tenants[own]
            tenant.users.update(sequences := [*self._queues.pop(own).sequences])
            for sequence in sequences:
                sequence.berth = tenant.berth
            yield tenant.berth, arrays, sequences

    def _vacate(self) -> int | None:
        if len(self._tenants) < self._count:
            return len(self._tenants)
        idle = [own for own, tenant in self._tenants.items() if not tenant.users]
        idle.sort(key=self._queues.__contains__)  # one that is about to be used goes last
        return self._tenants.pop(idle[0]).berth if idle else None
