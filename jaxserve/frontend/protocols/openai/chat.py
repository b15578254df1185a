"""The reply of /v1/chat/completions."""

from collections.abc import Iterator, Sequence

from jaxserve.frontend.protocols.json_writer import json_list
from jaxserve.frontend.protocols.openai.choices import ChoicesReply
from jaxserve.frontend.protocols.reply import IDS_PER_PIECE, Json
from jaxserve.frontend.protocols.schemas import ChatBody
from jaxserve.frontend.protocols.turn import TurnReply
from jaxserve.frontend.tasks.chat import Arguments, CallBegun, Ended, Ending, Event, Reasoning, Text
from jaxserve.request import TokenLogprob, Update

_REASONS = {Ending.STOP: "stop", Ending.CALLS: "tool_calls", Ending.ABORT: "abort"}


class MessageParts:
    """Some events of one choice, gathered under the names that chat completions give them."""

    def __init__(self, events: Sequence[Event]) -> None:
        self.reasoning = self.content = ""
        self.calls: dict[int, Json] = {}
        self.finish_reason: str | None = None
        for event in events:
            match event:
                case Reasoning(text):
                    self.reasoning += text
                case Text(text):
                    self.content += text
                case CallBegun(number, call_id, name):
                    function = {"name": name, "arguments": ""}
                    self.calls[number] = {"id": call_id, "type": "function", "function": function}
                case Arguments(number, text):
                    call = self.calls.setdefault(number, {"function": {"arguments": ""}})
                    call["function"]["arguments"] += text
                case Ended(why):
                    self.finish_reason = _REASONS.get(why, "length")

    @property
    def reasoning_fields(self) -> Json:
        return dict.fromkeys(("reasoning_content", "reasoning"), self.reasoning or None)


class ChatReply(TurnReply, ChoicesReply):
    """Renders a turn as a chat completion, whole or in chunks."""

    ID_PREFIX = "chatcmpl-"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"
    _body: ChatBody
    _has_started = False

    def rendered(self) -> Json:
        """What would run, for /v1/chat/completions/render."""
        request = self.first_request
        token_ids = json_list(request.prompt_ids, len(request.prompt_ids), IDS_PER_PIECE)
        sampling = vars(request.params)
        return {
            "request_id": self.id,
            "model": self._model_name,
            "token_ids": token_ids,
            "sampling_params": sampling | {"max_tokens": request.max_tokens},
            "stream": self.is_streamed,
            "stream_options": self._body.stream_options
            and self._body.stream_options.model_dump(exclude_unset=True),
            "priority": self._body.priority,
            "cache_salt": self._body.cache_salt or None,
        }

    def _whole_content(self, updates: Sequence[Update]) -> Json:
        choices = json_list(map(self._whole_choice, updates), len(updates), 1)
        return {"choices": choices, **self._prompt_fields(updates[0]), **self.compression_fields}

    def _whole_choice(self, update: Update) -> Json:
        message_parts = MessageParts(self.events(update))
        message: Json = {
            "role": "assistant",
            "content": message_parts.content,
            **message_parts.reasoning_fields,
        }
        if message_parts.calls:
            message |= {
                "content": message_parts.content or None,
                "tool_calls": [*message_parts.calls.values()],
            }
        return self._chat_choice(update, message_parts, message=message)

    def _chunk_contents(self, update: Update) -> Iterator[Json]:
        if update.is_first:
            delta: Json = {"role": "assistant", "content": ""}
            opening = self._choice(Update(update.request), delta=delta, logprobs=None)
            yield {
                "choices": [opening],
                **({} if self._has_started else self._prompt_fields(update)),
            }
            self._has_started = True
        message_parts = MessageParts(self.events(update))
        calls = [{"index": number, **call} for number, call in message_parts.calls.items()]
        parts = {
            **message_parts.reasoning_fields,
            "content": message_parts.content,
            "tool_calls": calls,
        }
        delta = {name: part for name, part in parts.items() if part} or {"content": ""}
        compression = self.compression_fields if update.finish else {}
        yield {"choices": [self._chat_choice(update, message_parts, delta=delta)], **compression}

    def _chat_choice(self, update: Update, message_parts: MessageParts, **content: Json) -> Json:
        choice = self._choice(update, **content, logprobs=self._logprobs(update))
        return choice | {"finish_reason": message_parts.finish_reason}

    def _logprobs(self, update: Update) -> Json | None:
        if not self._body.logprobs:
            return None
        return {
            "content": json_list(map(self._token_logprobs, update.logprobs), len(update.logprobs))
        }

    def _token_logprobs(self, token: TokenLogprob) -> Json:
        chosen = (token.token_id, token.logprob)
        top = [chosen, *(other for other in token.top if other[0] != token.token_id)]
        entries = [self._logprob_entry(*pair) for pair in top[: self._body.top_logprobs]]
        return {**self._logprob_entry(*chosen), "top_logprobs": entries}

    def _logprob_entry(self, token_id: int, logprob: float) -> Json:
        piece = self._tokenizer.token_bytes(token_id)
        return {"token": self._token_name(token_id), "logprob": logprob, "bytes": list(piece)}
