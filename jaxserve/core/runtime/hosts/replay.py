"""Have every host launch what the leader launches.

All hosts start an engine in lockstep. They share the same functions in the same order, and make the
same arrays, so they give both the same numbers. From then on only the leader runs the engine. It
sends a record before each launch: the function's number, each argument's number or its values, and
the arrays that it has dropped. The followers know nothing of requests, pages or clocks.
"""

import contextlib
import functools
import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.sharding import Mesh

from jaxserve.core.runtime.hosts import broadcast
from jaxserve.errors import EngineError, StartError
from jaxserve.ops.jax_settings import default_jax_settings

logger = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])
IDLE_SECONDS = 1  # between the records of an idle leader, since a collective cannot wait for ever
_NOTHING, _END = -1, -2  # in place of a function's number
_BY_VALUE = -1  # in place of an array's


class Hosts:
    """The hosts of an engine that has only one, which has nobody to tell of anything."""

    count, is_leader = 1, True

    def share(self, function: Function, *like: Any) -> Function:
        """A function that runs on every host. Its arguments have the tree structure of `like`."""
        return function

    def adopt(self, tree: Any) -> None:
        """Number arrays that every host has just made by itself, so that a launch can take them."""

    def gather(self, value: Any) -> list[Any]:
        """Each host's value, while they are in lockstep."""
        return [value]


class SeveralHosts(Hosts):
    def __init__(self, mesh: Mesh) -> None:
        # XLA:CPU keeps collectives in order only among programs that have several local devices.
        # Otherwise two that are in flight could meet the wrong partners, so each is waited for.
        device, *others = mesh.local_devices
        may_cross = device.platform == "cpu" and (not others or broadcast.shares_a_device(mesh))
        self._settle = jax.block_until_ready if may_cross else lambda arrays: arrays
        self.count, self.is_leader = jax.process_count(), jax.process_index() == 0
        self._functions: list[tuple[Callable[..., Any], Any]] = []  # with their arguments' trees
        self._is_in_lockstep = True
        self._launching = threading.Lock()  # all hosts must get records and programs in one order
        self._next_number = 0
        self._numbers: dict[int, int] = {}  # by the ids of the arrays
        self._watched: dict[int, weakref.ref[Any]] = {}
        self._dropped: deque[int] = deque()
        self._held: dict[int, Any] = {}  # a follower's arrays, until the leader drops its own
        self._is_closed = False

    def share(self, function: Function, *like: Any) -> Function:
        if not self._is_in_lockstep:
            raise ValueError(
                "on several hosts nothing is compiled after the start, so new weights must have "
                "the checkpoint's layout, and be float32 or bfloat16"
            )
        self._functions.append((function, jax.tree.structure(like)))
        return cast(Function, functools.partial(self._launch, len(self._functions) - 1))

    def adopt(self, tree: Any) -> None:
        for array in jax.tree.leaves(tree):
            number, self._next_number = self._next_number, self._next_number + 1
            if self.is_leader or self._is_in_lockstep:
                self._numbers[id(array)] = number
                forget = functools.partial(self._forget, id(array), number)
                self._watched[number] = weakref.ref(array, forget)
            else:
                self._held[number] = array

    def gather(self, value: Any) -> list[Any]:
        return broadcast.gather(value)

    def leave_lockstep(self) -> None:
        """From here on the leader launches alone, and the others must `follow`."""
        broadcast.warm_up()
        counts = self.gather([len(self._functions), self._next_number])
        if counts.count(counts[0]) < self.count:
            raise StartError("the hosts have compiled different programs; are their devices alike?")
        self._is_in_lockstep = False
        if not self.is_leader:
            self._held = {number: array() for number, array in self._watched.copy().items()}
            self._watched.clear()

    @contextlib.contextmanager
    def borrowing(self, tree: Any) -> Iterator[None]:
        """Let launches take a trainer's arrays, which every host has, inside the block."""
        arrays = [each for each in jax.tree.leaves(tree) if isinstance(each, jax.Array)]
        first = self._next_number
        self._settle(jax.live_arrays())  # the trainer may have collectives of its own in flight
        self.adopt(arrays)
        try:
            yield
        finally:
            for number, array in enumerate(arrays, first):
                self._held.pop(number, None)
                self._forget(id(array), number)

    @default_jax_settings()
    def follow(self) -> Any:
        """Launch what the leader does, until it calls `end`. Returns what it gave that."""
        while True:
            record, held = broadcast.receive(), self._held
            for number in record["dropped"].tolist():
                held.pop(number, None)
            self._next_number = record["next"]
            if record["function"] == _END:
                return record["values"][0]
            if record["function"] != _NOTHING:
                self._replay(record)

    @default_jax_settings()
    def end(self, result: Any) -> None:
        """Make the other hosts' `follow` return `result`."""
        with self._launching:
            self._send(_END, [], [result]).block_until_ready()

    def keep_alive(self, on_loss: Callable[[EngineError], None]) -> None:
        """Send a record each second, which also finds a lost host while no request runs."""

        def beat() -> None:
            try:
                while True:
                    with self._launching:
                        if self._is_closed:
                            return
                        sent = self._send(_NOTHING, [], [])
                    sent.block_until_ready()
                    time.sleep(IDLE_SECONDS)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                logger.error("Another host has gone: %.300s", error)
                self._is_closed = True
                on_loss(EngineError("the engine failed: another host has gone"))

        threading.Thread(target=beat, name="keep-alive", daemon=True).start()

    def close(self, failure: str | None) -> None:
        """Let the headless hosts go, unless one of them has already gone."""
        was_closed, self._is_closed = self._is_closed, True
        with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):
            if not was_closed:
                self.end(failure)
                jax.distributed.shutdown()

    def _launch(self, function: int, *args: Any) -> Any:
        with self._launching:
            if not self._is_in_lockstep:
                leaves = jax.tree.leaves(args)
                numbers = [self._numbers.get(id(leaf), _BY_VALUE) for leaf in leaves]
                values = [x for x, at in zip(leaves, numbers, strict=True) if at == _BY_VALUE]
                assert all(isinstance(value, np.ndarray | np.generic) for value in values)
                self._send(function, numbers, values)
            self.adopt(results := self._settle(self._functions[function][0](*args)))
            return results

    def _replay(self, record: dict[str, Any]) -> None:
        (function, structure), values = self._functions[record["function"]], iter(record["values"])
        numbers = record["arrays"].tolist()
        leaves = [next(values) if at == _BY_VALUE else self._held[at] for at in numbers]
        self.adopt(self._settle(function(*structure.unflatten(leaves))))

    def _send(self, function: int, numbers: list[int], values: list[Any]) -> jax.Array:
        dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
        record = {"function": function, "next": self._next_number, "values": values}
        record |= {"arrays": np.array(numbers, np.int64), "dropped": np.array(dropped, np.int64)}
        return self._settle(broadcast.send(record))

    def _forget(self, key: int, number: int, _: Any = None) -> None:
        self._numbers.pop(key, None)
        if self._watched.pop(number, None) and self.is_leader:
            self._dropped.append(number)


def hosts_of(mesh: Mesh) -> Hosts:
    return (
        SeveralHosts(mesh)
        if jax.distributed.is_initialized() and mesh.is_multi_process
        else Hosts()
    )
