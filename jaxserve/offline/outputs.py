"""What `LLM` returns, under the names that vLLM gives them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxserve.request import TokenScore, Update
from jaxserve.text.tokenizer import Tokenizer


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


def request_output(
    prompt: Any, updates: Sequence[Update], reply: dict[str, Any], tokenizer: Tokenizer
) -> RequestOutput:
    """`reply` is what the server would answer, and `updates` are its choices."""

    def ranked(score: TokenScore) -> dict[int, Logprob]:
        entries = [(score.token_id, score.logprob, score.rank)]
        entries += [(*pair, rank) for rank, pair in enumerate(score.top, 1)]
        return {i: Logprob(logprob, rank, tokenizer.token_text(i)) for i, logprob, rank in entries}

    first, outputs = updates[0], []
    is_scored = first.request.params.logprobs is not None
    for update, choice in zip(updates, reply["choices"], strict=True):
        message = choice.get("message", {})
        output = CompletionOutput(
            index=choice["index"],
            text=choice.get("text") or message.get("content") or "",
            token_ids=list(update.token_ids),
            cumulative_logprob=sum(score.logprob for score in update.scores) if is_scored else None,
            logprobs=list(map(ranked, update.scores)) if is_scored else None,
            finish_reason=choice["finish_reason"],
            stop_reason=choice["stop_reason"],
            reasoning_content=message.get("reasoning_content"),
            tool_calls=message.get("tool_calls", []),
        )
        outputs.append(output)
    prompt_ids, scores_prompt = first.request.prompt_ids, first.request.params.prompt_logprobs
    return RequestOutput(
        request_id=reply["id"],
        prompt=prompt if isinstance(prompt, str) else tokenizer.decode(prompt_ids),
        prompt_token_ids=list(prompt_ids),
        prompt_logprobs=None
        if scores_prompt is None
        else [None, *map(ranked, first.prompt_scores)],
        outputs=outputs,
        num_cached_tokens=first.num_cached_tokens,
        reasoning_compression=reply.get("reasoning_compression"),
    )
