"""The body of /v1/responses. By now `store.py` has put stored items into its input."""

import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

import pydantic
from pydantic import Field

from jaxserve.errors import RequestError
from jaxserve.frontend.protocols.base_schema import OR_TEXT, Items, Schema, at_most
from jaxserve.frontend.protocols.message_schemas import (
    MAX_PARTS,
    CalledFunction,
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
from jaxserve.frontend.tasks.request_builder import FieldNames
from jaxserve.text.chat.prompt import Attachment, Chat
from jaxserve.text.chat.reasoning import Effort
from jaxserve.text.chat.tools.call_format import ToolUse

_SUPPORTED_TOOLS = ("function", "custom", "namespace")
_SUPPORTED_ITEMS: tuple[str, ...] = (
    "message",
    "reasoning",
    "additional_tools",
    "configuration_update",
)
_SUPPORTED_ITEMS += (
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
)
_BUILT_IN_ITEM = re.compile(r"\w{1,40}_(call|output)|mcp_\w{1,40}")
_ATTACHED = {f"input_{kind}": kind for kind in ("image", "file", "audio", "video")}


class Content(Schema):
    type: Literal[
        "input_text",
        "output_text",
        "text",
        "refusal",
        "reasoning_text",
        "summary_text",
        "input_image",
        "input_file",
        "input_audio",
        "input_video",
    ]
    text: str = Field("", validation_alias=pydantic.AliasChoices("text", "refusal"))
    image_url: str = ""
    detail: Literal["auto", "low", "high", "original"] = "auto"

    @property
    def part(self) -> Part:
        kind = _ATTACHED.get(self.type)
        return Attachment(self.image_url, self.detail, kind) if kind else self.text


Contents = Annotated[
    Items[Content],
    pydantic.BeforeValidator(lambda x: [{"type": "text", "text": x}] if isinstance(x, str) else x),
    OR_TEXT,
]


class Tool(Schema):
    """A function, a custom tool, a namespace of tools, or a built-in tool.

    A built-in tool is ignored, since Codex offers some by itself and a 400 would stop it.
    """

    type: str
    name: str = ""
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: dict[str, Any] = {}
    tools: Items["Tool"] = []

    @pydantic.model_validator(mode="after")
    def _check_type(self) -> Self:
        if self.type in _SUPPORTED_TOOLS and not self.name:
            raise ValueError("a tool needs a name beside its type, not in an object as in chat")
        return self

    def spec(self, name: str) -> ToolSpec:
        """The tool as a function. A custom tool takes one string, and only a regex is enforced."""
        if self.type == "function":
            return function_spec(name, self.description, self.parameters, self.strict)
        text, rules, description = (
            {"type": "string"},
            self.format.get("definition"),
            self.description,
        )
        if rules and self.format.get("syntax") == "regex":
            text["pattern"] = f"^(?:{rules})$"
        elif rules:
            description += f"\n\nThe input must match this Lark grammar:\n{rules}"
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return function_spec(name, description, parameters | {"additionalProperties": False}, True)


class NamespacedTool(NamedTuple):
    tool: Tool
    namespace: str | None


class Reasoning(Schema):
    effort: Effort | None = None


class InputItem(Schema):
    """An item of the history, of any type. Each type uses only some of the fields."""

    type: str = "message"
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
    encrypted_content: str = ""
    reasoning: Reasoning = Reasoning()  # of a configuration_update

    @pydantic.model_validator(mode="before")
    @classmethod
    def _as_function(cls, item: Any) -> Any:
        """Read a built-in tool's call or output, in another server's history, as a function's."""
        kind = item.get("type") if isinstance(item, dict) else None
        if (
            not isinstance(kind, str)
            or kind in _SUPPORTED_ITEMS
            or not _BUILT_IN_ITEM.fullmatch(kind)
        ):
            return item
        call_id = item.get("call_id") or (item.get("id") if kind.endswith("_output") else None)
        if not call_id or item.get("execution") == "server":  # that server ran it
            tools = item.get("tools") if kind == "tool_search_output" else None
            return {"type": "additional_tools", "tools": tools}
        if kind.endswith("_call"):
            arguments = item.get("action") or item.get("operation") or item.get("arguments")
            named = {"name": kind.removesuffix("_call"), "arguments": arguments}
            return {"type": "function_call", "call_id": call_id, **named}
        match output := item.get("output") or "":
            case {"image_url": url}:
                output = [{"type": "input_image", "image_url": url}]
            case list() | dict():
                output = json.dumps(output, ensure_ascii=False)
        fields = {"call_id": call_id, "output": output, "tools": item.get("tools")}
        return {"type": "function_call_output", **fields}

    @pydantic.field_validator("output", mode="before")
    @classmethod
    def _any_part(cls, output: Any) -> Any:
        return with_others_as_text(output, get_args(Content.model_fields["type"].annotation))

    @pydantic.model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.type not in _SUPPORTED_ITEMS:
            raise ValueError(f"an item of type {self.type[:40]!a} is not supported")
        if self.type == "message" and not self.role:
            raise ValueError("a message needs a role")
        has_content = "content" in self.model_fields_set
        if self.type == "message" and self.role != "assistant" and not has_content:
            raise ValueError("a message needs content")
        return self

    def add_to(self, transcript: Transcript, announcements: Sequence[str]) -> None:
        """Append this item. `announcements` tell the model of the tools that the item brings."""
        name = full_name(self.namespace, self.name)
        if self.type == "message" and self.role:
            transcript.say(self.role, (each.part for each in self.content))
        elif self.type == "reasoning":
            text, summary = (
                "\n".join(x.text for x in contents) for contents in (self.content, self.summary)
            )
            transcript.think(text or unsealed(self.encrypted_content) or summary)
        elif self.type == "function_call":
            transcript.call(self.call_id, name, CalledFunction(arguments=self.arguments).arguments)
        elif self.type == "custom_tool_call":
            transcript.call(self.call_id, name, {"input": self.input})
        elif self.type.endswith("_output"):
            parts = [each.part for each in self.output if each.part or not announcements]
            transcript.say("tool", [*parts, *announcements], tool_call_id=self.call_id)
        elif announcements:
            transcript.say("system", announcements)


class TextOptions(Schema):
    format: ResponseFormat = ResponseFormat(type="text")


class ResponsesBody(SingleTurnBody):
    input: Annotated[
        Items[InputItem],
        pydantic.BeforeValidator(
            lambda x: [{"role": "user", "content": x}] if isinstance(x, str) else x
        ),
        at_most(MAX_PARTS, "items"),
        OR_TEXT,
    ]
    instructions: str | None = None
    tools: Annotated[Items[Tool], at_most(MAX_TOOLS, "tools")] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    include: Items[str] = []
    metadata: dict[str, Any] = {}
    previous_response_id: str | None = None
    store: bool = True
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    @pydantic.model_validator(mode="after")
    def _check_supported(self) -> Self:
        for name in filter(
            (self.model_extra or {}).get,
            ("conversation", "background", "prompt"),
        ):
            raise RequestError(name, "is not supported; send the input, or previous_response_id")
        if "message.output_text.logprobs" in self.include:
            raise RequestError(
                "include", "logprobs are not supported here; use /v1/chat/completions"
            )
        if self.text.format.type != "text":
            if self.structured_outputs.is_given:
                raise RequestError("structured_outputs", "cannot be combined with text.format")
            self.response_format = self.text.format
        efforts = (item.reasoning.effort for item in reversed(self.input))
        self.reasoning_effort = next(filter(None, efforts), self.reasoning_effort)
        return self

    @functools.cached_property
    def offered(self) -> dict[str, NamespacedTool]:
        """All tools, those that input items bring included, by the name that the model sees."""
        by_name: dict[str, NamespacedTool] = {}
        for entry in _flattened(self.tools):
            if by_name.setdefault(full_name(entry.namespace, entry.tool.name), entry) != entry:
                raise RequestError("tools", "two functions have the same name")
        for entry in _flattened([tool for item in self.input for tool in item.tools]):
            by_name.setdefault(
                full_name(entry.namespace, entry.tool.name), entry
            )  # repeats are fine
        if len(by_name) > MAX_TOOLS:
            raise RequestError("tools", f"has {len(by_name):,} tools; the limit is {MAX_TOOLS:,}")
        return by_name

    @functools.cached_property
    def _specs(self) -> list[ToolSpec]:
        return [each.tool.spec(name) for name, each in self.offered.items()]

    def _conversation(self, variables: dict[str, Any]) -> Chat:
        transcript = Transcript()
        if self.instructions:
            transcript.say("system", [self.instructions])
        unseen = {spec.function.name: spec for spec in self._specs}

        def new_among(tools: list[Tool]) -> list[ToolSpec]:
            names = (full_name(each.namespace, each.tool.name) for each in _flattened(tools))
            return [unseen.pop(name) for name in names if name in unseen]

        prompt_specs, has_begun = new_among(self.tools), False
        for item in self.input:
            has_begun = has_begun or item.role in ("user", "assistant")
            new_specs = new_among(item.tools)
            is_announced = bool(new_specs and prompt_specs and has_begun)
            prompt_specs += [] if is_announced else new_specs
            item.add_to(transcript, [announcement(new_specs)] if is_announced else [])
        tools = [spec.for_template() for spec in prompt_specs]
        return Chat(transcript.messages, tools, variables, attachments=transcript.attachments)

    def chat_input(self, defaults: Mapping[str, Any], compresses: bool) -> ChatInput:
        names = FieldNames("input", "max_output_tokens")
        return super().chat_input(defaults, compresses)._replace(names=names)

    def tool_use(self) -> ToolUse | None:
        choice = self.tool_choice
        if isinstance(choice, dict) and isinstance(allowed := choice.get("tools"), list):
            choice = choice | {
                "tools": [_named(each) for each in allowed if not _is_built_in(each)]
            }
        elif _is_built_in(choice):
            raise RequestError("tool_choice", "demands a built-in tool, which this server lacks")
        return ToolChoice.read(_named(choice)).use(self._specs, self.parallel_tool_calls, False)


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _is_built_in(choice: Any) -> bool:
    others = (*_SUPPORTED_TOOLS, "allowed_tools", "none", "auto", "required", "any", "tool", None)
    return isinstance(choice, dict) and choice.get("type") not in others


def _named(choice: Any) -> Any:
    if isinstance(choice, dict) and "name" in choice:
        return {"name": full_name(str(choice.get("namespace") or ""), str(choice["name"]))}
    return choice


def _flattened(tools: list[Tool], namespace: str | None = None) -> Iterator[NamespacedTool]:
    """Yield the supported tools, with each namespace replaced by its members."""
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
        elif tool.type in _SUPPORTED_TOOLS:
            yield NamespacedTool(tool, namespace)
