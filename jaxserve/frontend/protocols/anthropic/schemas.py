"""The bodies of /v1/messages and /v1/messages/count_tokens."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

import pydantic
from pydantic import Field

from jaxserve.errors import RequestError
from jaxserve.frontend.protocols.base_schema import OR_TEXT, Items, Schema, at_most
from jaxserve.frontend.protocols.message_schemas import (
    MAX_MESSAGES,
    check_totals,
    with_others_as_text,
)
from jaxserve.frontend.protocols.schemas import SingleTurnBody
from jaxserve.frontend.protocols.structure_schemas import ResponseFormat
from jaxserve.frontend.protocols.tool_schemas import (
    MAX_TOOLS,
    ToolChoice,
    ToolSpec,
    announcement,
    function_spec,
)
from jaxserve.frontend.protocols.transcript import Part, Transcript, unsealed
from jaxserve.frontend.tasks.chat import ChatInput
from jaxserve.text.chat.prompt import Attachment, Chat
from jaxserve.text.chat.tools.call_format import ToolUse

# A line of the system prompt that differs each time, and would defeat the prefix cache.
_BILLING = re.compile(r"\Ax-anthropic-billing-header.*\n*")
_AS_BLOCKS = pydantic.BeforeValidator(
    lambda x: [{"type": "text", "text": x}] if isinstance(x, str) else x
)


# What Anthropic's own servers did in an earlier turn.
_SERVER_BLOCKS = re.compile(r"(server|mcp)_tool_use|\w+_tool_result|container_upload")
_SERVER_TOOLS = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor")


class _Toolbox(NamedTuple):
    """The request's tools by name, and those that are hidden from the model at this point."""

    specs: dict[str, ToolSpec]
    hidden: set[str]

    def add(self, name: str) -> str:
        """Reveal a hidden tool, and return the text that tells the model of it."""
        if name not in self.hidden:
            return ""
        self.hidden.remove(name)
        return announcement([self.specs[name]])

    def remove(self, name: str) -> str:
        """Hide a tool, and return the text that tells the model so."""
        self.hidden.update(self.specs.keys() & {name})
        return f"You can no longer call {name}."


class Source(Schema):
    type: Literal["base64", "url", "file", "text", "content"]
    media_type: str = ""
    data: str = ""
    url: str = ""
    content: Annotated[Items["Block"], _AS_BLOCKS, OR_TEXT] = []


class Block(Schema):
    """A content block of any type. Each type uses only some of the fields."""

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
        "tool_removal",
    ]
    text: str = ""
    thinking: str = ""
    signature: str = ""
    source: Source | str | None = None  # a search result's is its address
    title: str = ""
    context: str = ""
    id: str = ""
    name: str = Field("", validation_alias=pydantic.AliasChoices("name", "tool_name"))
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: Annotated[Items["Block"], _AS_BLOCKS, OR_TEXT] = []
    is_error: bool = False
    status: str = ""
    tool: dict[str, Any] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _in_known_forms(cls, block: Any) -> Any:
        kind = block.get("type") if isinstance(block, dict) else None
        if kind == "tool_result":
            block_types = get_args(cls.model_fields["type"].annotation)
            return block | {"content": with_others_as_text(block.get("content"), block_types)}
        return {"type": "redacted_thinking"} if _SERVER_BLOCKS.fullmatch(str(kind)) else block

    @pydantic.model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.type in ("image", "document") and not isinstance(self.source, Source):
            raise ValueError(f"a block of type {self.type} needs a source")
        if self.type in ("tool_addition", "tool_removal"):
            if self.tool.get("type") != "tool_reference":
                raise ValueError(f"a {self.type} must be a tool_reference to one of `tools`")
            self.name = str(self.tool.get("name") or self.tool.get("tool_name"))
        return self

    def parts(self, tools: _Toolbox) -> Iterator[Part]:
        source = self.source
        if self.type == "image" and isinstance(source, Source):
            yield Attachment(source.url or f"data:{source.media_type};base64,{source.data}")
        elif self.type in ("document", "search_result"):
            yield from filter(None, (self.title, self.context))
            if not isinstance(source, Source):
                yield from filter(None, [source])
            elif source.type in ("text", "content"):
                yield from filter(None, [source.data])
                yield from (part for block in source.content for part in block.parts(tools))
            else:
                yield Attachment(kind="file")
            yield from (part for block in self.content for part in block.parts(tools))
        elif self.type == "tool_reference":
            yield tools.add(self.name) or self.name
        elif self.type == "tool_addition":
            yield from filter(None, [tools.add(self.name)])
        elif self.type == "tool_removal":
            yield tools.remove(self.name)
        elif self.type == "text":
            yield self.text


Blocks = Annotated[Items[Block], _AS_BLOCKS, OR_TEXT]


class OutputConfig(Schema):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: ResponseFormat | None = None


class Message(Schema):
    role: Literal["user", "assistant", "system"]
    content: Blocks = []
    output_config: OutputConfig = OutputConfig()  # of a system message, from there on
    clear_at: Literal["never", "next_user_message"] = "never"

    @pydantic.model_validator(mode="after")
    def _check_content(self) -> Self:
        if not self.model_fields_set & {"content", "output_config"}:
            raise ValueError("a message needs content")
        if self.output_config.format:
            raise ValueError("a format belongs in the request's output_config")
        return self

    def add_to(self, transcript: Transcript, tools: _Toolbox) -> None:
        """Append this message. Tool results go before its text, as they answer the turn before."""
        has_results = False
        for block in self.content:
            if block.type == "tool_result":
                has_results, has_failed = True, block.is_error or block.status == "failed"
                parts = [part for inner in block.content for part in inner.parts(tools)]
                transcript.say(
                    "tool", ["Error:"] * has_failed + parts, tool_call_id=block.tool_use_id
                )
            elif block.type == "tool_use":
                transcript.call(block.id, block.name, block.input)
            elif block.type == "thinking":
                transcript.think(block.thinking or unsealed(block.signature))
        parts = [part for block in self.content for part in block.parts(tools)]
        if has_results:  # Claude Code puts a PDF that its tool has read beside the result
            parts = [p if isinstance(p, str) else p._replace(is_from_tool=True) for p in parts]
        if parts or not (self.content or self.output_config.effort):
            transcript.say(self.role, parts)


class Tool(Schema):
    type: str = "custom"
    name: str
    description: str = ""
    input_schema: dict[str, Any] = {}
    strict: bool = False
    defer_loading: bool = False

    @pydantic.field_validator("type")
    @classmethod
    def _check_type(cls, kind: str) -> str:
        if kind != "custom" and not kind.startswith(_SERVER_TOOLS):
            raise ValueError(
                f"the built-in tool {kind[:40]!a} is not supported; give an input_schema"
            )
        return kind


class CountBody(SingleTurnBody):
    """The body of /v1/messages/count_tokens, which `MessagesBody` extends."""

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
    output_format: ResponseFormat | None = None  # the API's older name for output_config.format

    @pydantic.field_validator("model")
    @classmethod
    def _any_claude(cls, name: str | None) -> str | None:
        """Accept any Claude model's name, since Claude Code always asks for its own small one."""
        return None if name and name.startswith("claude-") else name

    @pydantic.model_validator(mode="after")
    def _read_output_config(self) -> Self:
        efforts = (each.output_config.effort for each in reversed(self.messages))
        effort = next(filter(None, efforts), self.output_config.effort)
        self.reasoning_effort = self.reasoning_effort or effort
        if form := self.output_config.format or self.output_format:
            if self.structured_outputs.is_given:
                raise RequestError("structured_outputs", "cannot be combined with a format")
            self.response_format = form.model_copy(update={"strict": True})  # as Anthropic's is
        return self

    @pydantic.model_validator(mode="after")
    def _check_tools(self) -> Self:
        """Refuse a request with only server tools, whose results the model would make up."""
        if self.tools and not self._specs:
            kind = self.tools[0].type
            cause = f"the built-in tool {kind[:40]!a} is not supported; give an input_schema"
            raise RequestError("tools", cause)
        return self

    @functools.cached_property
    def _specs(self) -> list[ToolSpec]:
        custom = (tool for tool in self.tools if tool.type == "custom")
        return [function_spec(t.name, t.description, t.input_schema, t.strict) for t in custom]

    def _toolbox(self) -> _Toolbox:
        """The tools, with the deferred ones hidden.

        A tool is not hidden if `tool_choice` names it, or if the model has no tool to find it with.
        """
        specs = {spec.function.name: spec for spec in self._specs}
        deferred = specs.keys() & {tool.name for tool in self.tools if tool.defer_loading}
        deferred -= {spec.function.name for spec in self.tool_choice.tools or ()}
        needs_server = any(tool.type.startswith("tool_search") for tool in self.tools)
        return _Toolbox(specs, set() if needs_server or len(deferred) == len(specs) else deferred)

    def _conversation(self, variables: dict[str, Any]) -> Chat:
        transcript, toolbox = Transcript(), self._toolbox()
        tools = [
            spec.for_template() for spec in self._specs if spec.function.name not in toolbox.hidden
        ]
        if system := [*filter(None, (_BILLING.sub("", block.text) for block in self.system))]:
            transcript.say("system", system)
        last_user = max((at for at, m in enumerate(self.messages) if m.role == "user"), default=0)
        for at, message in enumerate(self.messages):
            if message.clear_at == "never" or at >= last_user:
                message.add_to(transcript, toolbox)
        messages, attachments = transcript.messages, transcript.attachments
        continues = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        return Chat(messages, tools, variables, not continues, False, continues, attachments)

    def tool_use(self) -> ToolUse | None:
        blocks = (block for message in self.messages for block in message.content)
        changes = {b.name: b.type for b in blocks if b.type in ("tool_addition", "tool_removal")}
        specs = [spec for spec in self._specs if changes.get(spec.function.name) != "tool_removal"]
        return self.tool_choice.use(specs, True, False)


class MessagesBody(CountBody):
    max_tokens: Annotated[int, Field(ge=1)]

    def chat_input(self, defaults: Mapping[str, Any], compresses: bool) -> ChatInput:
        """Clamp `max_tokens`, since Claude Code asks for tens of thousands whatever the window."""
        return super().chat_input(defaults, compresses)._replace(clamps_budget=True)
