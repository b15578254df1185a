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
    """A token's logprob at one position, and its rank there, from 1."""

    logprob: float
    rank: int
    decoded_token: str


@dataclass(frozen=True)
class CompletionOutput:
    """One of the `n` choices for a prompt.

    `logprobs` has a dict for each token, from token id to `Logprob`. It and `cumulative_logprob`
    are None unless `SamplingParams.logprobs` is set.
    """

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
    """The result for one prompt or conversation, with its choices in `outputs`.

    `prompt_logprobs` starts with None, since nothing predicts the first token.
    """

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
    """The result for one input of `LLM.embed` or `LLM.score`."""

    outputs: T
    prompt_token_ids: list[int]
    finished: bool = True


class Outputs:
    """Renders one reply's updates as `RequestOutput`s, whole or piece by piece."""

    def __init__(
        self, prompt: Any, reply: ChatReply | CompletionReply, tokenizer: Tokenizer
    ) -> None:
        self._prompt, self._reply, self._tokenizer = prompt, reply, tokenizer
        self._base: RequestOutput | None = None
        self._cumulative_logprobs: dict[int, float] = defaultdict(float)  # by choice
        self._num_unfinished = reply.num_choices

    def of(self, updates: Sequence[Update]) -> RequestOutput:
        """The output for these updates, each of which is of a different choice."""
        self._base = self._base or self._prompt_output(updates[0])
        outputs = [*map(self._choice, updates)]
        self._num_unfinished -= sum(update.finish is not None for update in updates)
        has_compression_fields = isinstance(self._reply, ChatReply) and not self._num_unfinished
        fields = cast(ChatReply, self._reply).compression_fields if has_compression_fields else {}
        return replace(
            self._base,
            outputs=outputs,
            reasoning_compression=fields.get("reasoning_compression"),
            finished=not self._num_unfinished,
        )

    def _prompt_output(self, first: Update) -> RequestOutput:
        prompt, ids = self._prompt, first.request.prompt_ids
        has_logprobs = first.request.params.prompt_logprobs is not None
        return RequestOutput(
            request_id=self._reply.id,
            prompt=prompt if isinstance(prompt, str) else self._tokenizer.decode(ids),
            prompt_token_ids=list(ids),
            prompt_logprobs=[None, *map(self._logprobs_by_id, first.prompt_logprobs)]
            if has_logprobs
            else None,
            outputs=[],
            num_cached_tokens=first.num_cached_tokens,
            reasoning_compression=None,
        )

    def _choice(self, update: Update) -> CompletionOutput:
        reply, index, finish = self._reply, update.request.index, update.finish
        message = MessageParts(
            reply.events(update) if isinstance(reply, ChatReply) else [Text(reply.text(update))]
        )
        has_logprobs = update.request.params.logprobs is not None
        self._cumulative_logprobs[index] += sum(update.logprobs.values)
        is_whole = update.is_first and finish
        return CompletionOutput(
            index=index,
            text=message.content,
            token_ids=list(update.token_ids),
            cumulative_logprob=self._cumulative_logprobs[index] if has_logprobs else None,
            logprobs=list(map(self._logprobs_by_id, update.logprobs)) if has_logprobs else None,
            finish_reason=message.finish_reason or (finish.finish_reason if finish else None),
            stop_reason=finish.stop_reason if finish else None,
            reasoning_content=message.reasoning or None,
            tool_calls=[
                call if is_whole else {"index": number, **call}
                for number, call in message.calls.items()
            ],
        )

    def _logprobs_by_id(self, token: TokenLogprob) -> dict[int, Logprob]:
        entries = [(token.token_id, token.logprob, token.rank)]
        entries += [(*pair, rank) for rank, pair in enumerate(token.top, 1)]
        text = self._tokenizer.token_text
        return {i: Logprob(logprob, rank, text(i)) for i, logprob, rank in entries}
