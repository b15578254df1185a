"""/v1/completions."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence

from jaxserve.api.reply import Json, Reply
from jaxserve.api.schemas import CompletionBody
from jaxserve.errors import RequestError
from jaxserve.request import MAX_ALL_CHOICES, TokenScore, Update
from jaxserve.tasks.generation import Generator

DEFAULT_MAX_TOKENS = 16


class CompletionReply(Reply):
    ID_PREFIX = "cmpl"
    OBJECT = CHUNK_OBJECT = "text_completion"
    _body: CompletionBody

    def __init__(self, generator: Generator, body: CompletionBody) -> None:
        text = generator.engine.text
        params = body.sampling_params(text.sampling_defaults)
        if body.echo and body.logprobs is not None:
            num_top = max(body.logprobs, body.prompt_logprobs or 0)
            params = dataclasses.replace(params, prompt_logprobs=num_top)
        if (count := len(body.prompt) * params.n) > MAX_ALL_CHOICES:
            raise RequestError(
                "prompt", f"prompts times n is {count}; the limit is {MAX_ALL_CHOICES}"
            )
        window = generator.engine.limits.max_model_len
        prompts = (  # one by one, so that the first that is too long ends the work
            text.tokenizer.encode(prompt, add_special_tokens=body.add_special_tokens, window=window)
            if isinstance(prompt, str)
            else prompt
            for prompt in body.prompt
        )
        structure = text.grammars.structure(body.grammar())
        requests = generator.prepare(
            prompts, params, structure=structure, default_max_tokens=DEFAULT_MAX_TOKENS
        )
        super().__init__(generator, body, requests)
        self._text_offsets: Counter[int] = Counter()

    def _whole_content(self, updates: Sequence[Update]) -> Json:
        return {"choices": [self._text_choice(update) for update in updates]}

    def _chunk_contents(self, update: Update) -> Iterator[Json]:
        if not update.token_ids:  # a bare echo: a finish with no ids must carry no text
            yield self._whole_content([dataclasses.replace(update, finish=None)])
            update = Update(update.request, finish=update.finish)
        yield self._whole_content([update])

    def _text_choice(self, update: Update) -> Json:
        body, text = self._body, update.text
        echoes = body.echo and update.is_first
        if echoes and not body.return_token_ids:
            prompt = body.prompt[update.request.index // update.request.params.n]
            text = (prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)) + text
        logprobs = None if body.logprobs is None else self._logprobs(update, echoes)
        choice = self._choice(update, text=text, logprobs=logprobs)
        return choice | self._prompt_fields(update) if update.is_first else choice

    def _logprobs(self, update: Update, echoes: bool) -> Json:
        scores = [*(update.prompt_scores if echoes else ()), *update.scores]
        unscored = update.request.prompt_ids[:1] if echoes else []  # nothing predicts the first
        names = list(map(self._name, [*unscored, *(score.token_id for score in scores)]))
        offsets = []
        for name in names:
            offsets.append(self._text_offsets[update.request.index])
            self._text_offsets[update.request.index] += len(name)
        return {
            "tokens": names,
            "token_logprobs": [None] * len(unscored) + [score.logprob for score in scores],
            "top_logprobs": [None] * len(unscored) + [self._top(score) for score in scores],
            "text_offset": offsets,
        }

    def _top(self, score: TokenScore) -> dict[str, float]:
        top = {self._name(score.token_id): score.logprob}
        for token_id, logprob in score.top[: self._body.logprobs]:
            name = self._name(token_id)  # several partial characters can share one
            top[name] = max(logprob, top.get(name, logprob))
        return top
