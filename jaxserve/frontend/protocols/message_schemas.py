"""The messages of a conversation, in the forms in which OpenAI-style servers have sent them."""

import contextlib
import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import pydantic

from jaxserve.frontend.protocols.base_schema import OR_TEXT, Items, Schema
from jaxserve.frontend.protocols.structure_schemas import decode_object
from jaxserve.text.chat.prompt import Attachment
from jaxserve.text.tokenizer.tokenizer import MAX_CHARACTERS

MAX_MESSAGES = 2**14
MAX_PARTS = 2**16  # and past calls, of all messages

_REASONING_FIELDS = ["reasoning_content", "reasoning", "reasoning_text", "reasoning_details"]
_REASONING_FIELDS += ["thinking", "thinking_blocks"]
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
# What is attached in other forms than `image_url`, by the type of its part.
_MEDIA_PARTS = {
    **dict.fromkeys(("image", "input_image", "image_file"), "image"),
    **dict.fromkeys(("file", "input_file", "document"), "file"),
    **dict.fromkeys(("audio", "input_audio", "audio_url"), "audio"),
    **dict.fromkeys(("video", "video_url"), "video"),
}
_IMAGE_OPTIONS = ("min_pixels", "max_pixels", "resized_height", "resized_width")


class CalledFunction(Schema):
    name: str = ""
    arguments: dict[str, Any] = {}

    @pydantic.field_validator("arguments", mode="before")
    @classmethod
    def _object_or_nothing(cls, arguments: Any) -> Any:
        """Decode the arguments, which may be encoded twice. Those cut short become `{}`."""
        with contextlib.suppress(ValueError):
            arguments = decode_object(decode_object(arguments))
        return arguments if isinstance(arguments, dict) else {}


class PastCall(Schema):
    """A tool call in an earlier assistant message."""

    type: Literal["function"] = "function"
    function: CalledFunction = CalledFunction()

    @pydantic.model_validator(mode="before")
    @classmethod
    def _as_function(cls, call: Any) -> Any:
        match call:
            case {"custom": {"name": name, "input": text}}:
                function = {"name": name, "arguments": {"input": text}}
                return {**call, "type": "function", "function": function}
            case {"function": dict()}:  # clients that join a stream's strings repeat the type
                return {**call, "type": "function"}
        return call


class ImageUrl(Schema):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


class ContentPart(Schema):
    type: Literal["text", "image_url", "image", "file", "audio", "video"]
    text: str | None = None
    image_url: ImageUrl | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _any_text(cls, part: Any) -> Any:
        match part:
            case str():
                return {"type": "text", "text": part}
            case {"type": str(kind)} if kind in _TEXT_PARTS and _TEXT_PARTS[kind] in part:
                return {**part, "type": "text", "text": part[_TEXT_PARTS[kind]] or ""}
            case {"type": "input_image", "image_url": _}:
                return {**part, "type": "image_url"}
            case {"type": str(kind)} if kind in _MEDIA_PARTS:
                return {"type": _MEDIA_PARTS[kind]}  # no model here reads it
        return part

    @pydantic.field_validator("image_url", mode="before")
    @classmethod
    def _bare_url(cls, image: Any) -> Any:
        return {"url": image} if isinstance(image, str) else image

    @pydantic.model_validator(mode="after")
    def _check_fields(self) -> Self:
        if self.model_fields_set & {"text", "image_url"} != {self.type} & {"text", "image_url"}:
            raise ValueError(f"a part of type {self.type} needs {self.type}, and nothing else")
        for holder in (self, self.image_url or self):
            for name in filter((holder.model_extra or {}).get, _IMAGE_OPTIONS):
                raise ValueError(f"{name} is not supported; use detail or --max-image-pixels")
        return self

    def for_template(self) -> dict[str, Any]:
        return {"type": "text", "text": self.text} if self.type == "text" else {"type": "image"}

    @property
    def attachment(self) -> Attachment:
        image = self.image_url
        return Attachment(image.url, image.detail) if image else Attachment(kind=self.type)


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[ContentPart], OR_TEXT] = []
    tool_calls: Items[PastCall] = []

    @pydantic.model_validator(mode="before")
    @classmethod
    def _in_one_form(cls, fields: Any) -> Any:
        match fields:
            case {"role": "assistant"}:
                return _assistant_turn(fields)
            case {"role": "tool" | "function"}:
                return {**fields, "role": "tool", "content": _result(fields.get("content"))}
        return fields

    @pydantic.field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        if not isinstance(content, str | list):
            raise ValueError("must be a string or a list of parts")
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @pydantic.model_validator(mode="after")
    def _check_content(self) -> Self:
        for name in filter((self.model_extra or {}).get, ("function_call", "images", "tools")):
            raise ValueError(f"a {self.role} message cannot have {name}")
        if self.tool_calls and self.role != "assistant":
            raise ValueError(f"a {self.role} message cannot have tool_calls")
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        if self.attachments and self.role in ("system", "developer"):
            raise ValueError(f"a {self.role} message cannot have images or files")
        return self

    @property
    def attachments(self) -> list[Attachment]:
        return [part.attachment for part in self.content if part.type != "text"]

    def for_template(self) -> dict[str, Any]:
        """The message as templates read it: with no developer role, and text as one string.

        Other keys are passed on.
        """
        calls = [call.model_dump() for call in self.tool_calls]
        parts = [part.for_template() for part in self.content]
        return {
            **(self.model_extra or {}),
            **({"tool_calls": calls} if calls else {}),
            "role": "system" if self.role == "developer" else self.role,
            "content": parts if self.attachments else "\n".join(part["text"] for part in parts),
        }


def _assistant_turn(fields: dict[str, Any]) -> dict[str, Any]:
    """Normalise an assistant message. Its reasoning goes under both names that templates read."""
    turn, content = dict(fields), fields.get("content")
    sources = [fields.get(name) for name in _REASONING_FIELDS]
    if isinstance(content, list):
        sources.append([part for part in content if _is_reasoning(part)])
        turn["content"] = [part for part in content if not (_is_reasoning(part) or _as_call(part))]
        turn["tool_calls"] = turn.get("tool_calls") or [*filter(None, map(_as_call, content))]
    turn["tool_calls"] = turn.get("tool_calls") or []
    if reasoning := next(filter(None, map(_text_in, sources)), None):
        turn["reasoning_content"] = turn["reasoning"] = reasoning
    if not turn.get("content"):
        turn["content"] = _text_in(fields.get("refusal") or fields.get("audio"))
    if (call := turn.pop("function_call", None)) and not turn.get("tool_calls"):
        turn["tool_calls"] = [{"function": call}]
    return turn


def _as_call(part: Any) -> dict[str, Any] | None:
    """Convert a part in Anthropic's `tool_use` form, which LangChain keeps in a history."""
    if isinstance(part, dict) and part.get("type") == "tool_use":
        function = {"name": part.get("name"), "arguments": part.get("input")}
        return {"id": part.get("id"), "function": function}
    return None


def _is_reasoning(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _REASONING_PARTS


def _text_in(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(filter(None, map(_text_in, value)))
    if isinstance(value, dict):
        names = ("text", "thinking", "reasoning", "content", "summary", "transcript")
        return _text_in(next(filter(None, map(value.get, names)), ""))
    return value if isinstance(value, str) else ""


def _result(content: Any) -> Any:
    """Normalise a tool's result, which may be null, or a value that was not made into text."""
    is_parts = isinstance(content, list) and all(map(_is_part, content))
    if content is None or isinstance(content, str) or is_parts:
        return with_others_as_text(content or "", [*_TEXT_PARTS, *_MEDIA_PARTS, "image_url"])
    return json.dumps(content, ensure_ascii=False)


def with_others_as_text(content: Any, part_types: Sequence[str]) -> Any:
    """Replace each part whose type is not in `part_types` by its JSON, as a text part.

    A tool may return parts of any type, such as MCP's resources, and they stay in a history.
    """
    if not isinstance(content, list):
        return content
    return [
        part
        if isinstance(part, dict) and part.get("type") in part_types
        else {"type": "text", "text": json.dumps(part, ensure_ascii=False)}
        for part in content
    ]


def _is_part(part: Any) -> bool:
    """Whether this is a content part, and not just a record that has a `type`.

    A part has its payload under the name of its type.
    """
    kind = part.get("type") if isinstance(part, dict) else None
    is_media = kind in ("image", "audio", "input_image", "input_file") or (
        kind == "document" and "source" in part
    )
    return isinstance(kind, str) and (_TEXT_PARTS.get(kind, kind) in part or is_media)


def check_totals(messages: Any) -> Any:
    """Limit the parts, calls and arguments of all raw messages, before any message is validated."""
    objects = [each for each in _list_or_empty(messages) if isinstance(each, dict)]
    calls = [_list_or_empty(each.get("tool_calls")) for each in objects]
    count = sum(map(len, calls)) + sum(len(_list_or_empty(each.get("content"))) for each in objects)
    if count > MAX_PARTS:
        raise ValueError(f"has {count:,} parts and calls; the limit is {MAX_PARTS:,}")
    functions = (
        call.get("function")
        for message_calls in calls
        for call in message_calls
        if isinstance(call, dict)
    )
    texts = (each.get("arguments") for each in functions if isinstance(each, dict))
    if sum(len(text) for text in texts if isinstance(text, str)) > MAX_CHARACTERS:
        raise ValueError(
            f"its calls' arguments are over the limit of {MAX_CHARACTERS:,} characters"
        )
    return messages


def may_have_images(messages: Any) -> bool:
    """Whether raw messages of any dialect may hold an image, in a tool's result too."""
    level = _list_or_empty(messages)[:MAX_PARTS]
    for _ in range(2):
        holders = (holder for holder in level if isinstance(holder, dict))
        level = [
            part
            for holder in holders
            for part in _list_or_empty(holder.get("content") or holder.get("output"))
        ]
        if any(isinstance(part, dict) and part.keys() & {"image_url", "source"} for part in level):
            return True
    return False


def _list_or_empty(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
