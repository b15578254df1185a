"""The body of /v1/responses. Nothing is stored, so each request brings the whole history."""

import functools
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

import pydantic
from pydantic import Field

from jaxserve.api.base_schema import Items, Schema, at_most
from jaxserve.api.message_schemas import MAX_PARTS, CalledFunction
from jaxserve.api.schemas import SingleTurnBody
from jaxserve.api.structure_schemas import ResponseFormat
from jaxserve.api.tool_schemas import MAX_TOOLS, ToolChoice, ToolSpec, described
from jaxserve.api.transcript import Image, Part, Transcript
from jaxserve.errors import RequestError
from jaxserve.tasks.chat import ChatInput
from jaxserve.tasks.generation import FieldNames
from jaxserve.text.conversation import Chat
from jaxserve.text.tools.call_format import ToolUse

_OWN_TOOLS = ("function", "custom", "namespace")
_UNASKED = ("web_search", "image_generation")  # Codex offers these by itself, and a 400 stops it


class Content(Schema):
    type: Literal[
        "input_text",
        "output_text",
        "text",
        "refusal",
        "reasoning_text",
        "summary_text",
        "input_image",
    ]
    text: str = Field("", validation_alias=pydantic.AliasChoices("text", "refusal"))
    image_url: str = ""
    detail: Literal["auto", "low", "high", "original"] = "auto"

    @property
    def part(self) -> Part:
        return Image(self.image_url, self.detail) if self.type == "input_image" else self.text


Contents = Annotated[
    Items[Content],
    pydantic.BeforeValidator(lambda x: [{"type": "text", "text": x}] if isinstance(x, str) else x),
]


class Tool(Schema):
    type: str
    name: str = ""
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: dict[str, Any] = {}
    tools: Items["Tool"] = []

    @pydantic.model_validator(mode="after")
    def _check_type(self) -> Self:
        if self.type not in _OWN_TOOLS and not self.type.startswith(_UNASKED):
            raise ValueError(
                f"a tool of type {self.type:.40} is not supported; use function or custom"
            )
        if self.type in _OWN_TOOLS and not self.name:
            raise ValueError("a tool needs a name beside its type, not in an object as in chat")
        return self

    def spec(self, name: str) -> ToolSpec:
        """A custom tool is a function of one string. Only a regex can be enforced inside it."""
        if self.type == "function":
            return described(name, self.description, self.parameters, self.strict)
        text, rules, description = (
            {"type": "string"},
            self.format.get("definition"),
            self.description,
        )
        if rules and self.format.get("syntax") == "regex":
            text["pattern"] = f"^(?:{rules})$"
        elif rules:
            description += f"\n\nThe input must match this Lark grammar:\n{rules}"
        own = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return described(name, description, own | {"additionalProperties": False}, True)


class Offered(NamedTuple):
    tool: Tool
    namespace: str | None


class InputItem(Schema):
    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "custom_tool_call",
        "function_call_output",
        "custom_tool_call_output",
        "additional_tools",
        "web_search_call",
        "image_generation_call",
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Contents = []
    summary: Contents = []
    output: Contents = []
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: Any = None
    input: str = ""
    tools: Items[Tool] = []

    @pydantic.model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.type == "message" and not self.role:
            raise ValueError("a message needs a role")
        return self

    def add_to(self, transcript: Transcript) -> None:
        name = full_name(self.namespace, self.name)
        if self.type == "message" and self.role:
            transcript.say(self.role, (each.part for each in self.content))
        elif self.type == "reasoning":
            transcript.think("\n".join(each.text for each in self.content or self.summary))
        elif self.type == "function_call":
            transcript.call(self.call_id, name, CalledFunction(arguments=self.arguments).arguments)
        elif self.type == "custom_tool_call":
            transcript.call(self.call_id, name, {"input": self.input})
        elif self.type.endswith("_output"):
            transcript.say("tool", (each.part for each in self.output), tool_call_id=self.call_id)


class TextOptions(Schema):
    format: ResponseFormat = ResponseFormat(type="text")


class ResponsesBody(SingleTurnBody):
    input: Annotated[
        Items[InputItem],
        pydantic.BeforeValidator(
            lambda x: [{"role": "user", "content": x}] if isinstance(x, str) else x
        ),
        at_most(MAX_PARTS, "items"),
    ]
    instructions: str | None = None
    tools: Annotated[Items[Tool], at_most(MAX_TOOLS, "tools")] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    include: Items[str] = []
    metadata: dict[str, Any] = {}

    @pydantic.model_validator(mode="after")
    def _check_stateless(self) -> Self:
        for name in filter(
            (self.model_extra or {}).get,
            ("previous_response_id", "conversation", "background", "prompt"),
        ):
            raise RequestError(name, "is not supported: nothing is stored, so send the whole input")
        if "message.output_text.logprobs" in self.include:
            raise RequestError(
                "include", "logprobs are not supported here; use /v1/chat/completions"
            )
        if self.text.format.type != "text":
            if self.structured_outputs.is_given:
                raise RequestError("structured_outputs", "cannot be combined with text.format")
            self.response_format = self.text.format
        return self

    @functools.cached_property
    def offered(self) -> dict[str, Offered]:
        """By the name that the model sees."""
        found: dict[str, Offered] = {}
        for each in _flattened(
            [*self.tools, *(tool for item in self.input for tool in item.tools)]
        ):
            if found.setdefault(full_name(each.namespace, each.tool.name), each) != each:
                raise RequestError("tools", "two functions have the same name")
        if len(found) > MAX_TOOLS:
            raise RequestError("tools", f"has {len(found):,} tools; the limit is {MAX_TOOLS:,}")
        return found

    @functools.cached_property
    def _specs(self) -> list[ToolSpec]:
        return [each.tool.spec(name) for name, each in self.offered.items()]

    def _conversation(self, variables: dict[str, Any]) -> Chat:
        transcript = Transcript()
        if self.instructions:
            transcript.say("system", [self.instructions])
        for item in self.input:
            item.add_to(transcript)
        tools = [spec.for_template() for spec in self._specs]
        return Chat(transcript.messages, tools, variables, images=transcript.images)

    def chat_input(self, defaults: Mapping[str, Any], compresses: bool) -> ChatInput:
        names = FieldNames("input", "max_output_tokens")
        return super().chat_input(defaults, compresses)._replace(names=names)

    def tool_use(self) -> ToolUse | None:
        choice = self.tool_choice
        if isinstance(choice, dict) and isinstance(listed := choice.get("tools"), list):
            choice = choice | {"tools": [_named(each) for each in listed if not _is_unasked(each)]}
        return ToolChoice.read(_named(choice)).use(self._specs, self.parallel_tool_calls, False)


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _is_unasked(choice: Any) -> bool:
    return isinstance(choice, dict) and str(choice.get("type")).startswith(_UNASKED)


def _named(choice: Any) -> Any:
    if isinstance(choice, dict) and "name" in choice:
        return {"name": full_name(str(choice.get("namespace") or ""), str(choice["name"]))}
    return choice


def _flattened(tools: list[Tool], namespace: str | None = None) -> Iterator[Offered]:
    for tool in tools:
        if tool.type == "namespace":
            members = [*_flattened(tool.tools, tool.name)]
            if members and tool.description:  # once, so that the prompt grows by its length alone
                first = members[0].tool
                text = f"{tool.name}: {tool.description}\n\n{first.description}"
                members[0] = members[0]._replace(
                    tool=first.model_copy(update={"description": text})
                )
            yield from members
        elif tool.type in _OWN_TOOLS:
            yield Offered(tool, namespace)
