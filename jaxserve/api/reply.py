"""What completions and chat replies share: the envelope, usage, streaming and collecting."""

import abc
import asyncio
import contextlib
import itertools
import logging
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

from jaxserve.api.json_pieces import listed
from jaxserve.api.schemas import GenerationBody, StreamOptions
from jaxserve.errors import INTERNAL, DecisionError, EngineError, RequestError, log_without_text
from jaxserve.request import Request, TokenScore, Update
from jaxserve.tasks.generation import Generator, collect

logger = logging.getLogger(__name__)

Json = dict[str, Any]
MAX_PROMPT_LOGPROBS = 2**21
SMALL_TOKENS = 256  # a reply of no more is worded on the event loop
TOKEN_BYTES = 40  # of an id in a list
ID_RUN = 4096


def as_failure(error: Exception) -> RequestError | EngineError:
    """What a client may be told."""
    if isinstance(error, RequestError | EngineError):
        return error
    log_without_text(logger, "A request failed", error)
    return EngineError(INTERNAL)


def error_body(error: RequestError | EngineError, *, is_decision: bool = False) -> Json:
    if is_decision:
        return {"detail": error.detail if isinstance(error, DecisionError) else str(error)}
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    param = error.param if isinstance(error, RequestError) else None
    return {"error": {"message": str(error), "type": kind, "param": param, "code": error.status}}


class Reply(abc.ABC):
    """An accepted request, not yet started. It knows no HTTP: use `chunks` or `whole`, once."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(
        self, generator: Generator, body: GenerationBody, requests: Sequence[Request]
    ) -> None:
        self.is_streamed = body.stream
        self.has_pauses = False
        self.num_choices = len(requests)
        self.on_generated: Callable[[], None] | None = None  # when a stream needs no more tokens
        if (num_top := requests[0].params.prompt_logprobs) is not None:
            count = (1 + num_top) * sum(len(request.prompt_ids) for request in requests)
            if count > MAX_PROMPT_LOGPROBS:
                limit = f"the limit is {MAX_PROMPT_LOGPROBS:,}"
                raise RequestError(None, f"its choices ask for {count:,} prompt logprobs; {limit}")
        self._generator = generator
        self._tokenizer = generator.engine.text.tokenizer
        self._body = body
        self._requests = requests
        self._envelope = {
            "id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": generator.engine.model_name,
        }
        first_choices = requests[:: requests[0].params.n]  # a prompt counts once, whatever n is
        self._num_prompt_tokens = sum(len(request.prompt_ids) for request in first_choices)
        self.num_bytes = TOKEN_BYTES * self._num_prompt_tokens
        self.num_bytes += sum(placed.picture.frames.nbytes for placed in requests[0].pictures)
        self._has_long_prompt = self._num_prompt_tokens > SMALL_TOKENS and (
            body.return_token_ids
            or body.prompt_logprobs is not None
            or getattr(body, "echo", False)
        )
        self._num_cached_tokens = self._num_completion_tokens = self._num_reasoning_tokens = 0

    async def whole(self) -> Json:
        """Its long lists are lazy, for a `json_pieces.Writer`."""
        updates = await self.collected()
        if (
            not self._has_long_prompt
            and sum(len(each.token_ids) for each in updates) <= SMALL_TOKENS
        ):
            return self.worded(updates)
        return await asyncio.to_thread(self.worded, updates)  # so that streams go on meanwhile

    async def collected(self) -> list[Update]:
        return await collect(self._batches())

    def worded(self, updates: Sequence[Update]) -> Json:
        for update in updates:
            self._count(update)
        content = self._whole_content(updates)
        return {**self._envelope, "object": self.OBJECT, **content, "usage": self._usage()}

    async def chunks(self) -> AsyncGenerator[list[Json], None]:
        """All that are ready, at a time. An empty list asks that the connection be kept alive."""
        options = self._body.stream_options or StreamOptions()
        envelope = {**self._envelope, "object": self.CHUNK_OBJECT}
        async with contextlib.aclosing(self._batches()) as batches:
            async for batch in batches:
                chunks, is_long = [], False
                for update in batch:
                    if not (update.token_ids or update.finish or update.is_first):
                        continue
                    self._count(update)
                    contents: Iterable[Json] = self._chunk_contents(update)
                    if is_long := update.is_first and self._has_long_prompt:
                        contents = await asyncio.to_thread(list, contents)
                    for content in contents:
                        if options.include_usage:
                            content["usage"] = (
                                self._usage() if options.continuous_usage_stats else None
                            )
                        chunks.append({**envelope, **content})
                    if is_long:
                        yield chunks
                        chunks = []
                if chunks or not is_long:
                    yield chunks
        if options.include_usage:
            yield [{**envelope, "choices": [], "usage": self._usage()}]

    def _batches(self) -> AsyncGenerator[list[Update], None]:
        return self._generator.batches(self._requests, self.on_generated)

    @abc.abstractmethod
    def _whole_content(self, updates: Sequence[Update]) -> Json:
        """`choices` and whatever stands beside it, from one merged update per choice."""

    @abc.abstractmethod
    def _chunk_contents(self, update: Update) -> Iterator[Json]:
        """The same, for each chunk that one update becomes."""

    def _count(self, update: Update) -> None:
        self._num_completion_tokens += len(update.token_ids)
        self._num_reasoning_tokens += update.num_reasoning_tokens
        if update.is_first and update.request.index % update.request.params.n == 0:
            self._num_cached_tokens += update.num_cached_tokens

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_completion_tokens,
            "total_tokens": self._num_prompt_tokens + self._num_completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._num_cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens},
        }

    def _choice(self, update: Update, **content: Any) -> Json:
        finish = update.finish
        choice = {
            "index": update.request.index,
            **content,
            "finish_reason": finish.finish_reason if finish else None,
            "stop_reason": finish.stop_reason if finish else None,
        }
        if self._body.return_token_ids:
            choice["token_ids"] = listed(update.token_ids, len(update.token_ids), ID_RUN)
        return choice

    def _prompt_fields(self, update: Update) -> Json:
        """What was asked about the prompt. It goes out once, with the first update."""
        fields: Json = {}
        if self._body.return_token_ids:
            prompt_ids = update.request.prompt_ids
            fields["prompt_token_ids"] = listed(prompt_ids, len(prompt_ids), ID_RUN)
        if self._body.prompt_logprobs is not None:
            ranked = itertools.chain([None], map(self._ranked, update.prompt_scores))
            fields["prompt_logprobs"] = listed(ranked, 1 + len(update.prompt_scores))
        return fields

    def _ranked(self, score: TokenScore) -> Json:
        top = score.top[: self._body.prompt_logprobs]
        entries = [(score.token_id, score.logprob, score.rank)]
        entries += [(token_id, logprob, rank) for rank, (token_id, logprob) in enumerate(top, 1)]
        return {
            str(token_id): {"logprob": logprob, "rank": rank, "decoded_token": self._name(token_id)}
            for token_id, logprob, rank in entries
        }

    def _name(self, token_id: int) -> str:
        if self._body.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        return self._tokenizer.token_text(token_id)
