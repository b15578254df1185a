"""The request fields that give a reply structure: formats, grammars and tools."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from jaxserve.api.base_schema import Items, Schema
from jaxserve.api.json_body import check_shape, loads
from jaxserve.errors import RequestError
from jaxserve.request import Grammar
from jaxserve.text import grammar
from jaxserve.text.tokenizer import MAX_CHARACTERS
from jaxserve.text.tools.call_format import Tool

MAX_TOOLS = 2048
ANY_OBJECT = {"type": "object"}
FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]


def _decode_object(text: Any) -> Any:
    """For fields that hold a JSON object, or its text."""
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


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @pydantic.model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema goes with the type json_schema, and only with it")
        return self

    def grammar(self) -> Grammar | None:
        if self.type == "text":
            return None
        schema = self.json_schema.content if self.json_schema else ANY_OBJECT
        return grammar.from_json_schema("response_format", schema)


class StructuredOutputs(Schema):
    model_config = pydantic.ConfigDict(extra="forbid")

    json_schema: Annotated[dict[str, Any], pydantic.BeforeValidator(_decode_object)] | None = Field(
        None, alias="json"
    )
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[Items[str], Field(min_length=1)] | None = None
    source: str | None = Field(None, alias="grammar")
    disable_any_whitespace: bool = False
    whitespace_pattern: str = grammar.BOUNDED_WHITESPACE
    disable_additional_properties: Literal[False] = False

    @pydantic.model_validator(mode="after")
    def _check_one(self) -> Self:
        given = [self.json_schema, self.json_object or None, self.regex, self.choice, self.source]
        if sum(option is not None for option in given) != 1:
            raise ValueError("needs exactly one of json, json_object, regex, choice and grammar")
        return self

    def grammar(self) -> Grammar:
        param = "structured_outputs"
        if self.regex is not None:
            return grammar.from_regex(param, self.regex)
        if self.choice is not None:
            return grammar.from_choices(param, self.choice)
        if self.source is not None:
            return grammar.from_lark_or_gbnf(param, self.source)
        schema = ANY_OBJECT if self.json_schema is None else self.json_schema
        whitespace = None if self.disable_any_whitespace else self.whitespace_pattern
        return grammar.from_json_schema(param, schema, whitespace)


class Function(Schema):
    name: FunctionName
    parameters: dict[str, Any] = {}
    strict: bool = False


class ToolSpec(Schema):
    """Also the form in which `tool_choice` names a function."""

    type: Literal["function"] = "function"
    function: Function
    _as_given: dict[str, Any]

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _remember(cls, fields: Any, validate: Any) -> Any:
        tool = validate(fields)
        tool._as_given = fields
        return tool

    def for_template(self) -> dict[str, Any]:
        """With its keys in the client's order, since the template prints them."""
        return self._as_given

    def tool(self) -> Tool:
        return Tool(self.function.name, self.function.parameters, self.function.strict)


class CalledFunction(Schema):
    name: str
    arguments: dict[str, Any] = {}

    @pydantic.field_validator("arguments", mode="before")
    @classmethod
    def _decode_once(cls, arguments: Any) -> Any:
        return (
            {}
            if isinstance(arguments, str) and not arguments.strip()
            else _decode_object(arguments)
        )


class PastCall(Schema):
    type: Literal["function"] = "function"
    function: CalledFunction
