"""The reply of /v1/completions."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from jaxserve.errors import RequestError
from jaxserve.frontend.protocols.json_writer import json_list
from jaxserve.frontend.protocols.openai.choices import NO_PROMPT_FIELDS, ChoicesReply
from jaxserve.frontend.protocols.reply import IDS_PER_PIECE, Json
from jaxserve.frontend.protocols.schemas import CompletionBody
from jaxserve.frontend.tasks.request_builder import RequestBuilder
from jaxserve.request import (
    MAX_ALL_CHOICES,
    Request,
    Structure,
    TokenLogprob,
    TokenLogprobs,
    Update,
)
from jaxserve.text.settings import TextSettings
from jaxserve.text.tokenizer.detokenizer import Offsets

DEFAULT_MAX_TOKENS = 16


class CompletionReply(ChoicesReply):
    """Tokenizes a completion's prompts, and renders their choices, whole or in chunks."""

    ID_PREFIX = "cmpl-"
    OBJECT = CHUNK_OBJECT = "text_completion"
    _body: CompletionBody

    def __init__(self, builder: RequestBuilder, body: CompletionBody, structure: Structure) -> None:
        text = builder.client.text
        params = body.sampling_params(text.sampling_defaults)
        if body.echoes_text and body.logprobs is not None:
            num_top = max(body.logprobs, body.prompt_logprobs or 0)
            params = dataclasses.replace(params, prompt_logprobs=num_top)
        if (count := len(body.prompt) * params.n) > MAX_ALL_CHOICES:
            raise RequestError(
                "prompt", f"prompts times n is {count}; the limit is {MAX_ALL_CHOICES}"
            )
        self._prompts: list[str | list[int]] = []  # as they are echoed
        window, cut = builder.client.limits.max_model_len, body.prompt_cut

        def encode(prompt: str | list[int]) -> list[int]:
            token_ids, num_added = prompt, 0
            if isinstance(token_ids, str):
                token_ids = text.tokenizer.encode(
                    token_ids,
                    add_special_tokens=body.add_special_tokens,
                    window=None if cut else window,
                )
                if cut and body.add_special_tokens:
                    num_added = len(text.tokenizer.frame(1, add_special_tokens=True).special_ids[0])
            kept = cut.apply(token_ids, window, params.max_tokens, num_added) if cut else token_ids
            self._prompts.append(prompt if len(kept) == len(token_ids) else kept[num_added:])
            return kept

        requests = builder.prepare(
            map(encode, body.prompt),  # one by one, so that the first that is too long ends it
            params,
            structure=structure,
            default_max_tokens=DEFAULT_MAX_TOKENS,
            num_prompts=len(body.prompt),
            cache_salt=body.cache_salt,
            priority=body.priority,
        )
        super().__init__(builder, body, requests)
        self._text_offsets: dict[int, Offsets] = {}  # by choice

    @staticmethod
    def structure(text: TextSettings, body: CompletionBody) -> Structure:
        return text.grammars.structure(body.grammar())

    def _whole_content(self, updates: Sequence[Update]) -> Json:
        return {"choices": json_list(map(self._text_choice, updates), len(updates), 1)}

    def _chunk_contents(self, update: Update) -> Iterator[Json]:
        if not update.token_ids:  # a bare echo: a finish with no ids must carry no text
            finish, routed = update.finish, update.routed_experts
            yield self._whole_content(
                [dataclasses.replace(update, finish=None, routed_experts=None)]
            )
            update = Update(update.request, finish=finish, routed_experts=routed)
        yield self._whole_content([update])

    def text(self, update: Update) -> str:
        echoes = self._body.echoes_text and update.is_first
        return self._prompt_text(update.request) + update.text if echoes else update.text

    def _text_choice(self, update: Update) -> Json:
        body, text = self._body, self.text(update)
        echoes = body.echoes_text and update.is_first
        logprobs = None if body.logprobs is None else self._logprobs(update, echoes)
        choice = self._choice(update, text=text, logprobs=logprobs)
        return choice | (self._prompt_fields(update) if update.is_first else NO_PROMPT_FIELDS)

    def _logprobs(self, update: Update, echoes: bool) -> Json:
        logprobs = (
            TokenLogprobs.joined([update.prompt_logprobs, update.logprobs])
            if echoes
            else update.logprobs
        )
        first_ids = update.request.prompt_ids[:1] if echoes else []  # nothing predicts the first
        names = list(map(self._token_name, [*first_ids, *logprobs.token_ids]))
        count, blank, offsets = len(names), [None] * len(first_ids), self._offsets(update, echoes)
        return {
            "tokens": json_list(names, count, IDS_PER_PIECE),
            "token_logprobs": json_list([*blank, *logprobs.values], count, IDS_PER_PIECE),
            "top_logprobs": json_list(
                itertools.chain(blank, map(self._top_logprobs, logprobs)), count
            ),
            "text_offset": json_list(offsets, count, IDS_PER_PIECE),
        }

    def _offsets(self, update: Update, echoes: bool) -> list[int]:
        request, tokenizer = update.request, self._tokenizer
        if request.index not in self._text_offsets:
            start = len(self._prompt_text(request)) if echoes else 0
            skips = request.structure.skips_newlines
            self._text_offsets[request.index] = Offsets(start, skips_newlines=skips)
        hides = request.params.skip_special_tokens
        pieces = (tokenizer.token_bytes(each, skip_special=hides) for each in update.token_ids)
        reply_offsets = self._text_offsets[request.index].of(pieces)
        return [*self._prompt_offsets(request), *reply_offsets] if echoes else reply_offsets

    def _prompt_offsets(self, request: Request) -> list[int]:
        prompt, tokenizer = self._prompts[request.index // request.params.n], self._tokenizer
        if isinstance(prompt, str):
            return tokenizer.offsets(prompt, add_special_tokens=self._body.add_special_tokens)
        pieces, added = [*map(tokenizer.token_bytes, prompt)], len(request.prompt_ids) - len(prompt)
        loses_space = tokenizer.adds_leading_space and b"".join(pieces[:1]).startswith(b" ")
        return [0] * added + Offsets(-loses_space).of(pieces)

    def _prompt_text(self, request: Request) -> str:
        prompt = self._prompts[request.index // request.params.n]
        return prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)

    def _top_logprobs(self, token: TokenLogprob) -> dict[str, float]:
        top = {self._token_name(token.token_id): token.logprob}
        for token_id, logprob in token.top[: self._body.logprobs]:
            name = self._token_name(token_id)  # several partial characters can share one
            top[name] = max(logprob, top.get(name, logprob))
        return top
