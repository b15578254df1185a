"""The base of generated replies in any dialect: it runs the requests and counts their tokens."""

import abc
import asyncio
import functools
import logging
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, ClassVar

from jaxserve.errors import INTERNAL, EngineError, RequestError, log_without_text
from jaxserve.frontend.client.streaming import collect
from jaxserve.frontend.protocols.schemas import GenerationBody
from jaxserve.frontend.tasks.request_builder import RequestBuilder
from jaxserve.request import Request, Update

logger = logging.getLogger(__name__)

Json = dict[str, Any]
OnEnd = Callable[[], None] | None
Batches = Callable[[OnEnd], AsyncGenerator[list[Update], None]]
MAX_PROMPT_LOGPROBS = 2**21
SMALL_TOKENS = 256  # a reply of no more is rendered on the event loop
TOKEN_BYTES = 40  # of an id in a list
IDS_PER_PIECE = 4096  # of a lazy list of ids, or of other small values


def as_failure(error: Exception) -> RequestError | EngineError:
    """The error that a client may be told. An unexpected one is logged and hidden."""
    if isinstance(error, RequestError | EngineError):
        return error
    log_without_text(logger, "A request failed", error)
    return EngineError(INTERNAL)


class Reply(abc.ABC):
    """An accepted request, not yet started. It knows no HTTP: use `chunks` or `whole`, once."""

    ID_PREFIX: ClassVar[str]

    def __init__(
        self, builder: RequestBuilder, body: GenerationBody, requests: Sequence[Request]
    ) -> None:
        self.is_streamed = body.stream
        self.num_choices = len(requests)
        if (num_top := requests[0].params.prompt_logprobs) is not None:
            count = (1 + num_top) * sum(len(request.prompt_ids) for request in requests)
            if count > MAX_PROMPT_LOGPROBS:
                limit = f"the limit is {MAX_PROMPT_LOGPROBS:,}"
                raise RequestError(None, f"its choices ask for {count:,} prompt logprobs; {limit}")
        # It runs the requests and yields their updates. Its argument is that of `chunks`.
        self.batches: Batches = functools.partial(builder.client.batches, requests)
        self._tokenizer = builder.client.text.tokenizer
        self._body = body
        self.first_request = requests[0]
        self.id, self._created = self.ID_PREFIX + uuid.uuid4().hex, int(time.time())
        self._model_name = builder.model_name
        self.first_token_at: float | None = None  # of `time.perf_counter`
        first_choices = requests[:: requests[0].params.n]  # a prompt counts once, whatever n is
        self.num_input_tokens = sum(len(request.prompt_ids) for request in first_choices)
        self.num_bytes = TOKEN_BYTES * self.num_input_tokens
        self.num_bytes += sum(placed.image.frames.nbytes for placed in requests[0].images)
        self._has_long_prompt = self.num_input_tokens > SMALL_TOKENS and (
            body.return_token_ids
            or body.prompt_logprobs is not None
            or getattr(body, "echo", False)
        )
        self._num_cached_tokens = self.num_output_tokens = self._num_reasoning_tokens = 0

    async def whole(self) -> Json:
        """Run the requests and return the whole body. Its long lists are lazy, for a `Writer`."""
        updates = await self.collected()
        if (
            not self._has_long_prompt
            and sum(len(each.token_ids) for each in updates) <= SMALL_TOKENS
        ):
            return self.render(updates)
        return await asyncio.to_thread(self.render, updates)  # so that streams go on meanwhile

    async def collected(self) -> list[Update]:
        """Run the requests, and return one merged update for each choice."""
        return await collect(self.batches(None))

    @abc.abstractmethod
    def render(self, updates: Sequence[Update]) -> Json:
        """The whole body, from one merged update for each choice."""

    @abc.abstractmethod
    def chunks(self, on_end: OnEnd) -> AsyncGenerator[list[Json], None]:
        """Yield the chunks of the stream, as many at a time as are ready.

        An empty list asks that the connection be kept alive. `on_end` is called once the stream
        needs no more tokens, however slowly it is read.
        """

    def failure_chunk(self, body: Json) -> Json:
        """The last chunk of a stream that has failed, from its dialect's error body."""
        return body

    def _count(self, update: Update) -> None:
        self.num_output_tokens += len(update.token_ids)
        if self.is_streamed and self.first_token_at is None:
            self.first_token_at = time.perf_counter()
        self._num_reasoning_tokens += update.num_reasoning_tokens
        if update.is_first and update.request.index % update.request.params.n == 0:
            self._num_cached_tokens += update.num_cached_tokens
