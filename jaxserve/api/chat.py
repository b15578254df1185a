"""/v1/chat/completions."""

from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import asdict, replace

from jaxserve.api.json_pieces import listed
from jaxserve.api.reply import Json, Reply
from jaxserve.api.schemas import ChatBody, Conversation
from jaxserve.client import GenerationClient
from jaxserve.errors import RequestError
from jaxserve.request import Placed, SamplingParams, StopCause, Structure, TokenScore, Update
from jaxserve.tasks.chat_images import with_images
from jaxserve.tasks.compression import CompressedReply, pool_tokens
from jaxserve.tasks.generation import FieldNames, Generator
from jaxserve.text.conversation import ChatFormat
from jaxserve.text.settings import TextSettings
from jaxserve.text.tools.call_parser import CallFragment, CallParser, Parsed


def _chat_format(text: TextSettings) -> ChatFormat:
    if text.chat is None:
        raise RequestError(
            "messages", "this model has no chat template; use /v1/completions or --chat-template"
        )
    return text.chat


def encode_conversation(
    engine: GenerationClient, body: Conversation, window: int | None = None
) -> tuple[list[int], list[Placed]]:
    urls = [url for message in body.messages for url in message.image_urls]
    if urls and engine.vision is None:
        raise RequestError("messages", "this model reads text only; image_url is not supported")
    trusts = engine.config.trust_special_tokens
    ids = _chat_format(engine.text).encode(body.chat, window, trusts_special_tokens=trusts)
    return with_images(engine, ids, urls) if urls else (ids, [])


def _check_compressible(chat: ChatFormat, params: SamplingParams) -> None:
    if chat.thoughts is None:
        raise RequestError(
            "reasoning_compression", "this model has no tokens like <think> and </think>"
        )
    asked = {
        "n": params.n > 1,
        "logprobs": params.logprobs is not None,
        "prompt_logprobs": params.prompt_logprobs is not None,
    }
    for name in filter(asked.get, asked):
        raise RequestError(name, "needs reasoning_compression to be false")


class ChatReply(Reply):
    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"
    _body: ChatBody

    def __init__(self, generator: Generator, body: ChatBody, answer: Structure) -> None:
        text = generator.engine.text
        params = body.sampling_params(
            text.sampling_defaults,
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        names = FieldNames(
            "messages", "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
        )
        chat = _chat_format(text)
        prompt_ids, pictures = encode_conversation(
            generator.engine, body, generator.engine.limits.max_model_len
        )
        use = body.tool_use()
        structure = chat.with_thinking(answer, prompt_ids, body.thinking_budget, body.chat.begun)
        compression = body.compression(generator.engine.config.compress_reasoning)
        if compression and (structure.thinking or body.reasoning_compression):
            _check_compressible(chat, params)
        if compression:
            params = replace(params, max_tokens=pool_tokens(params, text.default_max_tokens))
        requests = generator.prepare(
            [prompt_ids],
            params,
            structure=structure,
            pictures=pictures,
            names=names,
            cache_salt=body.cache_salt,
            may_pass_window=bool(compression and (structure.thinking or not params.min_tokens)),
        )
        self._compressed = None
        if compression and structure.thinking:
            self._compressed = CompressedReply(generator, requests[0], compression)
        super().__init__(generator, body, requests)
        self.has_pauses = self._compressed is not None
        self._has_started = False
        self._new_call_id = chat.call_format.new_id
        self._owes_a_call = use is not None and use.choice == "required"
        self._parsers: list[CallParser] = []  # one for each choice
        if use and answer.call_start:
            self._parsers = chat.call_parsers(use, answer.call_start, len(requests))

    @staticmethod
    def structure(text: TextSettings, body: ChatBody) -> Structure:
        return _chat_format(text).answer(
            body.grammar(), body.tool_use(), body.continue_final_message
        )

    def _batches(self) -> AsyncGenerator[list[Update], None]:
        return self._compressed.batches() if self._compressed else super()._batches()

    def _report(self, update: Update) -> Json:
        if not (self._compressed and update.finish):
            return {}
        return {"reasoning_compression": asdict(self._compressed.report)}

    def _whole_content(self, updates: Sequence[Update]) -> Json:
        choices = listed(map(self._whole_choice, updates), len(updates), 1)
        return {"choices": choices, **self._prompt_fields(updates[0]), **self._report(updates[0])}

    def _whole_choice(self, update: Update) -> Json:
        parsed = self._parse(update)
        message: Json = {"role": "assistant", "content": parsed.content}
        message |= self._reasoning(update)
        if parsed.calls:
            message["content"] = parsed.content or None
            message["tool_calls"] = list(map(self._call, parsed.calls))
        return self._chat_choice(update, message=message)

    def _chunk_contents(self, update: Update) -> Iterator[Json]:
        if update.is_first:
            delta: Json = {"role": "assistant", "content": ""}
            opening = self._choice(Update(update.request), delta=delta, logprobs=None)
            yield {
                "choices": [opening],
                **({} if self._has_started else self._prompt_fields(update)),
            }
            self._has_started = True
        parsed = self._parse(update)
        calls = [{"index": fragment.index, **self._call(fragment)} for fragment in parsed.calls]
        parts = {**self._reasoning(update), "content": parsed.content, "tool_calls": calls}
        delta = {name: part for name, part in parts.items() if part} or {"content": ""}
        yield {"choices": [self._chat_choice(update, delta=delta)], **self._report(update)}

    def _reasoning(self, update: Update) -> Json:
        text = update.reasoning if self._body.include_reasoning else ""
        return dict.fromkeys(("reasoning_content", "reasoning"), text or None)

    def _parse(self, update: Update) -> Parsed:
        if not self._parsers:
            return Parsed(update.text)
        return self._parsers[update.request.index].feed(update.text, is_last=bool(update.finish))

    def _chat_choice(self, update: Update, **content: Json) -> Json:
        """Follows `_parse`. A call that anything cut short must not pass for a whole one."""
        choice = self._choice(update, **content, logprobs=self._logprobs(update))
        if update.finish and self._parsers:
            parser = self._parsers[update.request.index]
            if parser.is_in_call or (self._owes_a_call and not parser.num_calls):
                choice["finish_reason"] = "length"
            elif parser.num_calls and update.finish.cause is not StopCause.LENGTH:
                choice["finish_reason"] = "tool_calls"
        return choice

    def _logprobs(self, update: Update) -> Json | None:
        if not self._body.logprobs:
            return None
        return {"content": listed(map(self._scored, update.scores), len(update.scores))}

    def _scored(self, score: TokenScore) -> Json:
        chosen = (score.token_id, score.logprob)
        top = [chosen, *(other for other in score.top if other[0] != score.token_id)]
        entries = [self._entry(*pair) for pair in top[: self._body.top_logprobs]]
        return {**self._entry(*chosen), "top_logprobs": entries}

    def _entry(self, token_id: int, logprob: float) -> Json:
        piece = self._tokenizer.token_bytes(token_id)
        return {"token": self._name(token_id), "logprob": logprob, "bytes": list(piece)}

    def _call(self, fragment: CallFragment) -> Json:
        if fragment.name is None:
            return {"function": {"arguments": fragment.arguments}}
        function = {"name": fragment.name, "arguments": fragment.arguments}
        return {"id": self._new_call_id(), "type": "function", "function": function}
