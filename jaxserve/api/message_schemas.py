"""The messages of a conversation."""

from typing import Any, Literal, Self

import pydantic

from jaxserve.api.base_schema import Items, Schema
from jaxserve.api.structure_schemas import PastCall
from jaxserve.text.tokenizer import MAX_CHARACTERS

MAX_MESSAGES = 2**14
MAX_PARTS = 2**16  # and past calls, of all messages


class ImageUrl(Schema):
    url: str
    detail: Literal["auto", "low", "high"] = "auto"


class ContentPart(Schema):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: ImageUrl | None = None

    @pydantic.field_validator("image_url", mode="before")
    @classmethod
    def _bare_url(cls, image: Any) -> Any:
        return {"url": image} if isinstance(image, str) else image

    @pydantic.model_validator(mode="after")
    def _check_fields(self) -> Self:
        if self.model_fields_set & {"text", "image_url"} != {self.type}:
            raise ValueError(f"a part of type {self.type} needs {self.type}, and nothing else")
        return self

    def for_template(self) -> dict[str, Any]:
        return {"type": "image"} if self.image_url else {"type": "text", "text": self.text}


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Items[ContentPart] = []
    tool_calls: Items[PastCall] = []

    @pydantic.field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        if not isinstance(content, str | list):
            raise ValueError("must be a string or a list of parts")
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @pydantic.model_validator(mode="after")
    def _check_content(self) -> Self:
        if "function_call" in (self.model_extra or {}):
            raise ValueError("function_call is not supported; use tool_calls")
        if self.tool_calls and self.role != "assistant":
            raise ValueError(f"a {self.role} message cannot have tool_calls")
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        if self.image_urls and self.role not in ("user", "tool"):
            raise ValueError(f"a {self.role} message cannot have images")
        return self

    @property
    def image_urls(self) -> list[tuple[str, str]]:
        """Each with its `detail`."""
        return [
            (part.image_url.url, part.image_url.detail) for part in self.content if part.image_url
        ]

    def for_template(self) -> dict[str, Any]:
        """Templates know no developer role, and want text as one string. Other keys pass on."""
        calls = [call.model_dump() for call in self.tool_calls]
        parts = [part.for_template() for part in self.content]
        return {
            **(self.model_extra or {}),
            **({"tool_calls": calls} if calls else {}),
            "role": "system" if self.role == "developer" else self.role,
            "content": parts if self.image_urls else "\n".join(part["text"] for part in parts),
        }


def check_totals(messages: Any) -> Any:
    """Of messages as they came, before any of them is read."""
    given = [each for each in _listed(messages) if isinstance(each, dict)]
    calls = [_listed(each.get("tool_calls")) for each in given]
    count = sum(map(len, calls)) + sum(len(_listed(each.get("content"))) for each in given)
    if count > MAX_PARTS:
        raise ValueError(f"has {count:,} parts and calls; the limit is {MAX_PARTS:,}")
    functions = (call.get("function") for own in calls for call in own if isinstance(call, dict))
    texts = (each.get("arguments") for each in functions if isinstance(each, dict))
    if sum(len(text) for text in texts if isinstance(text, str)) > MAX_CHARACTERS:
        raise ValueError(
            f"its calls' arguments are over the limit of {MAX_CHARACTERS:,} characters"
        )
    return messages


def may_have_images(messages: Any) -> bool:
    """Of messages as they came."""
    given = (each for each in _listed(messages)[:MAX_MESSAGES] if isinstance(each, dict))
    parts = (part for each in given for part in _listed(each.get("content")))
    return any(isinstance(part, dict) and "image_url" in part for part in parts)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
