"""A loaded model as its clients see it, apart from HTTP: request fields in, replies out."""

import asyncio
import functools
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from contextvars import ContextVar
from typing import Any, TypeVar

from jaxserve.api import schemas
from jaxserve.api.chat import ChatReply, encode_conversation
from jaxserve.api.completions import CompletionReply
from jaxserve.api.reply import Json
from jaxserve.client import AnyClient, DecisionClient, GenerationClient
from jaxserve.errors import RequestError
from jaxserve.media.videos import can_read_videos
from jaxserve.tasks.decisions.task import Decision
from jaxserve.tasks.generation import Generator, check_ids

Fields = Mapping[str, Any]
T = TypeVar("T")
PREPARE_SECONDS = 30
DECODE_SECONDS = 600  # for a decision request, which may bring long videos
threads: ContextVar[Executor | None] = ContextVar("threads", default=None)  # those that prepare


async def _prepared(prepare: Callable[[], T], seconds: float | None = None) -> T:
    """The time counts from when a thread takes it up. That thread cannot be stopped."""
    loop, allowed = asyncio.get_running_loop(), seconds or PREPARE_SECONDS

    def start_clock() -> None:
        if not work.done():
            limit.reschedule(loop.time() + allowed)

    def run() -> T:
        loop.call_soon_threadsafe(start_clock)
        return prepare()

    try:
        async with asyncio.timeout(None) as limit:
            return await (work := loop.run_in_executor(threads.get(), run))
    except TimeoutError:
        raise RequestError(
            None, f"the request took over the limit of {allowed} s to prepare"
        ) from None


class Service:
    """Requests are prepared on other threads, since that can take long."""

    def __init__(self, engine: AnyClient, *, cuts_to_window: bool = False) -> None:
        self.engine = engine
        self._generator = (
            Generator(engine, cuts_to_window) if isinstance(engine, GenerationClient) else None
        )
        self._created = int(time.time())

    @property
    def generator(self) -> Generator:
        if self._generator is None:
            raise RequestError(
                None,
                f"{self.engine.model_name} is a decision model and writes no text; "
                "use /v1/systemone",
            )
        return self._generator

    async def completion(self, fields: Fields) -> CompletionReply:
        generator, schema = self.generator, schemas.CompletionBody
        return await _prepared(lambda: CompletionReply(generator, self._parse(schema, fields)))

    async def chat(self, fields: Fields) -> ChatReply:
        generator, schema = self.generator, schemas.ChatBody
        return await _prepared(lambda: ChatReply(generator, self._parse(schema, fields)))

    async def decision(self, fields: Fields) -> Decision:
        if not isinstance(self.engine, DecisionClient):
            raise RequestError(
                None,
                f"{self.engine.model_name} is not a decision model, which /v1/systemone needs; "
                "use /v1/chat/completions",
            )
        return await _prepared(functools.partial(Decision, self.engine, fields), DECODE_SECONDS)

    async def tokenize(self, fields: Fields) -> Json:
        def encode() -> list[int]:
            if fields.get("messages") is not None:
                engine, chat = self.generator.engine, self._parse(schemas.Conversation, fields)
                return encode_conversation(engine, chat)[0]
            body, tokenizer = self._parse(schemas.TokenizeBody, fields), self.engine.tokenizer
            return tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens)

        ids = await _prepared(encode)
        return {"count": len(ids), "max_model_len": self.engine.limits.max_model_len, "tokens": ids}

    async def detokenize(self, fields: Fields) -> Json:
        def decode() -> str:
            body = self._parse(schemas.DetokenizeBody, fields)
            check_ids("tokens", body.tokens, self.engine.arch.vocab_size)
            return self.engine.tokenizer.decode(body.tokens)

        return {"prompt": await _prepared(decode)}

    def health(self) -> Json:
        if self._generator:
            return {"status": "ok", "model": self.engine.model_name}
        return {"status": "ready", "model": self.engine.model_name, **self._inputs()}

    def models(self) -> Json:
        """OpenAI's clients read `data`, and TypeSafe's `models`."""
        card = {
            "name": self.engine.model_name,
            "description": "Generates text" if self._generator else "Answers typed questions",
            "release_date": time.strftime("%Y-%m-%d", time.gmtime(self._created)),
            **self._inputs(),
        }
        if vision := self.engine.vision:
            card["image_max_pixels"] = vision.max_pixels
        return {"object": "list", "data": [self.model_card(None)], "models": [card]}

    def model_card(self, name: str | None) -> Json:
        self._check_model(name)
        return {
            "id": self.engine.model_name,
            "object": "model",
            "created": self._created,
            "owned_by": "jaxserve",
            "max_model_len": self.engine.limits.max_model_len,
        }

    def _inputs(self) -> Json:
        sees = self.engine.vision is not None
        kinds = {
            "text": True,
            "image": sees,
            "video": sees and not self._generator and can_read_videos(),
        }
        modalities = [kind for kind, is_read in kinds.items() if is_read]
        return {"max_input_tokens": self.engine.limits.max_model_len, "modalities": modalities}

    def _parse(self, schema: type[schemas.AnyBody], fields: Fields) -> schemas.AnyBody:
        body = schemas.parse(schema, fields)
        self._check_model(body.model)
        return body

    def _check_model(self, name: str | None) -> None:
        served = self.engine.model_name
        if name and name != served:
            raise RequestError("model", f"{name!r} is not served here; use {served!r}", status=404)
