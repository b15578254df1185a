"""Compile requests' grammars and compute each step's masks, off the engine's thread.

Masks are computed on other threads while the model runs. A request whose masks take longer than the
steps is *slow*: its rows get no drafts, and sit out the steps until their next masks are ready. If
a step's mask is late, the step goes on without that row, which is evicted and later resumes.
"""

import concurrent.futures
import contextlib
import functools
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from collections.abc import Sequence as Many
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from jaxserve.core.scheduling.plan import Plan
from jaxserve.core.scheduling.scheduler import Scheduler
from jaxserve.core.scheduling.sequence import Group, Prompt, Sequence
from jaxserve.errors import INTERNAL, EngineError, log_without_text
from jaxserve.link.messages import CoreRequest, Failure
from jaxserve.request import Request
from jaxserve.text.grammar import sandbox
from jaxserve.text.grammar.compiler import GrammarCompiler
from jaxserve.text.grammar.matcher import Chain, Cursor, GrammarMatcher, Mask
from jaxserve.text.settings import TextSettings
from jaxserve.text.stop_checker import StopChecker, has_masks, may_be_cut

logger = logging.getLogger(__name__)

# llguidance recurses, and what has compiled in the sandbox must not run out of stack here.
STACK_BYTES = 16 * sandbox.STACK_BYTES
MAX_THREADS = 1024  # one starts only when all others are busy

NUM_THREADS = min(1 + (os.cpu_count() or 1) // 4, 8)  # that start on one step's masks
# Compiled grammars for requests that wait. The requests behind those take no such memory yet.
SPARE_GRAMMARS = 64
LATE_SECONDS = 0.1  # a mask is late when it has taken this much longer than a step
FREE_SECONDS = 0.002  # what a request's masks may take in a step, however short that is
# A request's debt is the seconds by which its masks have outlasted their steps.
SLOW_DEBT, MAX_DEBT = 0.03, 0.2
POLL_SECONDS = 0.01

_threads = ThreadPoolExecutor(MAX_THREADS, "grammar")
_sizing = threading.Lock()


def sequences_of(requests: Many[CoreRequest]) -> list[Sequence]:
    """The choices of a prompt bring one list of ids between them."""
    group, prompts, sequences = Group(), dict[int, Prompt](), []
    for request_id, request in requests:
        if isinstance(request, Request):
            if (key := id(request.prompt_ids)) not in prompts:
                prompts[key] = Prompt(request)
            sequences.append(Sequence(request, request_id, group, prompts[key]))
    return sequences


class Intake:
    """Gives sequences their watches. It belongs to the engine's thread, to which `post` leads."""

    def __init__(
        self,
        text: TextSettings,
        max_num_seqs: int,
        post: Callable[[Callable[[], None]], None],
        accept: Callable[[list[Sequence], EngineError | None], None],
    ) -> None:
        self._tokenizer, self._compiler = text.tokenizer, GrammarCompiler(text.grammars.vocabulary)
        self._post, self._accept = post, accept
        self._max_compiled = max_num_seqs + SPARE_GRAMMARS
        self._uncompiled: deque[list[Sequence]] = deque()
        self._num_unfinished: dict[Group, int] = {}  # of the requests that have a compiled grammar

    def add(self, sequences: list[Sequence]) -> None:
        requests = [sequence.request for sequence in sequences]
        if any(request.structure.grammar for request in requests):
            self._uncompiled.append(sequences)
            self._compile_more()
        elif any(has_masks(request.structure) or may_be_cut(request) for request in requests):
            self._accept(sequences, self._add_stop_checkers(sequences))
        else:
            self._accept(sequences, None)

    def finished(self, sequence: Sequence) -> None:
        if (group := sequence.group) in self._num_unfinished:
            self._num_unfinished[group] -= 1
            if not self._num_unfinished[group]:
                del self._num_unfinished[group]
                self._compile_more()

    def _compile_more(self) -> None:
        while self._uncompiled and len(self._num_unfinished) < self._max_compiled:
            if sequences := [each for each in self._uncompiled.popleft() if not each.is_finished]:
                self._num_unfinished[sequences[0].group] = len(sequences)
                start_worker(self._compile, sequences)

    def _compile(self, sequences: list[Sequence]) -> None:
        self._post(functools.partial(self._accept, sequences, self._add_stop_checkers(sequences)))

    def _add_stop_checkers(self, sequences: list[Sequence]) -> EngineError | None:
        matchings: dict[int, GrammarMatcher] = {}
        try:
            for sequence in sequences:
                request, key = sequence.request, id(sequence.request.structure)
                if key not in matchings and has_masks(request.structure):
                    matchings[key] = GrammarMatcher(request.structure, self._compiler)
                if key in matchings or may_be_cut(request):
                    sequence.stop_checker = StopChecker(
                        request, self._tokenizer, matchings.get(key)
                    )
        except BaseException as error:  # a panic in Rust is not an Exception
            log_without_text(logger, "Preparing a request failed", error)
            return EngineError(INTERNAL)
        return None


class Masking:
    """It belongs to the engine's thread, to which `post` brings work from any other."""

    def __init__(self, scheduler: Scheduler, post: Callable[[Callable[[], None]], None]) -> None:
        self._scheduler, self._slots, self._post = scheduler, scheduler.slots, post
        self._step_seconds = self._waited = 0.0
        self._held: dict[Plan, list[_Job]] = {}  # of slow requests, in the steps in flight

    def is_needed(self, plan: Plan) -> bool:
        return any(self._cursors(plan)) if self._slots.stop_checkers else False

    def fill(self, plan: Plan) -> tuple[dict[int, np.ndarray], dict[int, Failure]]:
        """-> the masks by node, and by row why a grammar has failed.

        Every earlier step must be committed, and the plan's drafts must be ids.
        """
        jobs, started = self._jobs(plan), time.monotonic()
        unready = []
        for job in jobs:
            if job.is_ready:
                job.masks = job.known_masks()
            else:
                unready.append(job)
        threads = self._run(unready) if unready else {}
        self._waited += time.monotonic() - started
        masks: dict[int, Mask] = {}
        for job in jobs:
            if (own := job.masks) is None:
                self._go_on_without(job, threads[job])
                continue
            masks |= own
            is_slow = job.matching.debt > SLOW_DEBT
            for sequence in job.sequences:
                self._slots.may_draft[sequence.slot] = job.matching.may_draft and not is_slow
                if is_slow:
                    self._scheduler.hold(sequence)
            if is_slow:
                self._held.setdefault(plan, []).append(job)
        failures = {node: mask.failure for node, mask in masks.items() if mask.failure}
        first = plan.first_nodes(len(plan.sampling)).tolist() if failures else []
        by_row = {first.index(node): failure for node, failure in failures.items()}
        return {node: mask.bits for node, mask in masks.items()}, by_row

    def committed(self, plan: Plan) -> None:
        """Start on the next masks of the slow rows."""
        for last in self._held.pop(plan, ()):
            job = self._new_job(last.matching)
            rows = zip(last.sequences, last.cursors.items(), strict=True)
            job.cursors = {node: cursor for each, (node, cursor) in rows if not each.is_finished}
            self._resume_after(start_worker(job.run), last.sequences)

    def observe(self, seconds: float) -> None:
        """A step took that long, with any wait for its masks."""
        self._step_seconds, self._waited = max(seconds - self._waited, 0), 0

    def _cursors(self, plan: Plan) -> Iterable[tuple[int, int, Cursor]]:
        """-> the row, slot and cursor of each row that needs masks."""
        stop_checkers = self._slots.stop_checkers
        for row, slot in enumerate(plan.sampling.tolist()):
            if (
                slot in stop_checkers
                and (cursor := stop_checkers[slot].cursor)
                and cursor.state.needs_masks
            ):
                yield row, slot, cursor

    def _new_job(self, matching: GrammarMatcher) -> _Job:
        return _Job(matching, max(self._step_seconds, FREE_SECONDS))

    def _jobs(self, plan: Plan) -> list[_Job]:
        slots, drafts, jobs = self._slots, plan.drafts, dict[GrammarMatcher, _Job]()
        first, is_over = plan.first_nodes(len(plan.sampling)).tolist(), slots.is_finished.tolist()
        for row, slot, cursor in self._cursors(plan):
            if is_over[slot]:
                continue
            if not (job := jobs.get(cursor.matching)):
                job = jobs[cursor.matching] = self._new_job(cursor.matching)
            job.sequences.append(slots.sequences[slot])
            job.cursors[first[row]] = cursor
            if drafts and row < len(plan.decodes):
                for chain in np.flatnonzero(drafts.num_placed[row]):
                    nodes = [first[row], *(first[row] + drafts.offsets[row, chain]).tolist()]
                    job.chains.append(Chain(cursor, drafts.token_ids[row, chain].tolist(), nodes))
        return list(jobs.values())

    def _run(self, jobs: list[_Job]) -> dict[_Job, concurrent.futures.Future[None]]:
        """Until each is done or late -> what says when the thread that took each one is free."""
        left, takers = deque(jobs), dict[_Job, int]()

        def take_turns(number: int) -> None:
            with contextlib.suppress(IndexError):
                while True:
                    takers[job := left.popleft()] = number
                    job.run()

        threads = [start_worker(take_turns, n) for n in range(min(len(jobs), NUM_THREADS))]
        while concurrent.futures.wait(threads, POLL_SECONDS).not_done:
            late = time.monotonic() - self._step_seconds - LATE_SECONDS
            if left:  # a thread may be stuck
                threads.append(start_worker(take_turns, len(threads)))
            elif all(job.masks is not None or job.started < late for job in jobs):
                break
        return {job: threads[number] for job, number in takers.items()}

    def _go_on_without(self, job: _Job, done: concurrent.futures.Future[None]) -> None:
        for sequence in job.sequences:
            self._scheduler.hold(sequence)
            self._scheduler.evict(sequence)
        self._resume_after(done, job.sequences)

    def _resume_after(self, done: concurrent.futures.Future[None], held: list[Sequence]) -> None:
        def resume() -> None:
            for sequence in reversed(held):
                self._scheduler.resume(sequence)

        done.add_done_callback(lambda _: self._post(resume))


class _Job:
    """The masks of one request's rows."""

    def __init__(self, matching: GrammarMatcher, free_seconds: float) -> None:
        self.matching, self._free_seconds = matching, free_seconds
        self.sequences: list[Sequence] = []
        self.cursors: dict[int, Cursor] = {}  # by the node of each one's newest token
        self.chains: list[Chain] = []
        self.masks: dict[int, Mask] | None = None  # by node, once they are all there
        self.started = float("inf")

    @property
    def is_ready(self) -> bool:
        """Then it needs no thread."""
        return not self.chains and all(cursor.mask for cursor in self.cursors.values())

    def known_masks(self) -> dict[int, Mask]:
        return {node: cursor.mask for node, cursor in self.cursors.items() if cursor.mask}

    def run(self) -> None:
        self.started, spent, matching = time.monotonic(), time.thread_time(), self.matching
        try:
            matching.catch_up(list(self.cursors.values()))
            masks = self.known_masks()
            is_usable = not self.chains or matching.add_drafts(self.chains, masks)
        except BaseException as error:  # a panic in Rust is not an Exception
            log_without_text(logger, "Computing a mask failed", error)
            for cursor in self.cursors.values():
                cursor.mask = matching.failed(EngineError(INTERNAL))
            masks, is_usable = self.known_masks(), True
        debt = matching.debt + time.thread_time() - spent - self._free_seconds
        matching.debt, self.masks = min(max(debt, 0), MAX_DEBT), masks if is_usable else None


def start_worker(work: Callable[..., Any], *args: Any) -> Future[Any]:
    with _sizing:
        usual = threading.stack_size(STACK_BYTES)
        try:
            return _threads.submit(work, *args)
        finally:
            threading.stack_size(usual)
