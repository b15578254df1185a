"""The reply of /v1/responses."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

from jaxserve.frontend.protocols.reply import Json
from jaxserve.frontend.protocols.responses.schemas import ResponsesBody, Tool
from jaxserve.frontend.protocols.transcript import sealed
from jaxserve.frontend.protocols.turn import Item, ItemsReply, arguments_of
from jaxserve.frontend.tasks.chat import Ending

# For each type of item: its ids' prefix, the name of its events, and the field of its last event.
_TYPES = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}

_CUT_REASONS = {
    Ending.LENGTH: "max_output_tokens",
    Ending.WINDOW: "max_output_tokens",
    Ending.ABORT: "abort",
}


class ResponsesReply(ItemsReply):
    """Renders a turn as the Responses API's output items, whole or as events."""

    ID_PREFIX = "resp_"
    keep: Callable[[Json], None] | None = None  # which a server sets, to store the response
    _body: ResponsesBody

    def failure_chunk(self, body: Json) -> Json:
        error = {key: body["error"][key] for key in ("code", "message")}
        return self._event("failed", response=self._response("failed", error=error))

    def _accepted(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response("in_progress"))

    def _opened(self, item: Item) -> Iterator[Json]:
        yield self._event(
            "output_item.added", output_index=item.index, item=self._item(item, False)
        )
        if not item.call:
            yield self._item_event(item, "content_part.added", part=_part(item, ""))

    def _grown(self, item: Item, text: str) -> Iterator[Json]:
        """Yield a delta, except for a custom tool: its input is inside JSON, so it comes whole."""
        if (kind := self._type(item)) != "custom_tool_call":
            yield self._item_event(item, f"{_TYPES[kind][1]}.delta", delta=text)

    def _closed(self, item: Item) -> Iterator[Json]:
        kind, whole = self._type(item), self._item(item, True)
        _, name, field = _TYPES[kind]
        if kind == "custom_tool_call":
            yield self._item_event(item, f"{name}.delta", delta=whole["input"])
        named = {"name": whole["name"]} if kind == "function_call" else {}
        yield self._item_event(
            item, f"{name}.done", **{field: whole.get(field, self._shown_text(item))}, **named
        )
        if not item.call:
            yield self._item_event(item, "content_part.done", part=whole["content"][0])
        yield self._event("output_item.done", output_index=item.index, item=whole)

    def _finished(self) -> Iterator[Json]:
        yield self._event(self._final["status"], response=self._final)

    def _whole(self) -> Json:
        return self._final

    @functools.cached_property
    def _final(self) -> Json:
        """The response that has ended. It is stored before its client can ask for it."""
        usage = {
            "input_tokens": self.num_input_tokens,
            "input_tokens_details": {
                "cached_tokens": self._num_cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": self.num_output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens},
            "total_tokens": self.num_input_tokens + self.num_output_tokens,
        }
        response = self._response(
            "incomplete" if self._is_cut else "completed",
            output=[self._item(item, True) for item in self._items],
            usage=usage,
            incomplete_details={"reason": _CUT_REASONS[ended.why]}
            if (ended := self._ended) and self._is_cut
            else None,
            completed_at=None if self._is_cut else int(time.time()),
            **self.compression_fields,
        )
        if self.keep:
            self.keep(response)
        return response

    @property
    def _is_cut(self) -> bool:
        return bool(self._ended and self._ended.why in _CUT_REASONS)

    def _response(self, status: str, **fields: Any) -> Json:
        body, params = self._body, self.first_request.params
        return {
            "id": self.id,
            "object": "response",
            "created_at": self._created,
            "completed_at": None,
            "model": self._model_name,
            "status": status,
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "presence_penalty": params.presence_penalty,
            "frequency_penalty": params.frequency_penalty,
            "top_logprobs": 0,
            "reasoning": {"effort": body.reasoning_effort, "summary": None},
            "text": {"format": _text_format(body)},
            "truncation": "disabled",
            "tools": [*map(_echoed_tool, body.tools)],
            "max_tool_calls": None,
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "metadata": body.metadata,
            "previous_response_id": body.previous_response_id,
            "store": bool(self.keep),
            "background": False,
            "service_tier": "default",
            "safety_identifier": body.safety_identifier,
            "prompt_cache_key": body.prompt_cache_key,
            **fields,
        }

    def _type(self, item: Item) -> str:
        if not item.call:
            return "reasoning" if item.kind == "reasoning" else "message"
        is_custom = self._body.offered[item.call.name].tool.type == "custom"
        return "custom_tool_call" if is_custom else "function_call"

    def _item(self, item: Item, is_done: bool) -> Json:
        kind, is_cut = self._type(item), self._is_cut and item is self._items[-1]
        status = "in_progress" if not is_done else "incomplete" if is_cut else "completed"
        fields: Json = {"id": self._id(item), "type": kind, "status": status}
        if not item.call:
            kind_fields: Json = {"summary": []} if kind == "reasoning" else {"role": "assistant"}
            is_asked = "reasoning.encrypted_content" in self._body.include or self._is_sealed(item)
            if is_done and kind == "reasoning" and is_asked:
                kind_fields["encrypted_content"] = sealed(item.text)
            return (
                fields
                | kind_fields
                | {"content": [_part(item, self._shown_text(item))] if is_done else []}
            )
        tool, namespace = self._body.offered[item.call.name]
        fields |= {"call_id": item.call.id, "name": tool.name} | (
            {"namespace": namespace} if namespace else {}
        )
        if kind == "function_call":
            return fields | {"arguments": item.text}
        return fields | {"input": arguments_of(item).get("input", "")}

    def _shown_text(self, item: Item) -> str:
        return "" if self._is_sealed(item) else item.text

    def _id(self, item: Item) -> str:
        return f"{_TYPES[self._type(item)][0]}_{self.id.removeprefix(self.ID_PREFIX)}{item.index}"

    def _item_event(self, item: Item, name: str, /, **fields: Any) -> Json:
        fields |= {} if item.call else {"content_index": 0}
        fields |= {"logprobs": []} if name.startswith("output_text") else {}
        return self._event(name, item_id=self._id(item), output_index=item.index, **fields)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    @functools.cached_property
    def _numbers(self) -> Iterator[int]:
        return itertools.count()


def _echoed_tool(tool: Tool) -> Json:
    unset = {"description": None, "parameters": None, "strict": False}
    return (unset if tool.type == "function" else {}) | tool.model_dump(exclude_unset=True)


def _text_format(body: ResponsesBody) -> Json:
    form = body.response_format
    if not (named := form.json_schema):
        return {"type": form.type}
    given = named.model_extra or {}
    about = {"name": given.get("name", "response"), "description": given.get("description")}
    return {"type": "json_schema", **about, "schema": named.content, "strict": form.is_strict}


def _part(item: Item, text: str) -> Json:
    if item.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
