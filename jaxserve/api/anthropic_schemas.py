"""The bodies of /v1/messages and /v1/messages/count_tokens."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from jaxserve.api.base_schema import Items, Schema, at_most
from jaxserve.api.message_schemas import MAX_MESSAGES, check_totals
from jaxserve.api.schemas import SingleTurnBody
from jaxserve.api.structure_schemas import ResponseFormat
from jaxserve.api.tool_schemas import MAX_TOOLS, ToolChoice, ToolSpec, described
from jaxserve.api.transcript import Image, Part, Transcript
from jaxserve.errors import RequestError
from jaxserve.tasks.chat import ChatInput
from jaxserve.text.conversation import Chat
from jaxserve.text.tools.call_format import ToolUse

# This line differs each time, and would defeat the prefix cache.
_BILLING = re.compile(r"\Ax-anthropic-billing-header.*\n*")
_AS_BLOCKS = pydantic.BeforeValidator(
    lambda x: [{"type": "text", "text": x}] if isinstance(x, str) else x
)


class Source(Schema):
    type: Literal["base64", "url", "text"]
    media_type: str = ""
    data: str = ""
    url: str = ""


class Block(Schema):
    type: Literal[
        "text",
        "image",
        "document",
        "thinking",
        "redacted_thinking",
        "tool_use",
        "tool_result",
        "tool_reference",
        "search_result",
        "tool_addition",
    ]
    text: str = ""
    thinking: str = ""
    source: Source | str | None = None  # a search result's is its address
    title: str = ""
    context: str = ""
    id: str = ""
    name: str = Field("", validation_alias=pydantic.AliasChoices("name", "tool_name"))
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: Annotated[Items["Block"], _AS_BLOCKS] = []
    is_error: bool = False
    tool: dict[str, Any] = {}

    @pydantic.model_validator(mode="after")
    def _check_source(self) -> Self:
        kinds = {"image": ("base64", "url"), "document": ("text",)}.get(self.type)
        if kinds and not (isinstance(self.source, Source) and self.source.type in kinds):
            raise ValueError(f"a block of type {self.type} needs a source of type {kinds[0]}")
        if self.type == "tool_addition" and self.tool.get("type") != "tool_reference":
            raise ValueError("a tool_addition must be a tool_reference to one of `tools`")
        return self

    def parts(self) -> Iterator[Part]:
        if self.type == "image" and isinstance(source := self.source, Source):
            yield Image(source.url or f"data:{source.media_type};base64,{source.data}")
        elif self.type in ("document", "search_result"):
            body = self.source.data if isinstance(self.source, Source) else self.source
            yield from filter(None, (self.title, self.context, body))
            yield from (part for block in self.content for part in block.parts())
        elif self.type in ("text", "tool_reference"):
            yield self.text or self.name


Blocks = Annotated[Items[Block], _AS_BLOCKS]


class Message(Schema):
    role: Literal["user", "assistant", "system"]
    content: Blocks

    def add_to(self, transcript: Transcript) -> None:
        """Results come before the text beside them, since they answer the turn before."""
        for block in self.content:
            if block.type == "tool_result":
                parts = [part for each in block.content for part in each.parts()]
                transcript.say(
                    "tool", ["Error:"] * block.is_error + parts, tool_call_id=block.tool_use_id
                )
            elif block.type == "tool_use":
                transcript.call(block.id, block.name, block.input)
            elif block.type == "thinking":
                transcript.think(block.thinking)
        parts = [part for block in self.content for part in block.parts()]
        if parts or not self.content:
            transcript.say(self.role, parts)


class Tool(Schema):
    type: str = "custom"
    name: str
    description: str = ""
    input_schema: dict[str, Any] = {}
    strict: bool = False

    @pydantic.field_validator("type")
    @classmethod
    def _check_type(cls, kind: str) -> str:
        if kind != "custom":
            raise ValueError(f"the built-in tool {kind:.40} is not supported; give an input_schema")
        return kind


class OutputConfig(Schema):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: ResponseFormat | None = None


class CountBody(SingleTurnBody):
    messages: Annotated[
        Items[Message],
        Field(min_length=1),
        pydantic.BeforeValidator(check_totals),
        at_most(MAX_MESSAGES, "messages"),
    ]
    system: Blocks = []
    tools: Annotated[Items[Tool], at_most(MAX_TOOLS, "tools")] = []
    tool_choice: ToolChoice = ToolChoice()
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = None  # its earlier place

    @pydantic.field_validator("model")
    @classmethod
    def _any_claude(cls, name: str | None) -> str | None:
        """Claude Code asks for its own small model even when it is told to use another."""
        return None if name and name.startswith("claude-") else name

    @pydantic.model_validator(mode="after")
    def _read_output_config(self) -> Self:
        self.reasoning_effort = self.reasoning_effort or self.output_config.effort
        if form := self.output_config.format or self.output_format:
            if self.structured_outputs.is_given:
                raise RequestError("structured_outputs", "cannot be combined with a format")
            self.response_format = form
        return self

    @functools.cached_property
    def _specs(self) -> list[ToolSpec]:
        return [described(t.name, t.description, t.input_schema, t.strict) for t in self.tools]

    def _conversation(self, variables: dict[str, Any]) -> Chat:
        transcript = Transcript()
        if system := [*filter(None, (_BILLING.sub("", block.text) for block in self.system))]:
            transcript.say("system", system)
        for message in self.messages:
            message.add_to(transcript)
        messages, tools = transcript.messages, [spec.for_template() for spec in self._specs]
        continues = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        return Chat(messages, tools, variables, not continues, False, continues, transcript.images)

    def tool_use(self) -> ToolUse | None:
        return self.tool_choice.use(self._specs, True, False)


class MessagesBody(CountBody):
    max_tokens: Annotated[int, Field(ge=1)]

    def chat_input(self, defaults: Mapping[str, Any], compresses: bool) -> ChatInput:
        """Claude Code asks for tens of thousands of tokens, whatever the window."""
        return super().chat_input(defaults, compresses)._replace(clamps_budget=True)
