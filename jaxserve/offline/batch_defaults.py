"""The request fields that a batch job's flags give to every row that lacks them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxserve.frontend.protocols.reply import Json
from jaxserve.frontend.tasks.request_builder import noise_key

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_GRAMMARS = "response_format", "structured_outputs"


@dataclass(frozen=True)
class Defaults:
    sampling: Mapping[str, Any] = field(default_factory=dict)
    system: str | None = None
    json_schema: Mapping[str, Any] | None = None
    reasoning_effort: str | None = None

    @property
    def facts(self) -> Json:
        """Those that are set, for the job's mark."""
        return {name: value for name, value in vars(self).items() if value not in (None, {})}

    def fill(self, url: str, fields: Json) -> Json:
        """A request's normalised fields, with the defaults added if it generates."""
        if url not in (CHAT, COMPLETIONS):
            return fields
        defaults = dict(self.sampling)
        if self.json_schema is not None and not any(map(fields.get, _GRAMMARS)):
            defaults["structured_outputs"] = {"json": self.json_schema}
        if url == CHAT and self.reasoning_effort:
            defaults["reasoning_effort"] = self.reasoning_effort
        fields = fields | {name: x for name, x in defaults.items() if fields.get(name) is None}
        if url == CHAT and self.system is not None and _lacks_system(fields.get("messages")):
            fields["messages"] = [{"role": "system", "content": self.system}, *fields["messages"]]
        return fields


def seeded(url: str, fields: Json, seed: int | None, row_id: str) -> Json:
    """With --seed, a row's own follows from `row_id`, in any shard and on any engine."""
    if url.endswith("completions") and seed is not None and fields.get("seed") is None:
        return fields | {"seed": noise_key(f"{seed}/{row_id}")[0]}
    return fields


def _lacks_system(messages: Any) -> bool:
    if not (isinstance(messages, list) and messages and isinstance(messages[0], dict)):
        return False  # the request will be refused
    return messages[0].get("role") not in ("system", "developer")
