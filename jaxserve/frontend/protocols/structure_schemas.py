"""The request fields that give a reply the form of JSON or of a grammar."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from jaxserve.errors import RequestError
from jaxserve.frontend.protocols.base_schema import Items, Schema
from jaxserve.frontend.protocols.json_reader import check_shape, loads
from jaxserve.request import Grammar
from jaxserve.text.grammar import lark_writer
from jaxserve.text.grammar.schemas.json_grammar import JsonAnswer
from jaxserve.text.grammar.schemas.rewriting import Policy
from jaxserve.text.tokenizer.tokenizer import MAX_CHARACTERS

ANY_OBJECT = {"type": "object"}
_OTHER_CONSTRAINTS = (
    "response_schema",
    "properties",
    "value",
    "regex",
    "pattern",
    "grammar",
    "json",
)


def decode_object(text: Any) -> Any:
    """Parse a field that may hold JSON as text, within limits. Other values pass unchanged."""
    if not isinstance(text, str):
        return text
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"is over the limit of {MAX_CHARACTERS:,} characters")
    try:
        decoded = loads(text)
    except RequestError:
        raise
    except ValueError as error:
        raise ValueError(f"is not valid JSON: {error}") from None
    check_shape([decoded])
    return decoded


class NamedSchema(Schema):
    content: dict[str, Any] = Field(alias="schema")
    strict: bool = False


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    strict: bool = False

    @pydantic.model_validator(mode="before")
    @classmethod
    def _flat_schema(cls, fields: Any) -> Any:
        """Accept a schema beside the type, as llama.cpp, Together and the Responses API have it."""
        if not isinstance(fields, dict) or fields.get("schema") is None:
            return fields
        if fields.get("json_schema") is not None:
            raise ValueError("cannot have both schema and json_schema")
        return {"type": fields.get("type"), "json_schema": fields}

    @pydantic.model_validator(mode="after")
    def _check_schema(self) -> Self:
        if self.type == ("text" if self.json_schema else "json_schema"):
            raise ValueError("the type json_schema needs a schema, and text cannot have one")
        for name in filter((self.model_extra or {}).get, _OTHER_CONSTRAINTS):
            raise ValueError(f"{name} is not supported here; use schema, or structured_outputs")
        return self

    @property
    def is_strict(self) -> bool:
        return self.strict or bool(self.json_schema and self.json_schema.strict)


class StructuredOutputs(Schema):
    """vLLM's `structured_outputs`: at most one constraint, and the options for JSON."""

    model_config = pydantic.ConfigDict(extra="forbid")

    json_schema: Annotated[dict[str, Any], pydantic.BeforeValidator(decode_object)] | None = Field(
        None, alias="json"
    )
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[Items[str], Field(min_length=1)] | None = None
    source: str | None = Field(None, alias="grammar")
    disable_any_whitespace: bool = False
    whitespace_pattern: str = lark_writer.BOUNDED_WHITESPACE
    disable_additional_properties: bool = False

    @pydantic.model_validator(mode="after")
    def _check_one(self) -> Self:
        if sum(option is not None for option in self._constraints) > 1:
            raise ValueError("needs exactly one of json, json_object, regex, choice and grammar")
        return self

    @property
    def is_given(self) -> bool:
        return any(option is not None for option in self._constraints)

    @property
    def _constraints(self) -> list[Any]:
        return [self.json_schema, self.json_object or None, self.regex, self.choice, self.source]

    def grammar(self, form: ResponseFormat) -> Grammar | JsonAnswer | None:
        """The constraint that this or `response_format` sets. The JSON options apply to both."""
        param, schema = "structured_outputs", self.json_schema
        if self.regex is not None:
            return lark_writer.from_regex(param, self.regex)
        if self.choice is not None:
            return lark_writer.from_choices(param, self.choice)
        if self.source is not None:
            return lark_writer.from_lark_or_gbnf(param, self.source)
        if form.type != "text":
            param, schema = (
                "response_format",
                form.json_schema.content if form.json_schema else None,
            )
        elif not self.is_given:
            return None
        return JsonAnswer(
            param,
            ANY_OBJECT if schema is None else schema,
            Policy(form.is_strict, closes_objects=self.disable_additional_properties),
            None if self.disable_any_whitespace else self.whitespace_pattern,
        )
