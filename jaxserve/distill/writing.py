"""Have the target answer prompts, which it writes itself unless the user brings some."""

import asyncio
import contextlib
import itertools
import logging
import random
import re
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import grain

from jaxserve.distill.conversations import LENGTHS, Conversations
from jaxserve.errors import RequestError, StartError
from jaxserve.frontend.protocols.reply import Json
from jaxserve.frontend.protocols.service import Service
from jaxserve.offline.batch_input import BatchInput
from jaxserve.offline.concurrency import for_each
from jaxserve.offline.tokenizer import LLMTokenizer

logger = logging.getLogger(__name__)

HELD_OUT, HELD_OUT_EVERY = 32, 4  # of the first requests
TEMPERATURE = 0.7  # of every third reply. The others are greedy.
QUESTION_TOKENS = 48
MAX_PASSES = 8  # over a user's prompts. Those after the first are sampled.
_MARK = "The user writes here"
# Words to start a question with. A model left to itself starts most of its questions alike.
_OPENERS = (
    *("What", "What is", "What are", "How", "How do I", "How can", "How does", "Why", "When"),
    *("Who", "Which", "Is it", "Can you", "Could you", "Should I", "Please", "I need", "I want to"),
    *("I am", "I have", "My", "Tell me", "Explain", "Describe", "Write", "Write a", "Give me"),
    *("List", "Suggest", "Compare", "Create", "Help me", "Draft", "Plan", "Imagine", "Summarize"),
)


class Prompts(Protocol):
    """A source of requests, by number."""

    numbers: Iterable[int]

    def is_held_out(self, number: int) -> bool: ...

    async def request(self, service: Service, number: int) -> Json:
        """The body of a chat or of a completion."""


def _is_held_out(index: int) -> bool:
    return index % HELD_OUT_EVERY == 1 and index < HELD_OUT * HELD_OUT_EVERY


class OwnPrompts:
    """The target writes each prompt, by going on from the start of a user's turn.

    A model with no chat template goes on from a few words instead, and that text is its reply.
    """

    def __init__(self, service: Service, num_tokens: int, seed: int) -> None:
        self.numbers: Iterable[int] = itertools.count()
        self._num_tokens, self._seed = num_tokens, seed
        self._tokenizer, self._turn = LLMTokenizer(service), None
        if service.builder.client.text.chat:
            messages = [{"role": "user", "content": _MARK}]
            text = self._tokenizer.apply_chat_template(messages, tokenize=False)
            self._turn = text.partition(_MARK)[0]

    def is_held_out(self, number: int) -> bool:
        return _is_held_out(number)

    async def request(self, service: Service, number: int) -> Json:
        rng = random.Random(f"{self._seed}/{number}")
        opener = rng.choice(_OPENERS) if rng.random() < 0.75 or self._turn is None else ""
        start = self._tokenizer.encode((self._turn or "") + opener, self._turn is None)
        fields = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0.01}
        fields |= {"max_tokens": QUESTION_TOKENS, "seed": rng.getrandbits(31)}
        (update,) = await (await service.completion({"prompt": start, **fields})).collected()
        if self._turn is None:
            return self._filling({"prompt": (ids := [*start, *update.token_ids[:-1]])}, ids)
        question = opener + update.text
        if len(update.token_ids) == QUESTION_TOKENS:  # it is cut off, so keep the whole sentences
            question = re.sub(r"(?<=[.?!])[^.?!]*$", "", question)
        messages = [{"role": "user", "content": question.strip()}]
        ids = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        return self._filling({"messages": messages}, ids)

    def _filling(self, body: Json, prompt_ids: list[int]) -> Json:
        """Let the reply fill the conversation's length, so that a batch has little padding."""
        return body | {"max_tokens": max(self._num_tokens - len(prompt_ids), self._num_tokens // 2)}


class UserPrompts:
    """The lines of batch files, in a shuffled order, since there may be time for only some."""

    def __init__(self, lines: BatchInput, seed: int) -> None:
        for line in (lines[index] for index in range(len(lines))):
            try:
                if not (url := line.request()[0]).endswith("completions"):
                    raise RequestError("url", f"{url} writes no text for a drafter to learn")
            except RequestError as error:
                raise StartError(f"--prompts, {line.place}: {error}") from error
        if len(lines) < 2:
            raise StartError("--prompts needs at least two lines, since some are held out")
        self._lines = grain.MapDataset.source(lines).shuffle(seed)
        count = len(lines)
        self.numbers: Iterable[int] = (
            n for n in range(MAX_PASSES * count) if n < count or not self.is_held_out(n)
        )

    def is_held_out(self, number: int) -> bool:
        return _is_held_out(number % len(self._lines))

    async def request(self, service: Service, number: int) -> Json:
        body = self._lines[number % len(self._lines)].request()[1] | {"model": None}
        is_again = number >= len(self._lines)
        return body | ({"temperature": TEMPERATURE, "seed": None} if is_again else {})


class Writer:
    """Adds the target's answers to the training set, or to the one that is held out."""

    def __init__(
        self, training: Conversations, held_out: Conversations, reply_tokens: int, seed: int
    ) -> None:
        self._training, self._held_out = training, held_out
        self._reply_tokens, self._seed = reply_tokens, seed
        self.num_left_out, self.first_refusal = 0, ""

    async def run(
        self,
        service: Service,
        prompts: Prompts,
        numbers: Iterable[int],
        seconds: float,
        on_answer: Callable[[int], None],
    ) -> None:
        """Answer the requests of these numbers, and drop those that take over `seconds` more."""

        async def answer(number: int) -> None:
            try:
                await self._answer(service, await prompts.request(service, number), number, prompts)
            except RequestError as error:
                self.num_left_out += 1
                self.first_refusal = self.first_refusal or str(error)
            on_answer(number)

        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(for_each(numbers, answer, service.client.num_slots), seconds)
        if self.num_left_out:
            logger.warning(
                "Left out %d requests; the first: %.300s", self.num_left_out, self.first_refusal
            )

    async def _answer(self, service: Service, body: Json, number: int, prompts: Prompts) -> None:
        is_held_out = prompts.is_held_out(number)
        usual: dict[str, Any] = {"max_tokens": self._reply_tokens}
        usual |= {
            "temperature": TEMPERATURE * (number % 3 == 0),
            "seed": self._seed * 2**32 + number,
        }
        body = usual | {key: value for key, value in body.items() if value is not None}
        if is_held_out:  # then its tokens are the drafts that a greedy request would accept
            body |= {"temperature": 0, "n": 1}
        reply = await (service.chat if "messages" in body else service.completion)(body)
        for update in await reply.collected():
            if len(prompt_ids := update.request.prompt_ids) > LENGTHS[-1] - 2:
                raise RequestError(
                    "prompt", f"a drafter learns from the first {LENGTHS[-1]} tokens"
                )
            (self._held_out if is_held_out else self._training).add(prompt_ids, update.token_ids)
