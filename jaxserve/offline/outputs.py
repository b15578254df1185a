"""What `LLM` returns, under the names that vLLM gives them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from jaxserve.api.chat import ChatReply, Said
from jaxserve.api.completions import CompletionReply
from jaxserve.request import TokenScore, Update
from jaxserve.tasks.chat import Text
from jaxserve.text.tokenizer import Tokenizer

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
    finish_reason: str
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


def request_output(
    prompt: Any, updates: Sequence[Update], reply: ChatReply | CompletionReply, tokenizer: Tokenizer
) -> RequestOutput:
    """`updates` are the reply's choices."""

    def ranked(score: TokenScore) -> dict[int, Logprob]:
        entries = [(score.token_id, score.logprob, score.rank)]
        entries += [(*pair, rank) for rank, pair in enumerate(score.top, 1)]
        return {i: Logprob(logprob, rank, tokenizer.token_text(i)) for i, logprob, rank in entries}

    first, outputs = updates[0], []
    is_scored = first.request.params.logprobs is not None
    for update in updates:
        assert update.finish
        said = Said(
            reply.events(update) if isinstance(reply, ChatReply) else [Text(reply.text(update))]
        )
        output = CompletionOutput(
            index=update.request.index,
            text=said.content,
            token_ids=list(update.token_ids),
            cumulative_logprob=sum(score.logprob for score in update.scores) if is_scored else None,
            logprobs=list(map(ranked, update.scores)) if is_scored else None,
            finish_reason=said.finish_reason or update.finish.finish_reason,
            stop_reason=update.finish.stop_reason,
            reasoning_content=said.reasoning or None,
            tool_calls=[*said.calls.values()],
        )
        outputs.append(output)
    prompt_ids, scores_prompt = first.request.prompt_ids, first.request.params.prompt_logprobs
    return RequestOutput(
        request_id=reply.id,
        prompt=prompt if isinstance(prompt, str) else tokenizer.decode(prompt_ids),
        prompt_token_ids=list(prompt_ids),
        prompt_logprobs=None
        if scores_prompt is None
        else [None, *map(ranked, first.prompt_scores)],
        outputs=outputs,
        num_cached_tokens=first.num_cached_tokens,
        reasoning_compression=reply.report.get("reasoning_compression")
        if isinstance(reply, ChatReply)
        else None,
    )
