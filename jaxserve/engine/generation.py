"""The engine that generates: it plans a step, launches it, and commits the step before it."""

import logging
import time
from collections.abc import Sequence as Many
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from jaxserve.config import EngineConfig, Limits
from jaxserve.engine.commit import NOT_NUMBERS, Commit
from jaxserve.engine.thread import EngineThread
from jaxserve.errors import StartError, log_without_text
from jaxserve.loading.draft_source import read_draft_source
from jaxserve.loading.loader import Loaded
from jaxserve.loading.placement import Placement
from jaxserve.messages import Listener, Logprobs, ModelCard, News, Order
from jaxserve.request import Request
from jaxserve.runtime.profiling import span, step_span
from jaxserve.runtime.runner import Step
from jaxserve.runtime.warmup import num_compilations
from jaxserve.scheduling.plan import Plan
from jaxserve.scheduling.sequence import Sequence
from jaxserve.text.grammar_state import GrammarState
from jaxserve.text.settings import read_text_settings
from jaxserve.text.watch import Watch
from jaxserve.weights.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

_GRAMMAR_THREADS = ThreadPoolExecutor(thread_name_prefix="grammar")


class Engine(EngineThread):
    """Loads the model and is warm when constructed. It emits tokens, and its client makes text."""

    STALL_SECONDS = 600

    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        listener: Listener,
        limits: Limits | None = None,
    ) -> None:
        if config.permutation_average:
            raise StartError("--permutation-average applies to decision models only")
        _, folder, arch, vision = checkpoint
        self._text = text = read_text_settings(folder, config, arch.vocab_size)
        if config.compress_reasoning and not (text.chat and text.chat.think_ids):
            raise StartError(
                "--compress-reasoning needs a chat model with <think> and </think> tokens"
            )
        draft = read_draft_source(config, arch, text.tokenizer)
        loaded = Loaded(config, checkpoint, draft, limits, Placement(config))
        loaded.start()
        self.runner, self.scheduler, self.holders = loaded.runner, loaded.scheduler, loaded.holders
        self.speculator, self.replace_weights = loaded.speculator, loaded.replace_weights
        name, self.shape = config.served_model_name or config.model, (arch, vision)
        known = config, name, folder, arch, vision, self.runner.limits, num_compilations()
        template = text.chat.template.source if text.chat else None
        self.card = ModelCard(*known, template=template, text=text)
        self._num_steps = 0
        self._sequences: dict[int, Sequence] = {}  # unfinished, by their requests' ids
        self._running: Step | None = None  # launched, and not yet committed
        super().__init__(listener)

    def submit(self, orders: Many[Order]) -> None:
        sequences = [
            Sequence(request, key) for key, request in orders if isinstance(request, Request)
        ]
        by_id = {sequence.request_id: sequence for sequence in sequences}
        self._post(lambda: self._sequences.update(by_id))  # from now on they can be aborted
        if any(sequence.request.structure.grammar for sequence in sequences):
            _GRAMMAR_THREADS.submit(self._prepare, sequences)
        else:
            self._prepare(sequences)

    def restart(self) -> None:
        self.scheduler.clear_cache()

    def _prepare(self, sequences: list[Sequence]) -> None:
        """Not on the engine's thread."""
        failure = None
        try:
            for sequence in sequences:
                if Watch.is_needed(sequence.request):
                    sequence.watch = Watch(sequence.request, self._text)
        except Exception as error:  # its client has compiled the same grammar
            log_without_text(logger, "Preparing a request failed", error)
            failure = "internal error; the log has the cause"

        def queue() -> None:
            for sequence in (each for each in sequences if not each.is_finished):
                if failure:
                    self._finish(sequence, News.FAILED, failure)
                else:
                    self.scheduler.add(sequence)

        self._inbox.put(queue)

    def _abort(self, request_ids: Many[int]) -> None:
        for request_id in request_ids:
            if sequence := self._sequences.get(request_id):
                self._finish(sequence, None)
            self._tell(request_id, News.ABORTED)  # the last word, for a client that stopped reading

    def _turn(self) -> None:
        scheduler = self.scheduler
        self._read_inbox(wait=not (self._running or scheduler.waiting or scheduler.slots.sequences))
        self._num_steps += 1
        with step_span("step", step_num=self._num_steps):
            self._step()

    def _step(self) -> None:
        """Launch a step before waiting for the running one, as far as can be without its tokens."""
        speculator, has_host_drafts = self.speculator, False
        with span("schedule"):
            plan = self.scheduler.plan()
            self._report_plan(plan)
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
        self._report.step_tokens.append(num_tokens)
        with span("forward", rows=len(plan.decodes) + len(plan.prefills), tokens=num_tokens):
            step = self.runner.launch(plan)
        if states := self._grammar_states(plan):
            self._commit_running()  # masks follow from the newest tokens; the model runs meanwhile
            with span("grammar"):
                if self.speculator:
                    self.speculator.fetch_drafts(plan)
                is_over = self.scheduler.slots.is_finished[plan.sampling].tolist()
                self.runner.fill_masks(step, {r: s for r, s in states.items() if not is_over[r]})
        with span("verify" if plan.drafts else "sample"):
            self.runner.verify(step)
        return step

    def _grammar_states(self, plan: Plan) -> dict[int, GrammarState]:
        """Of the rows that need masks, by their index among those that sample."""
        watches = self.scheduler.slots.watches
        rows = enumerate(plan.sampling.tolist() if watches else ())
        states = {row: watches[slot].state for row, slot in rows if slot in watches}
        return {row: state for row, state in states.items() if state.needs_masks}

    def _commit_running(self) -> None:
        step, self._running = self._running, None
        if step is None:
            return
        with span("wait"):
            outcome, prompt_logprobs = self.runner.wait(step)
        with span("commit"):
            plan, slots, counts = step.plan, self.scheduler.slots, np.zeros(0, np.int32)
            self._commit_prefills(plan, prompt_logprobs)
            if outcome:
                commit = Commit(slots, step, outcome)
                self._report.tokens, self._report.rounds = commit.tokens(), commit.rounds()
                for row, failure in commit.ended.items():
                    self._finish(
                        slots.sequences[commit.rows[row]], News.FAILED if failure else None, failure
                    )
                counts = commit.counts[: len(plan.decodes)]
                if self.speculator:
                    self.speculator.committed(plan, outcome.token_ids[: len(counts)], counts)
            self.scheduler.committed(plan, counts)
        self._send_report()

    def _commit_prefills(self, plan: Plan, logprobs: Logprobs | None) -> None:
        first = 0
        for sequence, start, num_tokens, samples, scored, _ in plan.prefills:
            own = logprobs.take(slice(first, first + len(scored))) if logprobs and scored else None
            first += len(scored)
            if own and not sequence.is_finished:
                if np.isnan(own.logprob).any():
                    self._finish(sequence, News.FAILED, NOT_NUMBERS)
                else:
                    self._tell(sequence.request_id, News.PROMPT_SCORED, own)
            is_last = start + num_tokens == sequence.num_prefill_tokens
            if is_last and not samples and not sequence.is_finished:
                self._finish(sequence, News.PROMPT_READ)

    def _finish(self, sequence: Sequence, news: News | None, value: str | None = None) -> None:
        """With no news, something else tells the client, such as its last tokens."""
        del self._sequences[sequence.request_id]
        self.scheduler.finish(sequence)
        if news:
            self._tell(sequence.request_id, news, value)

    def _report_plan(self, plan: Plan) -> None:
        self._report.num_preempted += plan.num_preempted
        for each in plan.admitted:
            self._tell(each.request_id, News.ADMITTED, (each.num_cached_tokens, time.monotonic()))

    def _load(self) -> tuple[int, int, float]:
        scheduler, pool = self.scheduler, self.scheduler.pool
        usage = 1 - pool.num_free / pool.num_pages
        return len(scheduler.slots.sequences), len(scheduler.waiting), usage
