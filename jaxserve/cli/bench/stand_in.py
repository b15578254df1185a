"""A simulated card: it skips the model's programs, and makes results wait as if it had run them.

The scheduler, the packing, the verifier and the front end are the real ones. The logits are zeros,
so a request generates the first token that it is allowed.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax.stages import Compiled

from jaxserve.core.engine.generation import GenerationEngine
from jaxserve.ops.sharding import place

STEP_SECONDS = {1: 0.004, 64: 0.005, 256: 0.010}  # by streams, and in proportion between
RIGHT_DRAFTS = 2  # in each chain


class StepRecord(NamedTuple):
    num_streams: int
    has_drafts: bool
    idle_seconds: float  # of the device, before this step
    busy_seconds: float
    host_seconds: float  # of CPU in the core's thread so far, launches and waits aside


class _Later(NamedTuple):
    """A `Download` that is not ready until the simulated card has finished its step."""

    download: Any
    sleep: Callable[[], None]

    def start(self) -> "_Later":
        return self

    def wait(self) -> Any:
        self.sleep()
        return self.download.wait()


class StandIn:
    """Takes the place of `Compiler.launch`. Its work runs in order, while the host goes on."""

    def __init__(self, engine: GenerationEngine, *, is_instant: bool = False) -> None:
        self._is_instant = is_instant
        self.steps: list[StepRecord] = []
        self._slots, self._mesh = engine.scheduler.slots, engine.runner.ops.mesh
        self._free_at = time.perf_counter()
        self._idle_seconds = self._launch_seconds = 0.0
        self._has_drafted, self._is_masked = False, True  # the head runs only to clear the logits
        self._results: dict[Compiled, Any] = {}  # of a drafter's programs, from their one real run

    def __call__(self, name: str, executable: Compiled, arrays: tuple[Any, ...]) -> Any:
        started, now = time.thread_time(), time.perf_counter()
        self._idle_seconds += max(now - self._free_at, 0)
        self._free_at = max(now, self._free_at)
        if name == "forward":
            self._record_step(started)
        results = self._run(name, executable, arrays)
        self._launch_seconds += time.thread_time() - started
        return results

    def _later(self, download: Any) -> _Later:
        """Delay a download. Like a launch, the wait for it does not count as the core's work."""
        ready = self._free_at

        def sleep() -> None:
            started = time.thread_time()
            time.sleep(max(ready - time.perf_counter(), 0))
            np.asarray(download.words)
            self._launch_seconds += time.thread_time() - started

        return _Later(download, sleep)

    def _record_step(self, thread_time: float) -> None:
        count = len(self._slots.sequences)
        seconds = float(np.interp(count, list(STEP_SECONDS), list(STEP_SECONDS.values())))
        host = thread_time - self._launch_seconds
        self.steps.append(StepRecord(count, self._has_drafted, self._idle_seconds, seconds, host))
        self._free_at += 0 if self._is_instant else seconds
        self._idle_seconds, self._has_drafted = 0, False

    def _run(self, name: str, executable: Compiled, arrays: tuple[Any, ...]) -> Any:
        state = arrays[0]
        if name in ("forward", "keep", "write_pages") or (name == "head" and not self._is_masked):
            return state
        self._is_masked = name == "apply_masks" or (self._is_masked and name != "head")
        if name not in ("run_blocks", "draft"):
            results = executable(*arrays)
            return (*results[:-1], self._later(results[-1])) if name == "verify" else results
        self._has_drafted = True
        if executable not in self._results:
            state, self._results[executable] = executable(*arrays)
            if name == "draft":
                depth = self._results[executable].wait().token_id.shape[2]
                drafts = np.indices(state.shape)[1] % depth >= RIGHT_DRAFTS
                state = place(drafts.astype(np.int32), self._mesh)
        result = self._results[executable]
        return state, self._later(result) if name == "draft" else result
