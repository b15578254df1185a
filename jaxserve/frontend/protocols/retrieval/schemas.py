"""The bodies of the routes that embed and score, as OpenAI, vLLM, Cohere and Jina have them."""

import itertools
from collections import ChainMap
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

import pydantic
from pydantic import Field

from jaxserve.errors import RequestError
from jaxserve.frontend.protocols.base_schema import MAX_FIELDS, OR_TEXT, Items, at_most
from jaxserve.frontend.protocols.schemas import Prompts, ScheduledBody
from jaxserve.frontend.tasks.retrieval import Options
from jaxserve.request import MAX_ALL_CHOICES

_NAMES = {
    **dict.fromkeys(("normalize", "normalized", "activation", "softmax"), "use_activation"),
    "output_dimension": "dimensions",
    "embedding_type": "encoding_format",
    "max_tokens": "truncate_prompt_tokens",
    "max_doc_length": "max_tokens_per_doc",
    "instruct": "instruction",
    "top_k": "top_n",
    "return_text": "return_documents",
}
_TRUNCATES = ("truncate", "truncation")
_PREFIX = "write the model's prefix in the text"
# What is not implemented -> the values that ask for nothing, and what to do instead.
_UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    **dict.fromkeys(("prompt_name", "input_type", "task"), (("",), _PREFIX)),
    "rank_fields": (([], ["text"]), "join those fields into each document's text"),
    "max_chunks_per_doc": ((), "split long documents, or use max_tokens_per_doc"),
    "overlap_tokens": ((0,), "split long documents, or use max_tokens_per_doc"),
    "relevant_spans": (({"mode": "disabled"},), "a document gets one score"),
    "return_embeddings": ((False,), "use /v1/embeddings, with an embedding model"),
    "embedding_types": ((["float"],), "use encoding_format"),
    "output_dtype": (("float",), "embeddings are float32"),
    "embd_normalize": ((), "use use_activation"),
    "padding": (("do_not_pad", False), "inputs are never padded"),
    "return_tokenized_input": ((False,), "use /tokenize"),
    **dict.fromkeys(
        ("late_chunking", "return_multivector", "return_sparse", "late_interaction_params"),
        ((False,), "each input gets one dense vector, by itself"),
    ),
    **dict.fromkeys(
        ("messages", "texts", "inputs"), ((), "send plain texts as input or documents")
    ),
    "add_generation_prompt": ((False,), "the model's own files say how a prompt ends"),
    **dict.fromkeys(("pooling_params", "additional_data"), (({},), "send each field by itself")),
}
_NOT_TEXT = ("image", "image_url", "video", "audio", "pdf")  # keys of a document
COHERE_TOKENS_PER_DOC = 4096


def _normalise(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield our fields that one field of a request sets, or refuse it."""
    if name in _UNSUPPORTED:
        harmless, remedy = _UNSUPPORTED[name]
        if value not in harmless:
            raise RequestError(name, f"is not supported; {remedy}")
    elif name in _TRUNCATES:
        if value not in (True, False, "START", "END", "NONE", "disabled"):
            raise RequestError(name, "must be true, false, START, END or NONE")
        yield "truncate", value in (True, "START", "END")
        if value in ("START", "END"):
            yield "truncation_side", "left" if value == "START" else "right"
    elif name == "truncation_direction":
        yield "truncation_side", str(value).lower()
    elif name == "raw_scores":
        yield "use_activation", not value if isinstance(value, bool) else value
    else:
        yield _NAMES.get(name, name), value


def with_cohere_defaults(fields: dict[str, Any]) -> ChainMap[str, Any]:
    """Add the defaults of Cohere's /v2/rerank, which cuts what is too long unless told not to."""
    defaults: dict[str, Any] = {}
    if all(fields.get(name) is None for name in _TRUNCATES):
        defaults["truncate"] = True
        if fields.get("max_tokens_per_doc") is None and fields.get("max_doc_length") is None:
            defaults["max_tokens_per_doc"] = COHERE_TOKENS_PER_DOC
    return ChainMap(defaults, fields)


class RetrievalFields(ScheduledBody):
    """The options that the embedding and reranking routes share."""

    truncate: bool | None = None
    use_activation: bool | None = None
    add_special_tokens: bool = True
    dimensions: Annotated[int, Field(ge=1)] | None = None
    max_tokens_per_query: Annotated[int, Field(ge=0)] = 0
    max_tokens_per_doc: Annotated[int, Field(ge=0)] = 0
    instruction: str | None = None
    chat_template_kwargs: Annotated[dict[str, Any], at_most(MAX_FIELDS, "keys")] = {}

    _OTHER_ROUTES: ClassVar[tuple[str, ...]] = ("encoding_format", "top_n", "return_documents")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _normalise_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or len(fields) > MAX_FIELDS:
            return fields
        normalised: dict[str, Any] = {}
        for source, source_value in fields.items():
            for name, value in () if source_value is None else _normalise(source, source_value):
                if normalised.setdefault(name, value) != value:
                    raise RequestError(source, f"disagrees with another field that sets {name}")
                if name in cls._OTHER_ROUTES and name not in cls.model_fields:
                    raise RequestError(source, "does not apply here")
        return normalised

    @pydantic.field_validator("chat_template_kwargs")
    @classmethod
    def _plain_values(cls, variables: dict[str, Any]) -> dict[str, Any]:
        variables = {name: value for name, value in variables.items() if value is not None}
        for name, value in variables.items():
            if name in ("messages", "tools"):
                raise ValueError(f"cannot set {name}")
            if name == "instruction" and not isinstance(value, str):
                raise ValueError("instruction must be a string")
            if not isinstance(value, str | int | float):
                raise ValueError(f"{name[:80]!a} must be a string, a number or a boolean")
        return variables

    @property
    def options(self) -> Options:
        return Options(
            truncate_to=self.truncate_prompt_tokens
            or {True: -1, False: 0, None: None}[self.truncate],
            truncation_side=self.truncation_side,
            is_activated=self.use_activation,
            add_special_tokens=self.add_special_tokens,
            cache_salt=self.cache_salt,
            priority=self.priority,
            dimensions=self.dimensions,
            max_tokens_per_query=self.max_tokens_per_query,
            max_tokens_per_doc=self.max_tokens_per_doc,
            instruction=self.instruction,
            chat_template_kwargs=self.chat_template_kwargs,
        )


class EmbeddingsBody(RetrievalFields):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "little"


def _as_text(document: Any) -> Any:
    """A document's text. Cohere's and Jina's clients may send it inside an object."""
    if not isinstance(document, dict):
        return document
    for key in filter(document.get, _NOT_TEXT):
        raise ValueError(f"{key} is not supported; only text is read")
    if "text" not in document:
        raise ValueError("an object must have the key text")
    return document["text"]


Text = Annotated[str, pydantic.BeforeValidator(_as_text)]
Texts = Annotated[
    Items[Text],
    Field(min_length=1),
    at_most(MAX_ALL_CHOICES, "documents"),
    pydantic.BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
    OR_TEXT,
]


class RerankBody(RetrievalFields):
    query: Text
    documents: Texts
    top_n: Annotated[int, Field(ge=0)] = 0
    return_documents: bool = True


class ScoreBody(RetrievalFields):
    """vLLM's /score: one query for all the documents, or one for each."""

    queries: Texts = Field(validation_alias=pydantic.AliasChoices("queries", "text_1", "data_1"))
    documents: Texts = Field(
        validation_alias=pydantic.AliasChoices("documents", "items", "text_2", "data_2")
    )

    @property
    def pairs(self) -> list[tuple[str, str]]:
        if len(self.queries) not in (1, len(self.documents)):
            raise RequestError("queries", "must be one text, or as many as there are documents")
        return [*zip(itertools.cycle(self.queries), self.documents)]
