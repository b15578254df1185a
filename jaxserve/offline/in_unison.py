"""An `LLM` whose model lies on all of a trainer's processes, each of which makes every call.

The leader answers a call while the others replay its launches, and then sends them the result.
Between calls the engine launches nothing, so the trainer has the devices to itself.
"""

import dataclasses
import hashlib
import json
import threading
from collections.abc import Callable, Coroutine
from typing import Any

import jax

from jaxserve.core.engine_core import Core
from jaxserve.errors import Asleep, EngineError, RequestError
from jaxserve.frontend.model_host import ModelHost
from jaxserve.offline import outputs
from jaxserve.offline.arguments import plain
from jaxserve.ops.jax_settings import default_jax_settings

Work = Coroutine[Any, Any, Any]
# The classes that may cross between processes.
_RECORDS = {name: kind for name, kind in vars(outputs).items() if dataclasses.is_dataclass(kind)}
_ERRORS = Asleep, ValueError, TypeError, EngineError


class InUnison:
    def __init__(self, core: Core, host: ModelHost) -> None:
        assert core.hosts
        self._core, self._hosts, self._host = core, core.hosts, host
        self._calling = threading.Lock()

    def call(self, run: Callable[[Work], Any], work: Work, arguments: Any, lent: Any) -> Any:
        """Return `run(work)` of the leader. `lent` is a tree of arrays that the work reads."""
        arrays = [
            f"{path} {x.shape} {x.dtype}" if isinstance(x, jax.Array) else str(path)
            for path, x in jax.tree.leaves_with_path(lent)
        ]
        call = plain([getattr(work, "__qualname__", ""), arguments, arrays])
        digest = hashlib.blake2b(json.dumps(call, sort_keys=True).encode()).digest()
        with self._calling, self._hosts.borrowing(lent), default_jax_settings():
            is_alike = len({*self._hosts.gather(digest)}) == 1
            if is_alike and self._hosts.is_leader:
                return self._lead(run, work)
            work.close()
            if not is_alike:
                raise ValueError("every process must make the same calls, with equal arguments")
            return self._follow()

    def _lead(self, run: Callable[[Work], Any], work: Work) -> Any:
        answer: dict[str, Any] = {}
        try:
            self._core.set_paused(False)
            answer["result"] = _packed(result := run(work))
            return result
        except BaseException as error:
            kinds = (at for at, kind in enumerate(_ERRORS) if isinstance(error, kind))
            answer["error"] = [next(kinds, -1), str(error)]
            if isinstance(error, RequestError):
                answer["refusal"] = [error.param, error.reason, error.status]
            raise
        finally:
            if not self._core.stopped.done():
                self._core.set_paused(True)  # or it might yet launch a step that had been planned
            self._hosts.end(answer | {"is_sleeping": self._host.is_sleeping})

    def _follow(self) -> Any:
        answer = self._hosts.follow()
        self._host.is_sleeping = answer["is_sleeping"]
        if "refusal" in answer:
            raise RequestError(*answer["refusal"])
        if "error" in answer:
            raise _ERRORS[answer["error"][0]](answer["error"][1])
        return _unpacked(answer["result"])


def _packed(value: Any) -> Any:
    """A result as plain data. A record or a dict becomes a dict with one key, its class's name."""
    if dataclasses.is_dataclass(value):
        return {type(value).__name__: _packed([*vars(value).values()])}
    if isinstance(value, dict):
        return {"dict": _packed([*value.items()])}
    return [*map(_packed, value)] if isinstance(value, list | tuple) else value


def _unpacked(value: Any) -> Any:
    if isinstance(value, dict):
        ((name, fields),) = value.items()
        kind: Any = _RECORDS.get(name)
        return kind(*_unpacked(fields)) if kind else dict(_unpacked(fields))
    return [*map(_unpacked, value)] if isinstance(value, list) else value
