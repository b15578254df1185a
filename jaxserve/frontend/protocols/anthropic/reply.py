"""The reply of /v1/messages."""

from collections.abc import Iterator

from jaxserve.frontend.protocols.reply import Json
from jaxserve.frontend.protocols.transcript import sealed
from jaxserve.frontend.protocols.turn import Item, ItemsReply, arguments_of
from jaxserve.frontend.tasks.chat import Ending

_REASONS = {
    Ending.STOP: "end_turn",
    Ending.CALLS: "tool_use",
    Ending.LENGTH: "max_tokens",
    Ending.WINDOW: "model_context_window_exceeded",
    Ending.ABORT: "pause_turn",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(ItemsReply):
    """Renders a turn as Anthropic's content blocks, whole or as events.

    A thinking block's signature is the reply's id, or the sealed reasoning if that is not shown.
    """

    ID_PREFIX = "msg_"

    def _started(self) -> Iterator[Json]:
        message = self._whole()
        yield {
            "type": "message_start",
            "message": message | {"usage": message["usage"] | {"output_tokens": 0}},
        }

    def _opened(self, item: Item) -> Iterator[Json]:
        yield {
            "type": "content_block_start",
            "index": item.index,
            "content_block": self._block(item),
        }

    def _grown(self, item: Item, text: str) -> Iterator[Json]:
        kind, field = _DELTAS[item.kind]
        yield _delta(item, {"type": kind, field: text})

    def _closed(self, item: Item) -> Iterator[Json]:
        if item.kind == "reasoning":
            yield _delta(item, {"type": "signature_delta", "signature": self._signature(item)})
        yield {"type": "content_block_stop", "index": item.index}

    def _finished(self) -> Iterator[Json]:
        yield {
            "type": "message_delta",
            "delta": self._stop(),
            "usage": self._usage(),
            **self.compression_fields,
        }
        yield {"type": "message_stop"}

    def _whole(self) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self._model_name,
            "content": [*map(self._block, self._items)],
            **self._stop(),
            "usage": self._usage(),
            **(self.compression_fields if self._ended else {}),
        }

    def _block(self, item: Item) -> Json:
        if item.call:
            return {
                "type": "tool_use",
                "id": item.call.id,
                "name": item.call.name,
                "input": arguments_of(item),
            }
        if item.kind == "text":
            return {"type": "text", "text": item.text}
        return {
            "type": "thinking",
            "thinking": "" if self._is_sealed(item) else item.text,
            "signature": self._signature(item) if item.pieces else "",
        }

    def _signature(self, item: Item) -> str:
        return sealed(item.text) if self._is_sealed(item) else self.id

    def _stop(self) -> Json:
        if not (ended := self._ended):
            return {"stop_reason": None, "stop_sequence": None}
        if ended.why is Ending.STOP and isinstance(ended.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": ended.stop_reason}
        return {"stop_reason": _REASONS[ended.why], "stop_sequence": None}

    def _usage(self) -> Json:
        return {
            "input_tokens": self.num_input_tokens - self._num_cached_tokens,
            "cache_read_input_tokens": self._num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.num_output_tokens,
        }


def _delta(item: Item, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": item.index, "delta": delta}
