"""The engine of a decision model: it packs the questions of all requests into passes."""

import dataclasses
import functools
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np

from jaxserve.architectures.decision import (
    DECISION_FILE,
    MAX_IMAGE_PIXELS,
    MIN_IMAGE_PIXELS,
    read_decision_config,
)
from jaxserve.config import EngineConfig, Limits
from jaxserve.engine.thread import EngineThread
from jaxserve.errors import EngineError, StartError
from jaxserve.loading.loader import load_decider
from jaxserve.metrics import Metrics
from jaxserve.request import DecisionPrompt
from jaxserve.runtime.profiling import span, step_span
from jaxserve.text.decision_prompt import IMAGE_PAD, VIDEO_PAD, read_decision_tokenizer
from jaxserve.weights.checkpoint import Checkpoint
from jaxserve.weights.manifest import read_manifest
from jaxserve.weights.source import read_json


class _Job:
    def __init__(self, prompts: Sequence[DecisionPrompt]) -> None:
        self.waiting = deque(prompts)
        self.num_prompts = len(prompts)
        self.logits: list[np.ndarray] = []
        self.future: Future[list[np.ndarray]] = Future()
        self.arrived = time.monotonic()


class DecisionEngine(EngineThread):
    STALL_SECONDS = 3600  # a prompt is not cut into chunks, and a CPU is slow

    def __init__(
        self, config: EngineConfig, checkpoint: Checkpoint, limits: Limits | None = None
    ) -> None:
        for flag in ("draft", "chat_template", "kv_cache_tokens", "compress_reasoning"):
            if getattr(config, flag):
                raise StartError(f"--{flag.replace('_', '-')} does not apply to a decision model")
        folder, vision = checkpoint.folder, checkpoint.vision
        self.config = config
        self.decision = read_decision_config(read_json(folder / DECISION_FILE))
        own_name = read_manifest(folder).get("model_name") or Path(config.model).resolve().name
        self.model_name = config.served_model_name or str(own_name)
        self.tokenizer = read_decision_tokenizer(folder, self.decision)
        if vision:
            pad_ids = tuple(map(self.tokenizer.token_id, (IMAGE_PAD, VIDEO_PAD)))
            if pad_ids != (vision.image_id, vision.video_id):
                raise StartError(f"config.json: the image and video token ids must be {pad_ids}")
            vision = dataclasses.replace(
                vision, min_pixels=MIN_IMAGE_PIXELS, max_pixels=MAX_IMAGE_PIXELS
            )
        self.vision = vision
        self.arch, self.shape = checkpoint.arch, (checkpoint.arch, checkpoint.vision)
        self.runner = load_decider(
            config, checkpoint._replace(vision=vision), self.decision, limits
        )
        self.limits = self.runner.limits
        self.holders = [self.runner, *filter(None, [self.runner.encoder])]
        self._num_passes = 0
        self._jobs: set[_Job] = set()
        self._turns: deque[_Job] = deque()  # those with prompts waiting
        self._running: tuple[list[_Job], Any] | None = None  # each row's job, and the logits
        super().__init__(Metrics(self.model_name, self.limits, prefix_caching=False))

    def submit(self, prompts: Sequence[DecisionPrompt]) -> Future[list[np.ndarray]]:
        """-> each prompt's logits, f32[codes]. Cancelling the future drops those that wait."""
        job = _Job(prompts)
        self._post(functools.partial(self._add, job))
        return job.future

    def _add(self, job: _Job) -> None:
        self._jobs.add(job)
        self._turns.append(job)

    def _turn(self) -> None:
        """Launch a pass before waiting for the running one."""
        self._read_inbox(wait=not self._jobs and not self._running)
        self._num_passes += 1
        with step_span("step", step_num=self._num_passes):
            with span("schedule"):
                jobs, prompts = self._plan()
            launched = None
            if prompts:
                num_tokens = sum(len(prompt.token_ids) for prompt in prompts)
                self.metrics.iteration_tokens.observe(num_tokens)
                self.metrics.prompt_tokens.inc(num_tokens)
                with span("forward", rows=len(prompts), tokens=num_tokens):
                    launched = jobs, self.runner.launch(prompts)
            self.metrics.running.set(len(set(jobs)))
            self.metrics.waiting.set(len(set(self._turns) - set(jobs)))
            self._land()
            self._running = launched

    def _land(self) -> None:
        running, self._running = self._running, None
        if running is None:
            return
        with span("wait"):
            rows = np.asarray(running[1])
        for job, logits in zip(running[0], rows, strict=False):
            job.logits.append(logits)
            if len(job.logits) == job.num_prompts:
                self._finish(job)

    def _plan(self) -> tuple[list[_Job], list[DecisionPrompt]]:
        """Requests take turns, so that many questions of one do not hold up the few of another.

        A prompt that is over the budget has a pass to itself.
        """
        jobs: list[_Job] = []
        prompts, room = [], self.limits.max_num_batched_tokens
        while self._turns and len(jobs) < self.limits.max_num_seqs:
            if self._turns[0].future.cancelled():
                self._finish(self._turns.popleft())
                continue
            room -= len(self._turns[0].waiting[0].token_ids)
            if room < 0 and jobs:
                break
            jobs.append(job := self._turns.popleft())
            prompts.append(job.waiting.popleft())
            if job.waiting:
                self._turns.append(job)
        return jobs, prompts

    def _finish(self, job: _Job) -> None:
        self._jobs.remove(job)
        is_wanted = job.future.set_running_or_notify_cancel()
        self.metrics.endings["stop" if is_wanted else "abort"].inc()
        if is_wanted:
            self.metrics.latency.observe(time.monotonic() - job.arrived)
            job.future.set_result(job.logits)

    def _fail_all(self, reason: EngineError) -> None:
        for job in list(self._jobs):
            if job.future.set_running_or_notify_cancel():
                job.future.set_exception(reason)
