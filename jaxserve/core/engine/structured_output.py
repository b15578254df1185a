"""Compile requests' grammars and compute each step's masks, off the engine's thread.

`SequencePreparer` compiles a request's grammar before the scheduler sees the request. `Masking`
then has each step's masks computed on other threads while the model runs.

A request whose masks take longer than the steps is *slow*: its rows get no drafts, and sit out the
steps until their next masks are ready. If a step's mask is late, the step goes on without that row,
which is preempted and later resumes.
"""

import concurrent.futures
import contextlib
import functools
import logging
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from jaxserve.core.scheduling.plan import Plan
from jaxserve.core.scheduling.scheduler import Scheduler
from jaxserve.core.scheduling.sequence import Group, Sequence
from jaxserve.errors import INTERNAL, EngineError, log_without_text
from jaxserve.link.messages import Failure
from jaxserve.request import Lane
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
FEWEST_GRAMMARS = 4  # that a key, or a kind of priority, may have however many the others have
LATE_SECONDS = 0.1  # a mask is late when it has taken this much longer than a step
FREE_SECONDS = 0.002  # what a request's masks may take in a step, however short that is
# A request's debt is the seconds by which its masks have outlasted their steps.
SLOW_DEBT, MAX_DEBT = 0.03, 0.2
POLL_SECONDS = 0.01

_threads = ThreadPoolExecutor(MAX_THREADS, "grammar")
_stack_size_lock = threading.Lock()


class SequencePreparer:
    """Gives new sequences their stop checkers, and then hands them to `accept`.

    Grammars are compiled on other threads. Only the engine's thread may call it, and `post` queues
    work for that thread.
    """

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
        self._uncompiled: dict[Lane, deque[list[Sequence]]] = {}
        self._num_compiled: Counter[Lane] = Counter()
        self._num_unfinished: dict[Group, int] = {}  # of the requests that have a compiled grammar

    def add(self, sequences: list[Sequence]) -> None:
        requests = [sequence.request for sequence in sequences]
        if any(request.structure.grammar for request in requests):
            self._uncompiled.setdefault(_coarse_lane(sequences[0]), deque()).append(sequences)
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
                self._num_compiled -= Counter([_coarse_lane(sequence)])
                self._compile_more()

    def _compile_more(self) -> None:
        """Compile while there is room, for the lanes that have the fewest grammars first."""
        while self._uncompiled:
            lane = min(self._uncompiled, key=self._num_compiled.__getitem__)
            is_full = len(self._num_unfinished) >= self._max_compiled
            if is_full and self._num_compiled[lane] >= FEWEST_GRAMMARS:
                return
            choices = self._uncompiled[lane].popleft()
            if not self._uncompiled[lane]:
                del self._uncompiled[lane]
            if sequences := [each for each in choices if not each.is_finished]:
                self._num_compiled[lane] += 1
                self._num_unfinished[sequences[0].group] = len(sequences)
                _start_worker(self._compile, sequences)

    def _compile(self, sequences: list[Sequence]) -> None:
        self._post(functools.partial(self._accept, sequences, self._add_stop_checkers(sequences)))

    def _add_stop_checkers(self, sequences: list[Sequence]) -> EngineError | None:
        """Give a stop checker to each sequence that needs one. Returns the error if that fails."""
        matchers: dict[int, GrammarMatcher] = {}
        try:
            for sequence in sequences:
                request, key = sequence.request, id(sequence.request.structure)
                if key not in matchers and has_masks(request.structure):
                    matchers[key] = GrammarMatcher(request.structure, self._compiler)
                if key in matchers or may_be_cut(request):
                    sequence.stop_checker = StopChecker(request, self._tokenizer, matchers.get(key))
        except BaseException as error:  # a panic in Rust is not an Exception
            log_without_text(logger, "Preparing a request failed", error)
            return EngineError(INTERNAL)
        return None


def _coarse_lane(sequence: Sequence) -> Lane:
    """Its lane with only the sign of its priority, so that a key has few."""
    return sequence.lane._replace(priority=max(min(sequence.lane.priority, 1), -1))


class Masking:
    """Gets each step its grammar masks, without letting one request's grammar slow the others.

    Only the engine's thread may call it, and `post` queues work for that thread.
    """

    def __init__(self, scheduler: Scheduler, post: Callable[[Callable[[], None]], None]) -> None:
        self._scheduler, self._slots, self._post = scheduler, scheduler.slots, post
        self._step_seconds = self._waited = 0.0
        self._held: dict[Plan, list[_MaskJob]] = {}  # of slow requests, in the steps in flight

    def is_needed(self, plan: Plan) -> bool:
        return any(self._cursors(plan)) if self._slots.stop_checkers else False

    def fill(self, plan: Plan) -> tuple[dict[int, np.ndarray], dict[int, Failure]]:
        """Compute the plan's masks. Returns them by node, and any grammar's failure by row.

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
            if (job_masks := job.masks) is None:
                self._go_on_without(job, threads[job])
                continue
            masks |= job_masks
            is_slow = job.matcher.debt > SLOW_DEBT
            for sequence in job.sequences:
                self._slots.may_draft[sequence.slot] = job.matcher.may_draft and not is_slow
                if is_slow:
                    self._scheduler.hold(sequence)
            if is_slow:
                self._held.setdefault(plan, []).append(job)
        failures = {node: mask.failure for node, mask in masks.items() if mask.failure}
        first_nodes = plan.first_nodes(len(plan.sampling)).tolist() if failures else []
        by_row = {first_nodes.index(node): failure for node, failure in failures.items()}
        return {node: mask.bits for node, mask in masks.items()}, by_row

    def committed(self, plan: Plan) -> None:
        """Start on the next masks of the plan's slow rows, which resume when those are ready."""
        for last in self._held.pop(plan, ()):
            job = self._new_job(last.matcher)
            rows = zip(last.sequences, last.cursors.items(), strict=True)
            job.cursors = {node: cursor for each, (node, cursor) in rows if not each.is_finished}
            self._resume_after(_start_worker(job.run), last.sequences)

    def observe(self, seconds: float) -> None:
        """Record how long a step took. `seconds` includes any wait for its masks."""
        self._step_seconds, self._waited = max(seconds - self._waited, 0), 0

    def _cursors(self, plan: Plan) -> Iterable[tuple[int, int, Cursor]]:
        """The row, slot and cursor of each row that needs masks."""
        stop_checkers = self._slots.stop_checkers
        for row, slot in enumerate(plan.sampling.tolist()):
            if (
                slot in stop_checkers
                and (cursor := stop_checkers[slot].cursor)
                and cursor.state.needs_masks
            ):
                yield row, slot, cursor

    def _new_job(self, matcher: GrammarMatcher) -> "_MaskJob":
        return _MaskJob(matcher, max(self._step_seconds, FREE_SECONDS))

    def _jobs(self, plan: Plan) -> list["_MaskJob"]:
        slots, drafts, jobs = self._slots, plan.drafts, dict[GrammarMatcher, _MaskJob]()
        first_nodes, is_finished = (
            plan.first_nodes(len(plan.sampling)).tolist(),
            slots.is_finished.tolist(),
        )
        for row, slot, cursor in self._cursors(plan):
            if is_finished[slot]:
                continue
            if not (job := jobs.get(cursor.matcher)):
                job = jobs[cursor.matcher] = self._new_job(cursor.matcher)
            job.sequences.append(slots.sequences[slot])
            job.cursors[first_nodes[row]] = cursor
            if drafts and row < len(plan.decodes):
                for chain in np.flatnonzero(drafts.num_placed[row]):
                    nodes = [
                        first_nodes[row],
                        *(first_nodes[row] + drafts.offsets[row, chain]).tolist(),
                    ]
                    job.chains.append(Chain(cursor, drafts.token_ids[row, chain].tolist(), nodes))
        return list(jobs.values())

    def _run(self, jobs: list["_MaskJob"]) -> dict["_MaskJob", Future[None]]:
        """Run the jobs on threads, and wait until each is done or late.

        Returns for each job a future that is set when the thread that took it is free.
        """
        unstarted, thread_by_job = deque(jobs), dict[_MaskJob, int]()

        def take_turns(number: int) -> None:
            with contextlib.suppress(IndexError):
                while True:
                    thread_by_job[job := unstarted.popleft()] = number
                    job.run()

        threads = [_start_worker(take_turns, n) for n in range(min(len(jobs), NUM_THREADS))]
        while concurrent.futures.wait(threads, POLL_SECONDS).not_done:
            late = time.monotonic() - self._step_seconds - LATE_SECONDS
            if unstarted:  # a thread may be stuck
                threads.append(_start_worker(take_turns, len(threads)))
            elif all(job.masks is not None or job.started < late for job in jobs):
                break
        return {job: threads[number] for job, number in thread_by_job.items()}

    def _go_on_without(self, job: "_MaskJob", done: Future[None]) -> None:
        """Evict the rows of a job that has no usable masks, and resume them after `done`."""
        for sequence in job.sequences:
            self._scheduler.hold(sequence)
            self._scheduler.vacate_slot(sequence)
        self._resume_after(done, job.sequences)

    def _resume_after(self, done: Future[None], held: list[Sequence]) -> None:
        def resume() -> None:
            for sequence in reversed(held):
                self._scheduler.resume(sequence)

        done.add_done_callback(lambda _: self._post(resume))


class _MaskJob:
    """Computes the masks of one request's rows in one step."""

    def __init__(self, matcher: GrammarMatcher, free_seconds: float) -> None:
        self.matcher, self._free_seconds = matcher, free_seconds
        self.sequences: list[Sequence] = []
        self.cursors: dict[int, Cursor] = {}  # by the node of each one's newest token
        self.chains: list[Chain] = []
        self.masks: dict[int, Mask] | None = None  # by node, once they are all there
        self.started = float("inf")

    @property
    def is_ready(self) -> bool:
        """Whether every mask is known already, so that the job needs no thread."""
        return not self.chains and all(cursor.mask for cursor in self.cursors.values())

    def known_masks(self) -> dict[int, Mask]:
        return {node: cursor.mask for node, cursor in self.cursors.items() if cursor.mask}

    def run(self) -> None:
        self.started, cpu_started, matcher = time.monotonic(), time.thread_time(), self.matcher
        try:
            matcher.catch_up(list(self.cursors.values()))
            masks = self.known_masks()
            is_usable = not self.chains or matcher.add_drafts(self.chains, masks)
        except BaseException as error:  # a panic in Rust is not an Exception
            log_without_text(logger, "Computing a mask failed", error)
            for cursor in self.cursors.values():
                cursor.mask = matcher.failed(EngineError(INTERNAL))
            masks, is_usable = self.known_masks(), True
        debt = matcher.debt + time.thread_time() - cpu_started - self._free_seconds
        matcher.debt, self.masks = min(max(debt, 0), MAX_DEBT), masks if is_usable else None


def _start_worker(work: Callable[..., Any], *args: Any) -> Future[Any]:
    """Run `work` on a grammar thread, which has a stack of STACK_BYTES."""
    with _stack_size_lock:
        usual = threading.stack_size(STACK_BYTES)
        try:
            return _threads.submit(work, *args)
        finally:
            threading.stack_size(usual)
