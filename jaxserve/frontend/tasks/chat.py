"""One turn of a conversation, independent of any protocol: a `ChatInput` in, and events out."""

import enum
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxserve.errors import RequestError
from jaxserve.frontend.client import GenerationClient
from jaxserve.frontend.tasks.attachments import Attachments
from jaxserve.frontend.tasks.compression import CompressedReply, Compression, pool_tokens
from jaxserve.frontend.tasks.request_builder import FieldNames, PromptCut, RequestBuilder
from jaxserve.request import ImagePlaceholder, SamplingParams, StopCause, Structure, Update
from jaxserve.text.chat.chat_format import ChatFormat
from jaxserve.text.chat.prompt import Chat
from jaxserve.text.chat.tools.call_format import ToolUse
from jaxserve.text.chat.tools.call_parser import CallParser, Parsed
from jaxserve.text.settings import TextSettings


class ChatInput(NamedTuple):
    """A request for a turn, as every chat dialect is read."""

    chat: Chat
    params: SamplingParams
    names: FieldNames
    use: ToolUse | None = None
    thinking_budget: int | None = None
    compression: Compression | None = None
    is_compression_asked: bool = False  # and not only the server's default
    cache_salt: str = ""
    clamps_budget: bool = False  # to the room in the window
    priority: int = 0
    cut: PromptCut | None = None


class Reasoning(NamedTuple):
    text: str


class Text(NamedTuple):
    text: str


class CallBegun(NamedTuple):
    number: int  # among the choice's calls
    id: str
    name: str


class Arguments(NamedTuple):
    """A piece of the JSON of the newest call."""

    number: int
    text: str


class Ending(enum.Enum):
    STOP = enum.auto()
    CALLS = enum.auto()
    LENGTH = enum.auto()  # or anything else has cut a call short, or come before a required one
    WINDOW = enum.auto()
    ABORT = enum.auto()


class Ended(NamedTuple):
    why: Ending
    stop_reason: int | str | None


Event = Reasoning | Text | CallBegun | Arguments | Ended


def chat_format(text: TextSettings) -> ChatFormat:
    if text.chat is None:
        raise RequestError(
            "messages", "this model has no chat template; use /v1/completions or --chat-template"
        )
    return text.chat


def encode_chat(
    client: GenerationClient, chat: Chat, window: int | None = None
) -> tuple[list[int], list[ImagePlaceholder]]:
    """Render and tokenize a conversation, and return its ids and its images' places."""
    if defaults := client.config.default_chat_template_kwargs:
        chat = chat._replace(variables={**defaults, **chat.variables})
    form, attachments = chat_format(client.text), Attachments(client, chat)
    trusts = client.config.trust_special_tokens
    token_ids = form.encode(
        attachments.chat, window, trusts_special_tokens=trusts, amend=attachments.written
    )
    return attachments.placed(token_ids)


class ChatTask:
    """An accepted turn, not yet started. `answer` is what the model's ChatFormat gave for it."""

    def __init__(self, builder: RequestBuilder, chat_input: ChatInput, answer: Structure) -> None:
        client, params, compression = builder.client, chat_input.params, chat_input.compression
        form = chat_format(client.text)
        prompt_ids, images = _prompt(client, chat_input)
        structure = form.with_thinking(
            answer, prompt_ids, chat_input.thinking_budget, chat_input.chat.begun
        )
        if compression and (structure.thinking or chat_input.is_compression_asked):
            _check_compressible(form, params)
            params = replace(params, return_routed_experts=False)
        if compression:
            params = replace(params, max_tokens=pool_tokens(params, client.text.default_max_tokens))
        may_outlast_window = bool(compression and (structure.thinking or not params.min_tokens))
        self.requests = builder.prepare(
            [prompt_ids],
            params,
            structure=structure,
            images=images,
            names=chat_input.names,
            cache_salt=chat_input.cache_salt,
            priority=chat_input.priority,
            may_pass_window=may_outlast_window or chat_input.clamps_budget,
        )
        self.compressed = None
        if compression and structure.thinking:
            self.compressed = CompressedReply(builder, self.requests[0], compression)
        self._new_id = form.call_format.new_id
        self._owes_a_call = chat_input.use is not None and chat_input.use.choice == "required"
        self._parsers: Sequence[CallParser] = ()  # one for each choice
        if chat_input.use and answer.call_start:
            self._parsers = form.call_parsers(chat_input.use, answer.call_start, len(self.requests))

    def events(self, update: Update) -> Iterator[Event]:
        """Parse an update into events. A choice's updates must come in order, singly or merged."""
        parser = self._parsers[update.request.index] if self._parsers else None
        parsed = (
            parser.feed(update.text, is_last=bool(update.finish)) if parser else Parsed(update.text)
        )
        if update.reasoning:
            yield Reasoning(update.reasoning)
        if parsed.content:
            yield Text(parsed.content)
        for call in parsed.calls:
            if call.name is not None:
                yield CallBegun(call.index, self._new_id(), call.name)
            if call.arguments:
                yield Arguments(call.index, call.arguments)
        if update.finish:
            yield Ended(self._ending(update, parser), update.finish.stop_reason)

    def _ending(self, update: Update, parser: CallParser | None) -> Ending:
        assert update.finish
        if update.finish.cause is StopCause.ABORT:
            return Ending.ABORT
        if update.finish.cause is StopCause.LENGTH:
            request = update.request
            is_cut = not self.compressed and request.max_tokens < (request.params.max_tokens or 0)
            return Ending.WINDOW if is_cut else Ending.LENGTH
        if parser and (parser.is_in_call or (self._owes_a_call and not parser.num_calls)):
            return Ending.LENGTH
        return Ending.CALLS if parser and parser.num_calls else Ending.STOP


def _prompt(
    client: GenerationClient, chat_input: ChatInput
) -> tuple[list[int], list[ImagePlaceholder]]:
    window, cut = client.limits.max_model_len, chat_input.cut
    token_ids, images = encode_chat(client, chat_input.chat, None if cut else window)
    kept = cut.apply(token_ids, window, chat_input.params.max_tokens) if cut else token_ids
    if images and len(kept) < len(token_ids):
        raise RequestError("truncate_prompt_tokens", "cannot cut a prompt that has images")
    return kept, images


def _check_compressible(form: ChatFormat, params: SamplingParams) -> None:
    if form.thoughts is None:
        raise RequestError(
            "reasoning_compression", "this model has no tokens like <think> and </think>"
        )
    asked = {
        "n": params.n > 1,
        "logprobs": params.logprobs is not None,
        "prompt_logprobs": params.prompt_logprobs is not None,
        "return_routed_experts": params.return_routed_experts,
    }
    for name in filter(asked.get, asked):
        raise RequestError(name, "needs reasoning_compression to be false")
