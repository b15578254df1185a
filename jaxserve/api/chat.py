"""/v1/chat/completions."""

from collections.abc import Iterator, Sequence

from jaxserve.api.reply import Json, Reply
from jaxserve.api.schemas import ChatBody, Conversation
from jaxserve.errors import RequestError
from jaxserve.request import TokenScore, Update
from jaxserve.tasks.generation import FieldNames, Generator
from jaxserve.text.settings import TextSettings


def encode_conversation(text: TextSettings, body: Conversation) -> list[int]:
    if text.chat_template is None:
        raise RequestError(
            "messages", "this model has no chat template; use /v1/completions or --chat-template"
        )
    prompt = text.chat_template.render(
        [message.for_template() for message in body.messages],
        add_generation_prompt=body.add_generation_prompt,
        variables=body.chat_template_kwargs,
    )
    add_special_tokens = body.add_special_tokens
    return text.tokenizer.encode(prompt, add_special_tokens=add_special_tokens, param="messages")


class ChatReply(Reply):
    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"
    _body: ChatBody

    def __init__(self, generator: Generator, body: ChatBody) -> None:
        text = generator.engine.text
        params = body.sampling_params(
            text.sampling_defaults,
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        names = FieldNames(
            "messages", "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
        )
        requests = generator.prepare([encode_conversation(text, body)], params, names=names)
        super().__init__(generator, body, requests)
        self._has_started = False

    def _whole_content(self, updates: Sequence[Update]) -> Json:
        choices = [
            self._choice(
                update,
                message={"role": "assistant", "content": update.text},
                logprobs=self._logprobs(update),
            )
            for update in updates
        ]
        return {"choices": choices, **self._prompt_fields(updates[0])}

    def _chunk_contents(self, update: Update) -> Iterator[Json]:
        if update.is_first:
            delta = {"role": "assistant", "content": ""}
            opening = self._choice(Update(update.request), delta=delta, logprobs=None)
            yield {
                "choices": [opening],
                **({} if self._has_started else self._prompt_fields(update)),
            }
            self._has_started = True
        delta = {"content": update.text}
        yield {"choices": [self._choice(update, delta=delta, logprobs=self._logprobs(update))]}

    def _logprobs(self, update: Update) -> Json | None:
        return {"content": list(map(self._scored, update.scores))} if self._body.logprobs else None

    def _scored(self, score: TokenScore) -> Json:
        chosen = (score.token_id, score.logprob)
        top = [chosen, *(other for other in score.top if other[0] != score.token_id)]
        entries = [self._entry(*pair) for pair in top[: self._body.top_logprobs]]
        return {**self._entry(*chosen), "top_logprobs": entries}

    def _entry(self, token_id: int, logprob: float) -> Json:
        piece = self._tokenizer.token_bytes(token_id)
        return {"token": self._name(token_id), "logprob": logprob, "bytes": list(piece)}
