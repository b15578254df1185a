"""The bodies of /v1/embeddings and /v1/rerank."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AliasChoices, Field

from jaxserve.api.base_schema import Items, at_most
from jaxserve.api.schemas import Body, as_prompts
from jaxserve.errors import RequestError
from jaxserve.request import MAX_ALL_CHOICES
from jaxserve.tasks.retrieval import Options

_LACKED = {
    **dict.fromkeys(("max_tokens_per_doc", "max_tokens_per_query"), "use truncate_prompt_tokens"),
    **dict.fromkeys(("prompt_name", "input_type", "task"), "write the model's prefix in the text"),
}


class RetrievalFields(Body):
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    use_activation: bool | None = Field(
        None, validation_alias=AliasChoices("use_activation", "normalize", "activation")
    )
    add_special_tokens: bool = True
    dimensions: Annotated[int, Field(ge=1)] | None = None
    instruction: str | None = None
    truncation_side: Literal["right"] = "right"

    @pydantic.model_validator(mode="after")
    def _check_lacked(self) -> Self:
        for name in filter((self.model_extra or {}).get, _LACKED):
            raise RequestError(name, f"is not supported; {_LACKED[name]}")
        return self

    @pydantic.field_validator("truncate_prompt_tokens")
    @classmethod
    def _not_zero(cls, count: int | None) -> int | None:
        if count == 0:
            raise ValueError("must be at least 1, or -1 for the model's limit")
        return count

    @property
    def options(self) -> Options:
        return Options(
            self.truncate_prompt_tokens,
            self.use_activation,
            self.add_special_tokens,
            self.dimensions,
            self.instruction,
        )


class EmbeddingsBody(RetrievalFields):
    input: Annotated[list[str | list[int]], pydantic.PlainValidator(as_prompts)]
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "little"
    instruction: None = None


def _as_text(document: Any) -> Any:
    """Cohere's and Jina's clients may send an object."""
    return document.get("text") if isinstance(document, dict) else document


class RerankBody(RetrievalFields):
    query: str
    documents: Annotated[
        Items[Annotated[str, pydantic.BeforeValidator(_as_text)]],
        Field(min_length=1),
        at_most(MAX_ALL_CHOICES, "documents"),
    ]
    top_n: Annotated[int, Field(ge=0)] = 0
    return_documents: bool = True
    dimensions: None = None
