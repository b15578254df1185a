"""The routes that take a body: what prepares each one's reply, and the dialect that it speaks."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from jaxserve.frontend.protocols.dialects import ANTHROPIC, DECISIONS, OPENAI, RESPONSES, Dialect
from jaxserve.frontend.protocols.reply import Json
from jaxserve.frontend.protocols.retrieval.schemas import with_cohere_defaults
from jaxserve.frontend.protocols.service import Service


class Route(NamedTuple):
    # It gives the answer itself, or an accepted request whose `whole` does.
    prepare: Callable[[Service, Json], Awaitable[Any]]
    dialect: Dialect = OPENAI


ROUTES = {
    "/v1/completions": Route(Service.completion),
    "/v1/chat/completions": Route(Service.chat),
    "/v1/responses": Route(Service.response, RESPONSES),
    "/v1/messages": Route(Service.message, ANTHROPIC),
    "/v1/messages/count_tokens": Route(Service.count_tokens, ANTHROPIC),
    "/v1/embeddings": Route(Service.embeddings),
    **dict.fromkeys(["/v1/rerank", "/rerank"], Route(Service.rerank)),
    "/v2/rerank": Route(lambda service, fields: service.rerank(with_cohere_defaults(fields))),
    "/v1/systemone": Route(Service.decision, DECISIONS),
    "/tokenize": Route(Service.tokenize),
    "/detokenize": Route(Service.detokenize),
}


def dialect_of(path: str | None) -> Dialect:
    return ROUTES[path].dialect if path in ROUTES else OPENAI
