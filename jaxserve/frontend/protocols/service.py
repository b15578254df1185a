"""A loaded model as its clients see it, apart from HTTP: request fields in, replies out.

`Service` has a method for each route, and `ROUTES`, below it, maps the paths to them.
"""

import copy
import functools
import time
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Executor
from typing import Any, NamedTuple, TypeVar

from jaxserve.checkpoint.source import read_json
from jaxserve.errors import RequestError
from jaxserve.frontend.client import AnyClient, GenerationClient, PoolingClient
from jaxserve.frontend.protocols import executors, schemas
from jaxserve.frontend.protocols.anthropic.reply import MessagesReply
from jaxserve.frontend.protocols.anthropic.schemas import CountBody, MessagesBody
from jaxserve.frontend.protocols.dialects import ANTHROPIC, DECISIONS, OPENAI, RESPONSES, Dialect
from jaxserve.frontend.protocols.json_writer import json_list
from jaxserve.frontend.protocols.message_schemas import may_have_images
from jaxserve.frontend.protocols.openai.chat import ChatReply
from jaxserve.frontend.protocols.openai.completions import CompletionReply
from jaxserve.frontend.protocols.reply import IDS_PER_PIECE, Json
from jaxserve.frontend.protocols.responses.reply import ResponsesReply
from jaxserve.frontend.protocols.responses.schemas import ResponsesBody
from jaxserve.frontend.protocols.retrieval.reply import EmbeddingsReply, RerankReply, ScoreReply
from jaxserve.frontend.protocols.retrieval.schemas import (
    EmbeddingsBody,
    RerankBody,
    ScoreBody,
    with_cohere_defaults,
)
from jaxserve.frontend.tasks.chat import encode_chat
from jaxserve.frontend.tasks.decisions import Decision
from jaxserve.frontend.tasks.request_builder import RequestBuilder, check_ids
from jaxserve.frontend.tasks.retrieval import what_it_serves
from jaxserve.media.videos import can_read_videos
from jaxserve.request import Adapter
from jaxserve.text.settings import read_special_tokens

Fields = Mapping[str, Any]
AnyReply = TypeVar("AnyReply", ChatReply, CompletionReply, ResponsesReply, MessagesReply)
T = TypeVar("T")
PREPARE_SECONDS = 30
DECODE_SECONDS = 600  # for a decision request, which may bring long videos
MAX_DECODED_BYTES = 2**24


class Service:
    """Checks and prepares the requests for one model, on other threads since that can take long."""

    def __init__(self, client: AnyClient, *, cuts_to_window: bool = False) -> None:
        self.client = client
        self._builder = (
            RequestBuilder(client, cuts_to_window) if isinstance(client, GenerationClient) else None
        )
        self._created = int(time.time())
        self.adapters = {each.name: each for each in client.card.adapters}

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.client.model_name, *self.client.config.other_model_names

    def with_adapter(self, adapter: Adapter) -> "Service":
        """A copy whose requests use that adapter, unless they name another."""
        service = copy.copy(self)
        service._builder = self.builder.with_adapter(adapter)
        return service

    @property
    def builder(self) -> RequestBuilder:
        """The request builder. Asking a pooling model for it refuses the request."""
        if self._builder is None:
            kind = "retrieval" if self.client.retrieval else "decision"
            cause = f"{self.client.model_name} is a {kind} model and writes no text"
            raise RequestError(None, f"{cause}; {what_it_serves(self.client)}")
        return self._builder

    async def completion(self, fields: Fields) -> CompletionReply:
        return await self._reply(CompletionReply, schemas.CompletionBody, fields)

    async def chat(self, fields: Fields) -> ChatReply:
        return await self._reply(ChatReply, schemas.ChatBody, fields)

    async def render(self, fields: Fields) -> Json:
        return (await self.chat(fields)).rendered()

    async def response(self, fields: Fields) -> ResponsesReply:
        return await self._reply(ResponsesReply, ResponsesBody, fields)

    async def message(self, fields: Fields) -> MessagesReply:
        return await self._reply(MessagesReply, MessagesBody, fields)

    async def count_tokens(self, fields: Fields) -> Json:
        def count() -> int:
            return len(encode_chat(self.builder.client, self._parse(CountBody, fields).chat)[0])

        return {
            "input_tokens": await executors.prepared(
                count, PREPARE_SECONDS, self._executor_for(fields)
            )
        }

    async def embeddings(self, fields: Fields) -> EmbeddingsReply:
        return await executors.prepared(
            lambda: EmbeddingsReply(self.client, self._parse(EmbeddingsBody, fields)),
            PREPARE_SECONDS,
        )

    async def rerank(self, fields: Fields) -> RerankReply:
        return await self._scoring(RerankReply, RerankBody, fields)

    async def score(self, fields: Fields) -> ScoreReply:
        return await self._scoring(ScoreReply, ScoreBody, fields)

    async def decision(self, fields: Fields) -> Decision:
        if not (isinstance(self.client, PoolingClient) and self.client.decision):
            raise RequestError(
                None,
                f"{self.client.model_name} is not a decision model, which /v1/systemone needs; "
                + what_it_serves(self.client),
            )
        executor = executors.LARGE if fields.get("images") or fields.get("videos") else None
        return await executors.prepared(
            functools.partial(Decision, self.client, fields), DECODE_SECONDS, executor
        )

    async def tokenize(self, fields: Fields) -> Json:
        tokenizer = self.client.tokenizer

        def encode() -> tuple[list[int], bool]:
            if fields.get("messages") is not None:
                client, talk = self.builder.client, self._parse(schemas.TokenizeChatBody, fields)
                return encode_chat(client, talk.chat)[0], talk.return_token_strs
            body = self._parse(schemas.TokenizeBody, fields)
            ids = tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens)
            return ids, body.return_token_strs

        executor = self._executor_for(fields)
        ids, has_strings = await executors.prepared(encode, PREPARE_SECONDS, executor)
        return {
            "count": len(ids),
            "max_model_len": self.client.limits.max_model_len,
            "tokens": json_list(ids, len(ids), IDS_PER_PIECE),
            "token_strs": json_list(map(tokenizer.token, ids), len(ids), IDS_PER_PIECE)
            if has_strings
            else None,
        }

    async def detokenize(self, fields: Fields) -> Json:
        def decode() -> str:
            body = self._parse(schemas.DetokenizeBody, fields)
            check_ids("tokens", body.tokens, self.client.arch.vocab_size)
            tokenizer = self.client.tokenizer
            if sum(len(tokenizer.token_bytes(each)) for each in body.tokens) > MAX_DECODED_BYTES:
                limit = f"the limit of {MAX_DECODED_BYTES >> 20} MiB"
                raise RequestError("tokens", f"their text is over {limit}")
            return tokenizer.decode(body.tokens)

        return {"prompt": await executors.prepared(decode, PREPARE_SECONDS)}

    def tokenizer_info(self, name: str | None) -> Json:
        """The tokenizer's settings, with the chat template that is in use. It reads files."""
        self._check_model(name)
        folder, chat = (
            self.client.card.checkpoint.folder,
            self._builder and self._builder.client.text.chat,
        )
        settings = read_json(folder / "tokenizer_config.json") | read_special_tokens(folder)
        template = chat.template.source if chat else None
        return {"tokenizer_class": "PreTrainedTokenizerFast", **settings, "chat_template": template}

    def health(self) -> Json:
        if self._builder or self.client.retrieval:
            return {"status": "ok", "model": self.client.model_name}
        return {"status": "ready", "model": self.client.model_name, **self._input_limits()}

    def models(self) -> Json:
        """The body of /v1/models. OpenAI's clients read `data`, and TypeSafe's `models`."""
        card = {
            "name": self.client.model_name,
            "description": self._description,
            "release_date": time.strftime("%Y-%m-%d", time.gmtime(self._created)),
            **self._input_limits(),
        }
        if vision := self.client.vision:
            card["image_max_pixels"] = vision.max_pixels
        data = [*map(self.model_card, [*self.model_names, *self.adapters])]
        return {"object": "list", "data": data, "models": [card]}

    def model_card(self, name: str | None) -> Json:
        self._check_model(name)
        client = self.client
        facts = self._created, client.card.checkpoint.task, client.limits.max_model_len
        card = model_card(name or client.model_name, *facts, self._input_limits()["modalities"])
        card["root"] = client.model_name
        if adapter := self.adapters.get(name or ""):
            card |= {"root": adapter.path, "parent": self.client.model_name}
        return card

    async def _reply(self, kind: type[AnyReply], schema: Any, fields: Fields) -> AnyReply:
        """Parse a request that generates, check its grammar, and build its reply of that kind."""
        builder, name = self.builder, fields.get("model")
        if adapter := isinstance(name, str) and self.adapters.get(name):
            builder, fields = builder.with_adapter(adapter), {**fields, "model": None}
        elif name and isinstance(name, str) and not builder.has_adapter:
            builder = builder.named(name)  # a reply has the name that was asked for

        def prepare() -> Any:
            """Return the reply, or the parsed body if its grammar has to be checked first."""
            body, mode = self._parse(schema, fields), self.client.config.logprobs_mode
            if body.logprobs_mode not in (None, mode):
                raise RequestError("logprobs_mode", f"is {mode} here; --logprobs-mode sets it")
            if body.needs_grammar:
                return body
            return kind(builder, body, kind.structure(builder.client.text, body))

        run = functools.partial(
            executors.prepared, seconds=PREPARE_SECONDS, executor=self._executor_for(fields)
        )
        if isinstance(body := await run(prepare), kind):
            return body
        check = functools.partial(kind.structure, builder.client.text, body)
        # This needs no time limit, since the sandbox has one.
        structure = await executors.prepared(check, None, executors.GRAMMARS)
        return await run(lambda: kind(builder, body, structure))

    async def _scoring(self, kind: Callable[[AnyClient, Any], T], schema: Any, fields: Fields) -> T:
        if fields.get("model") in [*self.adapters]:
            raise RequestError("model", "an adapter cannot rerank; merge it into the model")
        return await executors.prepared(
            lambda: kind(self.client, self._parse(schema, fields)), PREPARE_SECONDS
        )

    @property
    def _description(self) -> str:
        if head := self.client.retrieval:
            return "Embeds texts" if head.kind == "embedder" else "Reranks documents"
        return "Generates text" if self._builder else "Answers typed questions"

    def _executor_for(self, fields: Fields) -> Executor | None:
        """Count a request that may have images as large: a few bytes can hold a huge one."""
        return (
            executors.LARGE
            if self.client.vision and may_have_images(fields.get("messages") or fields.get("input"))
            else None
        )

    def _input_limits(self) -> Json:
        has_vision = self.client.vision is not None
        kinds = {
            "text": True,
            "image": has_vision,
            "video": has_vision and not self._builder and can_read_videos(),
        }
        modalities = [kind for kind, is_read in kinds.items() if is_read]
        return {"max_input_tokens": self.client.limits.max_model_len, "modalities": modalities}

    def _parse(self, schema: type[schemas.AnyBody], fields: Fields) -> schemas.AnyBody:
        body = schemas.parse(schema, fields)
        self._check_model(body.model)
        return body

    def _check_model(self, name: str | None) -> None:
        served = self.client.model_name
        if name and name not in self.model_names and name not in self.adapters:
            others = " or an adapter that /v1/models lists" if self.adapters else ""
            raise RequestError(
                "model", f"{name[:200]!r} is not served here; use {served!r}{others}", status=404
            )


def model_card(
    name: str, created: int, task: str, max_model_len: int | None, modalities: list[str]
) -> Json:
    """One entry of /v1/models."""
    card: Json = {"id": name, "object": "model", "created": created, "owned_by": "jaxserve"}
    card |= {"root": name, "parent": None, "max_model_len": max_model_len}
    return card | {"task": task, "modalities": modalities}


class Route(NamedTuple):
    """A route that takes a body: what prepares its reply, and the dialect that it speaks."""

    # It returns the answer itself, or an accepted request whose `whole` gives the answer.
    prepare: Callable[[Service, Json], Awaitable[Any]]
    body: type[schemas.Body] | None
    summary: str
    task: str = "generate"  # of the model that answers if the request names none
    dialect: Dialect = OPENAI


_RERANK = Route(Service.rerank, RerankBody, "Rank documents for a query.", "score")
_SCORE = Route(Service.score, ScoreBody, "Score pairs of a query and a document.", "score")
ROUTES = {
    "/v1/completions": Route(Service.completion, schemas.CompletionBody, "Continue a text."),
    "/v1/chat/completions": Route(Service.chat, schemas.ChatBody, "Answer a chat."),
    "/v1/chat/completions/render": Route(
        Service.render, schemas.ChatBody, "A chat's prompt and sampling fields, without running it."
    ),
    "/v1/responses": Route(
        Service.response, ResponsesBody, "OpenAI's Responses API.", dialect=RESPONSES
    ),
    "/v1/messages": Route(
        Service.message, MessagesBody, "Anthropic's Messages API.", dialect=ANTHROPIC
    ),
    "/v1/messages/count_tokens": Route(
        Service.count_tokens, CountBody, "Count a message's tokens.", dialect=ANTHROPIC
    ),
    "/v1/embeddings": Route(Service.embeddings, EmbeddingsBody, "Embed texts.", "embed"),
    **dict.fromkeys(["/v1/rerank", "/rerank"], _RERANK),
    "/v2/rerank": _RERANK._replace(
        prepare=lambda service, fields: service.rerank(with_cohere_defaults(fields))
    ),
    **dict.fromkeys(["/v1/score", "/score"], _SCORE),
    "/v1/systemone": Route(Service.decision, None, "Answer typed questions.", "decide", DECISIONS),
    "/tokenize": Route(Service.tokenize, schemas.TokenizeBody, "Turn a text or a chat into ids."),
    "/detokenize": Route(Service.detokenize, schemas.DetokenizeBody, "Turn ids into text."),
}


def dialect_of(path: str | None) -> Dialect:
    return ROUTES[path].dialect if path in ROUTES else OPENAI
