"""The engine that generates: it plans a step, launches it, and commits the step before it."""

import functools
import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from jaxserve.config import EngineConfig, Limits
from jaxserve.engine.thread import EngineThread
from jaxserve.errors import EngineError, StartError, log_without_text
from jaxserve.loading.draft_source import read_draft_source
from jaxserve.loading.loader import Loaded
from jaxserve.loading.placement import Placement
from jaxserve.metrics import Metrics, RequestClock
from jaxserve.request import Request, StopCause, TokenScore, Update
from jaxserve.runtime.profiling import span, step_span
from jaxserve.runtime.runner import RowResult, Step
from jaxserve.scheduling.scheduler import Plan, Row
from jaxserve.scheduling.sequence import Sequence
from jaxserve.text.guide import Guide
from jaxserve.text.settings import read_text_settings
from jaxserve.text.transcript import Transcript
from jaxserve.weights.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

# Called on the engine's thread, so it must be quick. An error or a finish is a request's last word.
Listener = Callable[[Update | EngineError], None]


@dataclass
class _Entry:
    """What the engine keeps for a request beside the scheduler's sequence."""

    sequence: Sequence
    listener: Listener
    transcript: Transcript
    clock: RequestClock
    prompt_scores: list[TokenScore] = field(default_factory=list)


class Engine(EngineThread):
    """Loads the model and is warm when constructed. Any thread may submit and abort."""

    STALL_SECONDS = 600

    def __init__(
        self, config: EngineConfig, checkpoint: Checkpoint, limits: Limits | None = None
    ) -> None:
        if config.permutation_average:
            raise StartError("--permutation-average applies to decision models only")
        self.config = config
        self.model_name = config.served_model_name or config.model
        self.arch, self.vision = self.shape = checkpoint.arch, checkpoint.vision
        self.text = read_text_settings(checkpoint.folder, config, self.arch.vocab_size)
        self.tokenizer = self.text.tokenizer
        if config.compress_reasoning and not (self.text.chat and self.text.chat.think_ids):
            raise StartError(
                "--compress-reasoning needs a chat model with <think> and </think> tokens"
            )
        draft = read_draft_source(config, self.arch, self.tokenizer)
        loaded = Loaded(config, checkpoint, draft, limits, Placement(config))
        loaded.start()
        self.runner, self.scheduler, self.holders = loaded.runner, loaded.scheduler, loaded.holders
        self.speculator, self.limits = loaded.speculator, loaded.runner.limits
        self.replace_weights = loaded.replace_weights
        self._num_steps = 0
        self._replies: dict[Request, _Entry] = {}
        self._running: Step | None = None  # launched, and not yet committed
        super().__init__(Metrics(self.model_name, self.limits, config.enable_prefix_caching))

    def submit(self, requests: Iterable[Request], listener: Listener) -> None:
        """Queue the requests together, so that they can share a step and a prefix."""
        replies = [
            _Entry(
                Sequence(request),
                listener,
                Transcript(self.tokenizer, request),
                RequestClock(self.metrics, request),
            )
            for request in requests
        ]
        self._post(functools.partial(self._add, replies))

    def abort(self, requests: Iterable[Request]) -> None:
        """Drop the requests wherever they are. Those that have finished are passed over."""
        self._inbox.put(functools.partial(self._abort, list(requests)))

    def restart(self) -> None:
        self.scheduler.clear_cache()

    def _fail_all(self, reason: EngineError) -> None:
        for reply in list(self._replies.values()):
            reply.listener(reason)

    def _turn(self) -> None:
        self._read_inbox(wait=self._running is None and not self._replies)
        self._num_steps += 1
        with step_span("step", step_num=self._num_steps):
            self._step()

    def _step(self) -> None:
        """Launch a step before waiting for the running one, as far as can be without its tokens."""
        with span("schedule"):
            plan = self.scheduler.plan()
            depth = self.speculator.depth(plan) if self.speculator else 0
        if self.speculator and depth:
            self._land()
            with span("draft"):
                self.speculator.add_drafts(plan, depth)
        self._report_plan(plan)
        launched = self._launch(plan) if plan.rows else None
        if self.speculator:
            self.speculator.launched(plan)
        self._land()
        self._running = launched
        if plan.has_drafts:
            self._land()
        self._report_load()

    def _launch(self, plan: Plan) -> Step:
        with span("forward", rows=len(plan.rows), tokens=plan.num_tokens):
            step = self.runner.launch(plan)
        if guides := self._guides(plan):
            self._land()  # masks follow from the newest tokens; the model runs meanwhile
            with span("grammar"):
                self.runner.fill_masks(step, guides)
        with span("verify" if plan.has_drafts else "sample"):
            self.runner.verify(step)
        return step

    def _guides(self, plan: Plan) -> dict[Sequence, Guide]:
        replies = (self._replies.get(row.sequence.request) for row in plan.rows if row.samples)
        return {
            r.sequence: r.transcript.guide for r in replies if r and r.transcript.guide.needs_masks
        }

    def _land(self) -> None:
        step, self._running = self._running, None
        if step is None:
            return
        with span("wait"):
            results = self.runner.land(step)
        with span("commit"):
            for row, result in zip(step.plan.rows, results, strict=True):
                if not row.sequence.is_finished:
                    self._commit(row, result, step.grammar_failures.get(row.sequence))
                self.scheduler.landed(row)
            if self.speculator:
                self.speculator.landed(step.plan)

    def _add(self, replies: list[_Entry]) -> None:
        for reply in replies:
            self._replies[reply.sequence.request] = reply
            self.scheduler.add(reply.sequence)

    def _abort(self, requests: list[Request]) -> None:
        for request in requests:
            if request in self._replies:
                self._retire(self._replies[request], "abort")

    def _commit(self, row: Row, result: RowResult, grammar_failure: str | None) -> None:
        """The one place where tokens join a reply."""
        sequence = row.sequence
        reply = self._replies[sequence.request]
        reply.prompt_scores += result.prompt_scores
        if row.start + row.num_tokens < sequence.num_prefill_tokens:
            return
        is_first = sequence.num_output_tokens == 0
        prompt_scores = reply.prompt_scores if is_first else []
        if result.cause is StopCause.FAULT and grammar_failure:
            self._fail(reply, f"the grammar failed: {grammar_failure}")
            return
        if result.cause is StopCause.FAULT or (prompt_scores and _has_nan(prompt_scores)):
            self._fail(reply, "the model's logits are not numbers; check its weights")
            return
        if _passes_a_terminal(sequence, result):
            logger.error("The verifier kept tokens after a stop")
            self._fail(reply, "the verifier kept tokens after a stop, which is a bug in jaxserve")
            return
        try:
            update = reply.transcript.read(result.token_ids, result.cause)
        except Exception as error:
            log_without_text(logger, "Reading a reply failed", error)
            self._fail(reply, "internal error; the log has the cause")
            return
        num_kept = len(update.token_ids)
        sequence.token_ids += update.token_ids
        reply.clock.produced(num_kept)
        if row.chains:
            self.metrics.count_round(
                num_drafts=len(row.chains[0].token_ids),
                num_verified=row.num_tokens - 1,
                num_accepted=num_kept - 1,
                is_hedged=len(row.chains) > 1,
                hedge_won=result.winner > 0 and num_kept > result.num_lead_tokens,
            )
        if update.finish:
            self._retire(reply, update.finish.finish_reason)
        if is_first or result.scores:
            update = replace(
                update,
                scores=result.scores[:num_kept],
                is_first=is_first,
                num_cached_tokens=sequence.num_cached_tokens or 0,
                prompt_scores=prompt_scores,
            )
        reply.listener(update)

    def _fail(self, reply: _Entry, message: str) -> None:
        self._retire(reply, "error")
        reply.listener(EngineError(message))

    def _retire(self, reply: _Entry, reason: str) -> None:
        del self._replies[reply.sequence.request]
        self.scheduler.finish(reply.sequence)
        reply.clock.ended(reason)

    def _report_plan(self, plan: Plan) -> None:
        self.metrics.preemptions.inc(plan.num_preempted)
        if plan.rows:
            self.metrics.iteration_tokens.observe(plan.num_tokens)
        for row in plan.admitted:
            self._replies[row.sequence.request].clock.admitted(row.start)

    def _report_load(self) -> None:
        metrics, scheduler = self.metrics, self.scheduler
        metrics.running.set(len(scheduler.running))
        metrics.waiting.set(len(scheduler.waiting))
        metrics.kv_usage.set(1 - scheduler.pool.num_free / scheduler.pool.num_pages)


def _has_nan(scores: list[TokenScore]) -> bool:
    return any(math.isnan(score.logprob) for score in scores)


def _passes_a_terminal(sequence: Sequence, result: RowResult) -> bool:
    """Cutting here would hide the fault, and leave the device's state ahead of the reply."""
    request = sequence.request
    is_too_long = sequence.num_output_tokens + len(result.token_ids) > request.max_tokens
    return is_too_long or any(map(request.stops.is_stop, result.token_ids[:-1]))
