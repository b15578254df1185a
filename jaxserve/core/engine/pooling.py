"""The engine of a decision or retrieval model: it packs the prompts of all requests into passes."""

import functools
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxserve.core.engine.commit import NOT_NUMBERS
from jaxserve.core.engine.thread import PROBE_ID, EngineThread
from jaxserve.core.loading.model_worker import PoolingWorker
from jaxserve.core.runtime.profiling import span, step_span
from jaxserve.core.scheduling.fair_queue import FairQueue
from jaxserve.errors import EngineError
from jaxserve.link.messages import CoreEvent, CoreRequest, ModelCard
from jaxserve.request import PoolingPrompt, PoolingRequest


class _Job:
    """One request: its prompts that wait for a pass, and the outputs of those that have run."""

    def __init__(self, request_id: int, request: PoolingRequest) -> None:
        self.request_id, self.lane = request_id, request.lane
        self.waiting = deque(request.prompts)
        self.num_prompts = len(request.prompts)
        self.logits: list[np.ndarray] = []


class PoolingEngine(EngineThread):
    """Runs a pooling model in passes over whole prompts."""

    STALL_SECONDS = 3600  # a prompt is not cut into chunks, and a CPU is slow

    def __init__(self, card: ModelCard, worker: PoolingWorker) -> None:
        self.runner = worker.runner
        self._num_passes = 0
        self._jobs: dict[int, _Job] = {}
        self._turns = FairQueue[_Job]()  # the jobs with prompts waiting
        self._running: tuple[list[_Job], Any] | None = None  # each row's job, and the logits
        super().__init__(card, worker.offloader)

    def submit(self, requests: Sequence[CoreRequest]) -> None:
        jobs = [_Job(key, each) for key, each in requests if isinstance(each, PoolingRequest)]
        self._post(functools.partial(self._add, jobs))

    def _probe(self, token_id: int) -> PoolingRequest:
        return PoolingRequest([PoolingPrompt(np.array([token_id], np.int32))])

    def _add(self, jobs: list[_Job]) -> None:
        self._jobs |= {job.request_id: job for job in jobs}
        for job in jobs:
            self._turns.add(job.lane, job)

    def _abort(self, request_ids: Sequence[int]) -> None:
        for request_id in request_ids:
            if self._jobs.pop(request_id, None):
                self._output.ended.append(request_id)
                self._emit(request_id, CoreEvent.ABORTED)

    def _turn(self) -> None:
        """Launch the next pass, and then wait for the running one and commit it."""
        self._read_inbox(wait=not self._jobs and not self._running)
        self._num_passes += 1
        with step_span("step", step_num=self._num_passes):
            with span("schedule"):
                jobs, prompts = self._plan()
            launched = None
            if prompts:
                num_tokens = sum(len(prompt.token_ids) for prompt in prompts)
                self._output.step_tokens.append(num_tokens)
                with span("forward", rows=len(prompts), tokens=num_tokens):
                    launched = jobs, self.runner.launch(prompts)
            self._commit_running()
            self._running = launched

    def _commit_running(self) -> None:
        running, self._running = self._running, None
        if running is None:
            return
        with span("wait"):
            rows = np.asarray(running[1])
        for job, logits in zip(running[0], rows, strict=False):
            job.logits.append(logits)
            if len(job.logits) == job.num_prompts and job.request_id in self._jobs:
                del self._jobs[job.request_id]
                self._output.ended.append(job.request_id)
                if job.request_id == PROBE_ID and not np.isfinite(logits).all():
                    self._emit(job.request_id, CoreEvent.FAILED, EngineError(NOT_NUMBERS))
                else:  # a request's answers fail one by one, in its reply
                    self._emit(job.request_id, CoreEvent.READ_OUT, job.logits)

    def _occupancy(self) -> tuple[int, int, float]:
        running = {job.request_id for job in self._running[0]} if self._running else set()
        return len(running), len(self._jobs.keys() - running), 0

    def _plan(self) -> tuple[list[_Job], list[PoolingPrompt]]:
        """Choose the next pass's prompts, and return the job of each and the prompts.

        Keys and requests take turns, so that many prompts of one do not hold up the few of another.
        A prompt that is over the token budget has a pass to itself.
        """
        jobs: list[_Job] = []
        limits = self.card.limits
        prompts, room = [], limits.max_num_batched_tokens
        while self._turns and len(jobs) < limits.max_num_seqs:
            if self._turns.first.request_id not in self._jobs:  # it was aborted
                self._turns.take()
                continue
            room -= len(self._turns.first.waiting[0].token_ids)
            if room < 0 and jobs:
                break
            jobs.append(job := self._turns.take())
            prompts.append(job.waiting.popleft())
            if job.waiting:
                self._turns.add(job.lane, job)
        return jobs, prompts
