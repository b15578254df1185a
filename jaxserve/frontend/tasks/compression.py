"""Think past the context window: each full chunk of thinking is replaced by a short note.

It is a loop of ordinary requests. The one that closes the think block goes on to the answer, so a
block that closes in its first chunk is a plain request. The prefix cache carries KV between them.

    head    prompt HEADER "[1] " note GAP "[2] " note ... RESUME
    note    head chunk CUE

Each fixed piece is tokenized alone, and notes stay token ids: text could split a character.
"""

import contextlib
import dataclasses
import functools
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, replace

from jaxserve.frontend.client.streaming import collect, merge
from jaxserve.frontend.tasks.request_builder import RequestBuilder, noise_key
from jaxserve.request import (
    MAX_REPLY_VALUES,
    NO_STRUCTURE,
    Finish,
    Request,
    SamplingParams,
    StopCause,
    Thinking,
    Update,
)
from jaxserve.text.grammar.reply_state import GrammarState, Part
from jaxserve.text.tokenizer.tokenizer import Tokenizer

DEFAULT_POOL = 245_760  # tokens of thinking and answer: 60 default chunks

HEADER = "What I have worked out up to now:\n\n"
GAP = "\n\n"
RESUME = "\n\nI pick the thread up again:\n"
# It stays inside the think block, or the model would address the user.
CUE = (
    "\n\nI must pause before I am done. So that I can go on later, I will write down the exact "
    "values I found, the step I am in, what I ruled out and what is left, leaving out all that "
    "my older notes say.\n\n"
)


@dataclass(frozen=True)
class Compression:
    """The settings of reasoning compression."""

    chunk_tokens: int = 4096
    note_tokens: int = 512
    note_temperature: float = 0.3


@dataclass
class CompressionReport:
    """The reply's `reasoning_compression` object."""

    think_closed: bool = False
    eos_in_think: bool = False
    n_chunks: int = 0
    thinking_tokens: int = 0  # with the tags
    summary_tokens: int = 0  # generated for notes
    answer_tokens: int = 0
    state_tokens: int = 0  # kept as notes
    peak_context: int = 0
    summary_truncated: int = 0
    summary_empty: int = 0
    summary_fallbacks: int = 0
    ms: int = 0


def pool_tokens(params: SamplingParams, default: int | None) -> int:
    """The pool of a compressed reply: the tokens that its thinking and answer may take in all."""
    return min(
        params.max_tokens or max(default or DEFAULT_POOL, params.min_tokens), MAX_REPLY_VALUES
    )


class CompressedReply:
    """Runs one request as a series of chunk and note requests, and streams them as one reply.

    `request` is the plain one, without compression. Its `params.max_tokens` is the pool.
    """

    def __init__(self, builder: RequestBuilder, request: Request, settings: Compression) -> None:
        assert request.structure.thinking
        assert request.params.max_tokens
        self.report = CompressionReport()
        self._builder, self._client = builder, builder.client
        self._request, self._settings, self._pool = request, settings, request.params.max_tokens
        self._thinking = request.structure.thinking
        self._notes = Notes(self._client.tokenizer, request.prompt_ids, self._thinking)
        self._spent: list[int] = []  # what the pool has paid for
        self._held: list[Update] = []  # the current chunk's, until it is known to be the last
        self._state = GrammarState(NO_STRUCTURE._replace(thinking=self._thinking))

    async def batches(
        self, on_end: Callable[[], None] | None
    ) -> AsyncGenerator[list[Update], None]:
        """Yield updates as if of the plain request. An empty one only keeps the stream alive."""
        started = time.monotonic()
        request: Request | None = self._chunk_request(self._thinking)
        while request:
            async with contextlib.aclosing(self._updates(request)) as updates:
                async for update in updates:
                    if update.is_first and not self._spent:
                        cached = update.num_cached_tokens
                        yield [Update(self._request, is_first=True, num_cached_tokens=cached)]
                    self._read(update)
                    if update.finish:
                        break
                    if self._state.part is Part.ANSWER:
                        yield [self._release()]
            assert update.finish
            if update.finish.cause is StopCause.FULL_CHUNK:
                yield [Update(self._request)]
                yield [await self._write_note(request)]
                resumed = self._thinking._replace(is_open=True)
                request = None if self._held else self._chunk_request(resumed)
            elif update.finish.cause is StopCause.ABORT:
                request = None
            else:
                request = self._after_ending(request)
        self.report.ms = round(1000 * (time.monotonic() - started))
        self._client.metrics.count_compression(dataclasses.asdict(self.report))
        if on_end:
            on_end()
        yield [self._release()]

    async def _updates(self, request: Request) -> AsyncGenerator[Update, None]:
        async with contextlib.aclosing(self._client.batches([request])) as batches:
            async for batch in batches:
                for update in batch:
                    yield update

    def _chunk_request(self, thinking: Thinking) -> Request:
        """The request for the next chunk of thinking.

        The chunk is cut only if its note fits and is worth writing. Otherwise it is the last.
        """
        settings, notes = self._settings, self._notes
        room = self._client.limits.max_model_len - len(notes.head)
        room -= 0 if thinking.is_open else len(thinking.opening)
        fits = room - settings.note_tokens - max(len(notes.cue), notes.growth)
        length: int | None = min(settings.chunk_tokens, fits)
        if fits < settings.chunk_tokens and fits <= settings.note_tokens + notes.growth:
            length = None
        if thinking.budget is not None:
            left = thinking.budget - self._state.num_reasoning_tokens
            thinking = thinking._replace(budget=left)
            length = length if length and length < left else None
        self.report.n_chunks += 1
        return self._continued([*notes.head], thinking._replace(chunk_tokens=length))

    def _continued(self, prompt_ids: list[int], thinking: Thinking) -> Request:
        room = self._client.limits.max_model_len - len(prompt_ids)
        structure = self._request.structure._replace(thinking=thinking)
        # A resumed model may emit EOS even if it owes an answer, which it then gets to give.
        if self._spent:
            structure = structure._replace(needs_answer=False)
        return replace(
            self._request,
            prompt_ids=prompt_ids,
            max_tokens=min(self._pool - len(self._spent), room),
            structure=structure,
            goes_first=bool(self._spent),
            earlier_ids=tuple(self._spent),
        )

    def _read(self, update: Update) -> None:
        report, request = self.report, update.request
        for token_id in update.token_ids:
            was_reasoning = self._state.part is Part.REASONING
            is_answer = self._state.advance(token_id) is Part.ANSWER
            report.think_closed |= was_reasoning and self._state.part is Part.ANSWER
            report.answer_tokens += is_answer
            report.thinking_tokens += not is_answer
        self._spent += update.token_ids
        self._held.append(update)
        self._saw_context(len(request.prompt_ids) + len(self._spent) - len(request.earlier_ids))

    def _release(self) -> Update:
        """Merge the held updates into one of the plain request."""
        update, self._held = merge(self._held), []
        gap = GAP if update.reasoning and self._notes.count else ""
        return replace(
            update, request=self._request, reasoning=gap + update.reasoning, is_first=False
        )

    def _after_ending(self, request: Request) -> Request | None:
        """The request that closes the think block if EOS came inside it, or None if all is done.

        A resumed model often answers inside the block and stops. This lets it answer outside.
        """
        is_eos = self._spent[-1] in self._client.text.eos_ids and not request.params.ignore_eos
        if self._state.part is not Part.REASONING or not is_eos:
            return None
        self.report.eos_in_think = True
        if len(self._spent) == self._pool:
            self._held[-1] = replace(self._held[-1], finish=Finish(StopCause.LENGTH))
            return None
        chunk = self._spent[len(request.earlier_ids) : -1]
        tokenizer, open_id = self._client.tokenizer, self._thinking.opening[-1]
        while chunk and chunk[-1] != open_id and tokenizer.is_special(chunk[-1]):
            chunk.pop()
        closing = self._thinking._replace(is_open=True, budget=0)
        return self._continued([*request.prompt_ids, *chunk], closing)

    async def _write_note(self, chunk_request: Request) -> Update:
        """Replace the held chunk with a note. If that is aborted, the reply's end is held."""
        chunk, self._held = merge(self._held), []
        request = self._note_request([*chunk_request.prompt_ids, *chunk.token_ids])
        (written,) = await collect(self._client.batches([request]))
        if written.finish == Finish(StopCause.ABORT):
            self._held = [replace(chunk, finish=written.finish)]
            return Update(self._request)
        token_ids = written.token_ids
        report, is_cut = self.report, token_ids[-1] not in request.stops.stop_ids
        note = self._notes.cleaned(token_ids if is_cut else token_ids[:-1])
        if not note:
            note = self._notes.cleaned(chunk.token_ids[-self._settings.note_tokens :])
            report.summary_empty += 1
            report.summary_fallbacks += bool(note)
        report.summary_truncated += is_cut
        report.summary_tokens += len(token_ids)
        report.state_tokens += len(note)
        self._saw_context(len(request.prompt_ids) + len(token_ids))
        return Update(
            self._request,
            token_ids=[*chunk.token_ids, *token_ids],
            reasoning=self._notes.add(note),
            num_reasoning_tokens=chunk.num_reasoning_tokens + len(token_ids),
            weight_versions=[*chunk.weight_versions, *written.weight_versions],
        )

    def _note_request(self, context: list[int]) -> Request:
        """The request that writes a note after `context`.

        Penalties count output afresh, since a note is there to repeat what the chunk found.
        """
        ends = [self._thinking.close_id, self._thinking.call_id]
        params = replace(
            self._request.params,
            temperature=self._settings.note_temperature,
            min_tokens=0,
            ignore_eos=False,
            stop=(),
            stop_token_ids=[token_id for token_id in ends if token_id is not None],
        )
        return replace(
            self._request,
            prompt_ids=context + self._notes.cue,
            params=params,
            stops=self._builder.stop_policy(params),
            max_tokens=self._settings.note_tokens,
            noise_key=noise_key(f"{self._request.noise_key}/note {self._notes.count}"),
            structure=NO_STRUCTURE,
            goes_first=True,
        )

    def _saw_context(self, num_tokens: int) -> None:
        self.report.peak_context = max(self.report.peak_context, num_tokens)


class Notes:
    """The context of a model that thinks in chunks: its prompt, and its notes so far."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], thinking: Thinking) -> None:
        self.count = 0
        self.head = prompt_ids
        self._tokenizer = tokenizer
        self._tags = (thinking.opening[0], thinking.close_id)
        self._encode = encode = functools.partial(tokenizer.encode, add_special_tokens=False)
        self.cue, self._resume = encode(CUE), encode(RESUME)
        opening = [*thinking.opening, *([] if thinking.opening[1:] else encode("\n"))]
        self._kept = [*prompt_ids, *([] if thinking.is_open else opening)]

    @property
    def growth(self) -> int:
        """The tokens that the next note adds to the head, beside its own."""
        return len(self._kept) + len(self._label_ids) + len(self._resume) - len(self.head)

    def add(self, note: Sequence[int]) -> str:
        """Append a note to the head, and return it as the reply's reasoning shows it."""
        text = b"".join(map(self._tokenizer.token_bytes, note)).decode(errors="replace")
        shown = "".join(self._label) + text.strip()
        self._kept += [*self._label_ids, *note]
        self.head = self._kept + self._resume
        self.count += 1
        return shown

    def cleaned(self, token_ids: Sequence[int]) -> list[int]:
        """The ids without special and think tokens, or none if only white space is left."""
        tokenizer = self._tokenizer
        kept = [i for i in token_ids if not tokenizer.is_special(i) and i not in self._tags]
        return kept if any(tokenizer.token_bytes(i).strip() for i in kept) else []

    @property
    def _label(self) -> tuple[str, str]:
        return GAP if self.count else HEADER, f"[{self.count + 1}] "

    @property
    def _label_ids(self) -> list[int]:
        return [token_id for piece in self._label for token_id in self._encode(piece)]
