"""The client of a model that generates: from each step's tokens to each request's updates."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxserve.config import MAX_LOGPROBS
from jaxserve.errors import INTERNAL, EngineError, log_without_text
from jaxserve.frontend.client.base import Client
from jaxserve.frontend.metrics import RequestClock
from jaxserve.link.messages import CoreEvent, CoreLink, CoreOutput, Failure, Logprobs, Tokens
from jaxserve.request import NO_LOGPROBS, Request, StopCause, TokenLogprobs, Update
from jaxserve.text.output_processor import OutputProcessor
from jaxserve.text.settings import TextSettings

logger = logging.getLogger(__name__)

# It must be quick. An error or a finish is a request's last word.
Listener = Callable[[Update | Failure], None]
_CAUSES = tuple(StopCause)


@dataclass(slots=True)
class _Entry:
    request: Request
    listener: Listener
    processor: OutputProcessor
    clock: RequestClock
    is_first: bool = True
    has_failed: bool = False  # here, while the core may still have tokens on their way
    num_cached_tokens: int = 0
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    num_scored: int = 0


class GenerationClient(Client[_Entry]):
    def __init__(self, core: CoreLink, text: TextSettings) -> None:
        self.text, self.tokenizer = text, text.tokenizer
        super().__init__(core)

    def submit(self, requests: Sequence[Request], listener: Listener) -> list[int]:
        """Queue the requests together -> their ids."""
        entries = [
            _Entry(
                each,
                listener,
                OutputProcessor(self.tokenizer, each),
                RequestClock(self.metrics, each),
            )
            for each in requests
        ]
        return self._submit(entries, requests)

    def abort(self, request_ids: Iterable[int]) -> None:
        """Those that have finished are passed over."""
        if unfinished := [each for each in request_ids if each in self._entries]:
            self.core.abort(unfinished)

    def _read(self, output: CoreOutput) -> None:
        for request_id, event, value in output.event:
            if entry := self._entries.get(request_id):
                self._read_event(request_id, entry, event, value, output.time)
        if output.tokens:
            self._read_tokens(output.tokens, output.time)

    def _read_event(
        self, request_id: int, entry: _Entry, event: CoreEvent, value: Any, now: float
    ) -> None:
        if event is CoreEvent.ADMITTED:
            entry.num_cached_tokens = value[0]
            entry.clock.admitted(*value)
        elif event is CoreEvent.PROMPT_SCORED:
            request, first = entry.request, 1 + entry.num_scored
            token_ids = request.prompt_ids[first : first + len(value.rank)]
            entry.prompt_logprobs.append(
                _scores(token_ids, _lines(value), request.params.prompt_logprobs)
            )
            entry.num_scored += len(token_ids)
        elif event is CoreEvent.PROMPT_READ:
            self._update(request_id, entry, [], StopCause.NONE, NO_LOGPROBS, now)
        else:
            del self._entries[request_id]
            if not entry.has_failed:
                entry.clock.ended("abort" if event is CoreEvent.ABORTED else "error")
                if event is CoreEvent.FAILED:
                    entry.listener(value)

    def _read_tokens(self, tokens: Tokens, now: float) -> None:
        lines, entries = _lines(tokens.logprobs) if tokens.logprobs else None, self._entries
        self.metrics.generation_tokens.inc(sum(tokens.counts))
        for request_id, ids, count, cause in zip(*tokens[:4], strict=True):
            if count and (entry := entries.get(request_id)):  # none is left if the core has stopped
                token_ids, num_top = ids[:count], entry.request.params.logprobs
                scores = NO_LOGPROBS
                if num_top is not None and lines is not None:
                    scores, lines = _scores(token_ids, lines, num_top), lines[count:]
                self._update(request_id, entry, token_ids, _CAUSES[cause], scores, now)

    def _update(
        self,
        request_id: int,
        entry: _Entry,
        token_ids: list[int],
        cause: StopCause,
        scores: TokenLogprobs,
        now: float,
    ) -> None:
        if entry.has_failed:
            return
        try:
            update = entry.processor.read(token_ids, cause)
        except Exception as error:
            log_without_text(logger, "Reading a reply failed", error)
            entry.has_failed = True
            entry.clock.ended("error")
            entry.listener(EngineError(INTERNAL))
            self.core.abort([request_id])
            return
        entry.clock.produced(len(token_ids), now)
        if update.finish:
            self._entries.pop(request_id, None)
            entry.clock.ended(update.finish.finish_reason)
        if entry.is_first:
            cached, prompt = entry.num_cached_tokens, TokenLogprobs.joined(entry.prompt_logprobs)
            entry.is_first, entry.prompt_logprobs = False, []
            update = replace(
                update, is_first=True, num_cached_tokens=cached, prompt_logprobs=prompt
            )
        entry.listener(replace(update, logprobs=scores) if scores is not NO_LOGPROBS else update)

    def _fail(self, entry: _Entry, error: EngineError) -> None:
        entry.listener(error)


def _lines(logprobs: Logprobs) -> np.ndarray:
    """As `TokenLogprobs` has them, with all of the likeliest, and without the tokens' own ids."""
    lines = np.empty((len(logprobs.rank), 3 + 2 * MAX_LOGPROBS), np.int32)
    real = lines.view(np.float32)
    real[:, 1], real[:, 4::2] = logprobs.logprob, logprobs.top_logprobs
    lines[:, 2], lines[:, 3::2] = logprobs.rank, logprobs.top_ids
    return lines


def _scores(token_ids: Sequence[int], lines: np.ndarray, num_top: int | None) -> TokenLogprobs:
    """From the first of `lines`."""
    own = lines[: len(token_ids), : 3 + 2 * (num_top or 0)].copy()
    own[:, 0] = token_ids
    return TokenLogprobs(own)
