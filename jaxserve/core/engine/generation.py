"""The engine that generates: it plans a step, launches it, and commits the step before it."""

import time
from collections.abc import Mapping
from collections.abc import Sequence as Many
from typing import Any

import numpy as np

from jaxserve.config import PAGE_TOKENS
from jaxserve.core.engine.commit import NOT_NUMBERS, Commit, winning_nodes
from jaxserve.core.engine.routing import RoutingRecorder
from jaxserve.core.engine.structured_output import Masking, SequencePreparer
from jaxserve.core.engine.thread import EngineThread
from jaxserve.core.engine.vision_scheduler import VisionScheduler
from jaxserve.core.kv_store.store import KvStore
from jaxserve.core.loading.model_worker import GenerationWorker
from jaxserve.core.runtime.profiling import span, step_span
from jaxserve.core.runtime.step_runner import Step
from jaxserve.core.scheduling.plan import Plan
from jaxserve.core.scheduling.sequence import Group, Prompt, Sequence
from jaxserve.errors import EngineError, RequestError
from jaxserve.link.messages import CoreEvent, CoreRequest, Failure, Logprobs, ModelCard
from jaxserve.request import Request, SamplingParams, StopPolicy


class GenerationEngine(EngineThread):
    """Runs a generating model's steps. It emits token ids, which its client turns into text."""

    STALL_SECONDS = 600

    def __init__(self, card: ModelCard, worker: GenerationWorker) -> None:
        self.worker, self.runner, self.scheduler = worker, worker.runner, worker.scheduler
        self.speculator, self.adapters = worker.speculator, worker.adapters
        self.is_paused, self.weight_version = False, 0
        self._num_steps = 0
        self._sequences: dict[int, Sequence] = {}  # unfinished, by their requests' ids
        self._running: Step | None = None  # launched, and not yet committed
        self._is_stuck = True  # no step can be planned until the inbox brings something
        self._preparer = SequencePreparer(
            card.text, card.limits.max_num_seqs, self._post, self._accept
        )
        self._masking = Masking(self.scheduler, self._post)
        self._vision = (
            VisionScheduler(self.runner.encoder, self.scheduler) if self.runner.encoder else None
        )
        self._routing = RoutingRecorder(
            self.scheduler.slots, card.limits.num_pages, card.checkpoint.arch.routing_shape
        )
        super().__init__(card, worker.offloader)

    def submit(self, requests: Many[CoreRequest]) -> None:
        sequences = _sequences_of(requests, self.adapters.digests if self.adapters else {})

        def add() -> None:
            self._sequences |= {sequence.request_id: sequence for sequence in sequences}
            self._preparer.add(sequences)

        self._post(add)

    def close(self) -> None:
        super().close()
        if self.worker.kv_store:
            self.worker.kv_store.close()

    def clear_cache(self) -> None:
        self.scheduler.evict_all()

    def update_weights(self, tree: Any, version: int | None) -> int:
        """Replace weights between steps, and return their version: by default, the next number."""
        self.worker.replace_weights(tree)
        if self._vision:
            self._vision.forget()
        self.weight_version = self.weight_version + 1 if version is None else version
        return self.weight_version

    def _probe(self, token_id: int) -> Request:
        return Request([token_id], SamplingParams(temperature=0), StopPolicy(), 1, (0, 0))

    def _accept(self, sequences: list[Sequence], failure: EngineError | None) -> None:
        """Give prepared sequences to the scheduler, or fail them."""
        for sequence in (each for each in sequences if not each.is_finished):
            if failure:
                self._finish(sequence, CoreEvent.FAILED, failure)
            elif not sequence.request.adapter_id or (self.adapters and self.adapters.add(sequence)):
                self.scheduler.add(sequence)
            else:
                self._finish(
                    sequence, CoreEvent.FAILED, RequestError("model", "it was unloaded", 404)
                )

    def _abort(self, request_ids: Many[int]) -> None:
        for request_id in request_ids:
            if sequence := self._sequences.get(request_id):
                self._finish(sequence, None)
            # Always sent, so that a client that stopped reading knows that nothing more comes.
            self._emit(request_id, CoreEvent.ABORTED)

    @property
    def _is_halted(self) -> bool:
        """Whether it is paused or asleep. Requests are then accepted and aborted, but not run."""
        return self.is_paused or self.is_sleeping

    def _turn(self) -> None:
        vision = self._vision
        is_idle = self._is_stuck and not (vision and vision.has_work)
        self._read_inbox(wait=is_idle or self._is_halted)
        if self._is_halted:
            self._is_stuck = False
            return
        self._num_steps, started = self._num_steps + 1, time.monotonic()
        with step_span("step", step_num=self._num_steps):
            self._step()
        self._masking.observe(time.monotonic() - started)
        if self.worker.kv_store:
            with span("offload"):
                self._move_kv(self.worker.kv_store)
        if vision and vision.has_work:
            with span("vision"):
                vision.take_turn(is_alone=self._is_stuck)
            self._is_stuck = False

    def _move_kv(self, store: KvStore) -> None:
        store.save()
        if (num_pages := store.restore(lambda: self._post(lambda: None))) is not None:
            self._output.num_restored_tokens += num_pages * PAGE_TOKENS
            self._is_stuck = False

    def _step(self) -> None:
        """Plan and launch the next step, and then commit the running one.

        The running step is committed sooner only if masks or drafts on the host need its tokens.
        """
        speculator, has_host_drafts = self.speculator, False
        with span("schedule"):
            plan = self.scheduler.plan()
            if plan and self.adapters:
                self.adapters.install(self.scheduler.lora_slots)
            self._emit_plan(plan)
            self._is_stuck = not (plan or self._running or plan.num_preempted)
            if self._vision:
                self._vision.add(plan.unencoded)
            depth = speculator.depth(plan) if speculator else 0
        if speculator and depth:
            if has_host_drafts := not speculator.drafter.IS_ON_DEVICE:
                self._commit_running()
            with span("draft"):
                speculator.add_drafts(plan, depth)
        launched = self._launch(plan) if plan else None
        if speculator:
            speculator.launched(plan)
        self._commit_running()
        self._running = launched
        if has_host_drafts and plan.drafts:  # the next drafts would have to wait for it anyway
            self._commit_running()

    def _launch(self, plan: Plan) -> Step:
        num_tokens = plan.num_tokens
        self._output.step_tokens.append(num_tokens)
        with span("forward", rows=len(plan.decodes) + len(plan.prefills), tokens=num_tokens):
            step = self.runner.launch(plan)
        if self._masking.is_needed(plan):
            self._commit_running()  # masks follow from the newest tokens; the model runs meanwhile
            with span("grammar"):
                if self.speculator:
                    self.speculator.fetch_drafts(plan)
                masks, step.grammar_failures = self._masking.fill(plan)
                self.runner.apply_masks(masks)
        with span("verify" if plan.drafts else "sample"):
            self.runner.verify(step)
        return step

    def _commit_running(self) -> None:
        step, self._running = self._running, None
        if step is None:
            return
        with span("wait"):
            outcome, prompt_logprobs = self.runner.wait(step)
        with span("commit"):
            plan, slots, counts = step.plan, self.scheduler.slots, np.zeros(0, np.int32)
            commit = Commit(slots, step, outcome) if outcome else None
            if step.routing:
                nodes = winning_nodes(plan, outcome) if outcome else counts
                self._routing.record(step, nodes, commit.counts if commit else counts)
            self._commit_prefills(plan, prompt_logprobs)
            if outcome and commit:
                self._output.tokens = commit.tokens(self.weight_version)
                self._output.rounds = commit.rounds()
                for row, failure in commit.ended.items():
                    self._finish(
                        slots.sequences[commit.rows[row]],
                        CoreEvent.FAILED if failure else None,
                        failure,
                    )
                counts = commit.counts[: len(plan.decodes)]
                if self.speculator:
                    self.speculator.committed(plan, outcome.token_ids[: len(counts)], counts)
            self.scheduler.committed(plan, counts)
            self._masking.committed(plan)
        self._send_output()

    def _commit_prefills(self, plan: Plan, logprobs: Logprobs | None) -> None:
        """Emit prompt logprobs, and finish the requests that asked for no tokens."""
        first = 0
        for sequence, start, num_tokens, samples, scored, _ in plan.prefills:
            if logprobs and scored and not sequence.is_finished:
                prompt_logprobs = logprobs.take(slice(first, first + len(scored)))
                if np.isnan(prompt_logprobs.logprob).any():
                    self._finish(sequence, CoreEvent.FAILED, EngineError(NOT_NUMBERS))
                else:
                    self._emit(sequence.request_id, CoreEvent.PROMPT_SCORED, prompt_logprobs)
            first += len(scored)
            is_last = start + num_tokens == sequence.num_prefill_tokens
            if is_last and not samples and not sequence.is_finished:
                self._finish(sequence, CoreEvent.PROMPT_READ)

    def _finish(
        self, sequence: Sequence, event: CoreEvent | None, value: Failure | None = None
    ) -> None:
        """End a sequence and release what it holds.

        With no event, the client learns of the end in another way, such as from its last tokens.
        """
        del self._sequences[sequence.request_id]
        self._output.ended.append(sequence.request_id)
        self.scheduler.finish(sequence)
        self._preparer.finished(sequence)
        if self.adapters:
            self.adapters.finished(sequence)
        if sequence.request.params.return_routed_experts:
            self._emit(sequence.request_id, CoreEvent.ROUTED, self._routing.take(sequence))
        if event:
            self._emit(sequence.request_id, event, value)

    def _emit_plan(self, plan: Plan) -> None:
        self._output.num_preempted += plan.num_preempted
        for sequence in plan.admitted:
            self._emit(
                sequence.request_id,
                CoreEvent.ADMITTED,
                (sequence.num_cached_tokens, time.monotonic()),
            )

    def _occupancy(self) -> tuple[int, int, float]:
        scheduler = self.scheduler
        usage = max(1 - pool.num_free / pool.num_pages for pool in scheduler.pools)
        return len(scheduler.slots.sequences), len(self._sequences) - scheduler.num_running, usage


def _sequences_of(
    requests: Many[CoreRequest], adapter_digests: Mapping[int, bytes]
) -> list[Sequence]:
    """Make a sequence of each core request, all in one group.

    The choices of a prompt share one list of ids, and so get one `Prompt`.
    """
    group, prompts, sequences = Group(), dict[int, Prompt](), []
    for request_id, request in requests:
        if isinstance(request, Request):
            if (key := id(request.prompt_ids)) not in prompts:
                prompts[key] = Prompt(request, adapter_digests.get(request.adapter_id, b""))
            sequences.append(Sequence(request, request_id, group, prompts[key]))
    return sequences
