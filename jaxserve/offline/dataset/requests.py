"""Turn a column's values into requests, and their replies into answers."""

from typing import Any

from jaxserve.errors import RequestError, StartError
from jaxserve.frontend.protocols.base_schema import are_token_ids
from jaxserve.frontend.protocols.reply import Json
from jaxserve.offline.arguments import NO_LIMIT
from jaxserve.offline.batch_defaults import CHAT, COMPLETIONS, Defaults
from jaxserve.offline.batch_engine import Answered, BatchEngine
from jaxserve.offline.dataset.journal import Answer


class Requests:
    def __init__(self, column: str, defaults: Defaults, is_raw: bool) -> None:
        self._column, self._defaults, self._is_raw = column, defaults, is_raw
        self._max_tokens = NO_LIMIT  # of a prompt that is continued as it is

    async def fit(self, engine: BatchEngine, url: str) -> None:
        """Take the model's defaults, and stop the job if its flags would fail every row."""
        self._max_tokens = engine.facts.default_max_tokens or NO_LIMIT
        if url == CHAT and not engine.facts.has_chat_template:
            raise StartError("this model has no chat template; pass --raw or --chat-template")
        prompt = (
            {"messages": [{"role": "user", "content": "?"}]} if url == CHAT else {"prompt": [0]}
        )
        if error := (await engine.answer(url, self._defaults.fill(url, prompt), True)).error:
            raise StartError(f"the job's flags would fail every row: {error}")

    def of(self, prompt: Any) -> tuple[str, Json]:
        """A value's route and fields. One that is no prompt raises a RequestError."""
        if isinstance(prompt, RequestError):
            raise prompt
        if prompt in (None, "", []):
            raise RequestError(self._column, "is empty")
        if isinstance(prompt, str) and not self._is_raw:
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, list) and isinstance(prompt[0], dict):
            return CHAT, {"messages": _without_nulls(prompt)}
        if not (isinstance(prompt, str) or are_token_ids(prompt)):
            raise RequestError(self._column, f"is {prompt!r:.60}, not text, messages or token ids")
        if self._defaults.system is not None:
            raise RequestError(self._column, "holds token ids, which cannot take --system")
        return COMPLETIONS, {
            "prompt": [prompt],
            "max_tokens": self._defaults.sampling.get("max_tokens", self._max_tokens),
        }


def answer_of(answered: Answered) -> Answer:
    if answered.error is not None:
        return Answer(error=answered.error)
    (choice,) = answered.body["choices"]
    text = choice["message"]["content"] if "message" in choice else choice["text"]
    return Answer(text, choice["finish_reason"])


def _without_nulls(value: Any) -> Any:
    """Messages without the null fields that Parquet adds where another message has that field."""
    if isinstance(value, dict):
        return {name: _without_nulls(inner) for name, inner in value.items() if inner is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value
