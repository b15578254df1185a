"""What answers a batch's rows: an engine in this process, or engines that Ray has placed."""

from typing import NamedTuple, Protocol

from jaxserve.config import EngineConfig
from jaxserve.core.engine_core import Core
from jaxserve.errors import StartError
from jaxserve.frontend.client import GenerationClient, connect
from jaxserve.frontend.protocols.reply import Json, as_failure
from jaxserve.frontend.protocols.service import ROUTES, Service, dialect_of


class Answered(NamedTuple):
    """A row's reply, or its error as the server would give it."""

    status: int
    body: Json
    error: str | None = None

    @classmethod
    def failure(cls, url: str | None, error: Exception) -> "Answered":
        failure = as_failure(error)
        return cls(failure.status, dialect_of(url).error_body(failure), str(failure))


class EngineFacts(NamedTuple):
    num_slots: int
    has_chat_template: bool
    default_max_tokens: int | None
    seed: int | None


class BatchEngine(Protocol):
    facts: EngineFacts

    async def answer(self, url: str, fields: Json, only_checks: bool = False) -> Answered:
        """Answer a request, or say only whether it would be refused.

        If no engine is left, it raises a StartError.
        """


class LocalEngine:
    def __init__(self, config: EngineConfig, cuts_to_window: bool) -> None:
        self._core = core = Core(config)
        client = connect(core, core.card)
        self._service = Service(client, cuts_to_window=cuts_to_window)
        text = client.text if isinstance(client, GenerationClient) else None
        has_template, max_tokens = (
            bool(text and text.chat),
            text.default_max_tokens if text else None,
        )
        self.facts = EngineFacts(client.num_slots, has_template, max_tokens, client.config.seed)

    async def answer(self, url: str, fields: Json, only_checks: bool = False) -> Answered:
        try:
            reply = await ROUTES[url].prepare(self._service, fields)
            return Answered(200, {} if only_checks else await reply.whole())
        except Exception as error:
            if (stopped := self._service.client.stopped).done():
                raise StartError(f"{stopped.result()}; the same command resumes") from error
            return Answered.failure(url, error)

    def close(self) -> None:
        self._core.close()
