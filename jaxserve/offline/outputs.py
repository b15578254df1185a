"""What `LLM` returns, under the names that vLLM gives them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar, cast

from jaxserve.frontend.protocols.openai.chat import ChatReply, MessageParts
from jaxserve.frontend.protocols.openai.completions import CompletionReply
from jaxserve.frontend.tasks.chat import Text
from jaxserve.request import TokenLogprob, Update
from jaxserve.text.tokenizer.tokenizer import Tokenizer

T = TypeVar("T")


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None  # None in a stream, until its last piece
    stop_reason: int | str | None
    reasoning_content: str | None
    tool_calls: list[dict[str, Any]]

    @property
    def reasoning(self) -> str | None:
        return self.reasoning_content


@dataclass(frozen=True)
class RequestOutput:
    request_id: str
    prompt: str
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    reasoning_compression: dict[str, Any] | None
    finished: bool = True


@dataclass(frozen=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(frozen=True)
class ScoringOutput:
    score: float


@dataclass(frozen=True)
class PoolingRequestOutput(Generic[T]):
    outputs: T
    prompt_token_ids: list[int]
    finished: bool = True


class Outputs:
    """Words one reply: whole, or piece by piece."""

    def __init__(
        self, prompt: Any, reply: ChatReply | CompletionReply, tokenizer: Tokenizer
    ) -> None:
        self._prompt, self._reply, self._tokenizer = prompt, reply, tokenizer
        self._opening: RequestOutput | None = None
        self._totals: dict[int, float] = defaultdict(float)  # of each choice's logprobs
        self._num_unfinished = reply.num_choices

    def of(self, updates: Sequence[Update]) -> RequestOutput:
        """Each update is of another choice."""
        self._opening = self._opening or self._open(updates[0])
        outputs = [*map(self._choice, updates)]
        self._num_unfinished -= sum(update.finish is not None for update in updates)
        is_reported = isinstance(self._reply, ChatReply) and not self._num_unfinished
        report = cast(ChatReply, self._reply).report if is_reported else {}
        return replace(
            self._opening,
            outputs=outputs,
            reasoning_compression=report.get("reasoning_compression"),
            finished=not self._num_unfinished,
        )

    def _open(self, first: Update) -> RequestOutput:
        prompt, ids = self._prompt, first.request.prompt_ids
        is_scored = first.request.params.prompt_logprobs is not None
        return RequestOutput(
            request_id=self._reply.id,
            prompt=prompt if isinstance(prompt, str) else self._tokenizer.decode(ids),
            prompt_token_ids=list(ids),
            prompt_logprobs=[None, *map(self._ranked, first.prompt_logprobs)]
            if is_scored
            else None,
            outputs=[],
            num_cached_tokens=first.num_cached_tokens,
            reasoning_compression=None,
        )

    def _choice(self, update: Update) -> CompletionOutput:
        reply, index, finish = self._reply, update.request.index, update.finish
        said = MessageParts(
            reply.events(update) if isinstance(reply, ChatReply) else [Text(reply.text(update))]
        )
        is_scored = update.request.params.logprobs is not None
        self._totals[index] += sum(update.logprobs.values)
        is_whole = update.is_first and finish
        return CompletionOutput(
            index=index,
            text=said.content,
            token_ids=list(update.token_ids),
            cumulative_logprob=self._totals[index] if is_scored else None,
            logprobs=list(map(self._ranked, update.logprobs)) if is_scored else None,
            finish_reason=said.finish_reason or (finish.finish_reason if finish else None),
            stop_reason=finish.stop_reason if finish else None,
            reasoning_content=said.reasoning or None,
            tool_calls=[
                call if is_whole else {"index": number, **call}
                for number, call in said.calls.items()
            ],
        )

    def _ranked(self, score: TokenLogprob) -> dict[int, Logprob]:
        entries = [(score.token_id, score.logprob, score.rank)]
        entries += [(*pair, rank) for rank, pair in enumerate(score.top, 1)]
        text = self._tokenizer.token_text
        return {i: Logprob(logprob, rank, text(i)) for i, logprob, rank in entries}
