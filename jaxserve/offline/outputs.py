"""What `LLM` returns, under the names that vLLM gives them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar, cast

import numpy as np

from jaxserve.frontend.protocols.openai.chat import ChatReply, MessageParts
from jaxserve.frontend.protocols.openai.completions import CompletionReply
from jaxserve.frontend.tasks.chat import Text
from jaxserve.request import TokenLogprob, TokenLogprobs, Update
from jaxserve.text.tokenizer.tokenizer import Tokenizer

T = TypeVar("T")


@dataclass(frozen=True)
class Logprob:
    """A token's logprob at one position, and its rank there, from 1."""

    logprob: float
    rank: int
    decoded_token: str


@dataclass(frozen=True, eq=False)
class FlatLogprobs:
    """Logprobs as arrays, with no object for each token.

    A position's entries lie from its start index to its end index: first its own token's, and then
    those of the likeliest tokens. So with `logprobs=0`, each array has one entry for each token.
    """

    token_ids: np.ndarray  # i32[entries]
    logprobs: np.ndarray  # f32[entries]
    ranks: np.ndarray  # i32[entries]
    start_indices: np.ndarray  # i32[positions]
    end_indices: np.ndarray  # i32[positions]

    @classmethod
    def of(cls, logprobs: TokenLogprobs, num_unscored: int) -> "FlatLogprobs":
        """The first `num_unscored` positions come before those of `logprobs`, and are empty."""
        lines = logprobs.lines
        pairs = np.delete(lines, np.s_[2 : TokenLogprobs.FIRST_TOP], axis=1)
        width = pairs.shape[1] // 2
        ranks = np.tile(np.arange(width, dtype=np.int32), (len(lines), 1))
        ranks[:, 0] = lines[:, 2]
        edges = np.arange(-num_unscored, len(lines) + 1, dtype=np.int32).clip(0) * width
        token_ids, values = pairs[:, ::2].flatten(), pairs[:, 1::2].flatten().view(np.float32)
        return cls(token_ids, values, ranks.ravel(), edges[:-1], edges[1:])

    def __len__(self) -> int:
        return len(self.start_indices)


@dataclass(frozen=True)
class CompletionOutput:
    """One of the `n` choices for a prompt.

    `logprobs` has a dict for each token, from token id to `Logprob`, unless it is flat. It,
    `cumulative_logprob` and `forced` are None unless `SamplingParams.logprobs` is set.
    """

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | FlatLogprobs | None
    finish_reason: str | None  # None in a stream, until its last piece
    stop_reason: int | str | None
    reasoning_content: str | None
    tool_calls: list[dict[str, Any]]
    forced: list[bool] | None  # whether each token was the only one allowed
    weight_versions: list[int]  # of the weights that chose each token
    # i16[tokens, layers, K], for the prompt and all but the last of the reply
    routed_experts: np.ndarray | None = field(compare=False)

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
    prompt_logprobs: list[dict[int, Logprob] | None] | FlatLogprobs | None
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
            prompt_logprobs=self._logprobs(first, first.prompt_logprobs, num_unscored=1)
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
            logprobs=self._logprobs(update, update.logprobs) if has_logprobs else None,
            finish_reason=message.finish_reason or (finish.finish_reason if finish else None),
            stop_reason=finish.stop_reason if finish else None,
            reasoning_content=message.reasoning or None,
            tool_calls=[
                call if is_whole else {"index": number, **call}
                for number, call in message.calls.items()
            ],
            forced=update.logprobs.forced if has_logprobs else None,
            weight_versions=list(update.weight_versions),
            routed_experts=update.routed_experts,
        )

    def _logprobs(self, update: Update, logprobs: TokenLogprobs, num_unscored: int = 0) -> Any:
        if update.request.params.flat_logprobs:
            return FlatLogprobs.of(logprobs, num_unscored)
        return [*[None] * num_unscored, *map(self._logprobs_by_id, logprobs)]

    def _logprobs_by_id(self, token: TokenLogprob) -> dict[int, Logprob]:
        entries = [(token.token_id, token.logprob, token.rank)]
        entries += [(*pair, rank) for rank, pair in enumerate(token.top, 1)]
        text = self._tokenizer.token_text
        return {i: Logprob(logprob, rank, text(i)) for i, logprob, rank in entries}
