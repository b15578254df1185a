"""Embed texts, and score pairs of a query and a document. Making a task tokenizes them."""

import asyncio
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxserve.checkpoint.configs.retrieval import Retrieval
from jaxserve.errors import EngineError, RequestError, over_window
from jaxserve.frontend.client import AnyClient, GenerationClient, PoolingClient
from jaxserve.frontend.client.streaming import collect
from jaxserve.frontend.tasks.request_builder import RequestBuilder
from jaxserve.frontend.tasks.retrieval_prompts import FramedPrompts, TemplatedPrompts, Truncation
from jaxserve.request import MAX_PROMPT_TOKENS, PoolingPrompt, Request, SamplingParams
from jaxserve.text.cancellation import check_wanted

_SEND_TEXT = (
    "so these ids are probably another tokenizer's. Send text; for LangChain's OpenAIEmbeddings, "
    "set check_embedding_ctx_length=False"
)


class Options(NamedTuple):
    """The options of an embedding or scoring request. None leaves one to the model or flags."""

    truncate_to: int | None = None  # tokens, -1 for the window, or 0 to cut nothing
    truncation_side: str | None = None
    is_activated: bool | None = None
    add_special_tokens: bool = True
    cache_salt: str = ""
    priority: int = 0
    dimensions: int | None = None
    max_tokens_per_query: int = 0
    max_tokens_per_doc: int = 0
    instruction: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None


class _Task:
    """The checked prompts of one request. `param` is the field that holds the inputs."""

    def __init__(self, client: AnyClient, head: Retrieval, options: Options, param: str) -> None:
        self.prompts: list[PoolingPrompt] = []
        self.num_tokens, self._lane = 0, client.lane(options.priority)
        if options.truncate_to is None and client.config.auto_truncate:
            options = options._replace(truncate_to=-1)
        self._client, self._head, self._options, self._param = client, head, options, param
        self._window = client.limits.max_model_len - (head.kind == "judge")  # it generates a token
        if (options.truncate_to or 0) > client.limits.max_model_len:
            raise RequestError("truncate_prompt_tokens", f"is over the model's {self._window}")
        self._is_activated = (
            head.is_activated if options.is_activated is None else options.is_activated
        )

    def _truncation(self, *limits: int) -> Truncation:
        asked, side = self._options.truncate_to, self._options.truncation_side
        longest = min(asked, self._window) if asked and asked > 0 else self._window
        keeps_end = (side or self._head.truncation_side) == "left"
        return Truncation(longest, bool(asked), limits, keeps_end)

    def _refuse(self, *names: str) -> None:
        for name in names:
            if getattr(self._options, name):
                raise RequestError(name, "this model takes none")

    def _add(self, prompt: PoolingPrompt) -> None:
        check_wanted()
        index, count = len(self.prompts), len(prompt.token_ids)
        if not count:
            raise RequestError(self._param, f"number {index} is empty")
        if count > self._window:
            cause = f"number {index} has {count} tokens, and truncate_prompt_tokens is not set"
            raise over_window(self._param, cause, self._window)
        self.num_tokens += count
        if self.num_tokens > MAX_PROMPT_TOKENS:
            raise RequestError(
                self._param, f"they are over the limit of {MAX_PROMPT_TOKENS:,} tokens"
            )
        bert = self._client.arch.bert
        has_types = bert and bert.num_token_types > 1
        self.prompts.append(prompt if has_types else PoolingPrompt(prompt.token_ids))

    async def _read_out(self) -> np.ndarray:
        """Run the prompts on the pooling engine. Cancelling drops those that have not run."""
        assert isinstance(self._client, PoolingClient)
        rows = np.stack(await asyncio.wrap_future(self._client.submit(self.prompts, self._lane)))
        if not np.isfinite(rows).all():
            raise EngineError("the model's outputs are not numbers; check its weights")
        return rows


class Embedding(_Task):
    """Texts or lists of token ids to embed, tokenized and not yet run."""

    def __init__(
        self, client: AnyClient, inputs: Iterable[str | Sequence[int]], options: Options
    ) -> None:
        if not (head := client.retrieval) or head.kind != "embedder":
            raise RequestError(
                None, f"{client.model_name} is not an embedding model; {what_it_serves(client)}"
            )
        super().__init__(client, head, options, "input")
        self._refuse("instruction", "chat_template_kwargs")
        self._refuse("max_tokens_per_query", "max_tokens_per_doc")
        if (options.dimensions or 0) > head.width:
            raise RequestError("dimensions", f"is over the model's {head.width}")
        prompts = FramedPrompts(
            client.tokenizer, head, self._truncation(0), options.add_special_tokens, ["input"]
        )
        for item in inputs:
            self._add(prompts.of_texts(item) if isinstance(item, str) else self._ids(prompts, item))

    def _ids(self, prompts: FramedPrompts, token_ids: Sequence[int]) -> PoolingPrompt:
        index, vocab_size = len(self.prompts), self._client.arch.vocab_size
        if not token_ids:
            raise RequestError("input", f"number {index} is empty")
        for token_id in token_ids:
            if not 0 <= token_id < vocab_size:
                cause = f"id {token_id!s:.40} is not in the vocabulary of {vocab_size}"
                raise RequestError("input", f"{cause}, {_SEND_TEXT}")
        if not (prompt := prompts.of_ids(token_ids)):
            cause = f"number {index} lacks the special tokens that this model's texts all have"
            raise RequestError("input", f"{cause}, {_SEND_TEXT}")
        return prompt

    async def run(self) -> np.ndarray:
        """The embeddings, f32[inputs, dimensions]. They are cut before they are normalised."""
        rows = (await self._read_out())[:, : self._options.dimensions or self._head.dimensions]
        lengths = np.linalg.norm(rows, axis=1, keepdims=True)
        return rows / np.maximum(lengths, 1e-12) if self._is_activated else rows


class Scoring(_Task):
    """Pairs of a query and a document to score, tokenized and not yet run."""

    def __init__(
        self, client: AnyClient, pairs: Iterable[tuple[str, str]], options: Options
    ) -> None:
        if not (head := client.retrieval) or head.kind == "embedder":
            raise RequestError(
                None, f"{client.model_name} is not a reranker; {what_it_serves(client)}"
            )
        super().__init__(client, head, options, "documents")
        self._refuse("dimensions")
        truncation = self._truncation(options.max_tokens_per_query, options.max_tokens_per_doc)
        prompts: FramedPrompts | TemplatedPrompts
        if head.template:
            prompts = TemplatedPrompts(client.tokenizer, head, truncation, self._variables())
        else:
            self._refuse("instruction", "chat_template_kwargs")
            params = ["query", "documents"]
            prompts = FramedPrompts(
                client.tokenizer, head, truncation, options.add_special_tokens, params
            )
        for query, document in pairs:
            self._add(prompts.of_texts(query, document))

    def _variables(self) -> dict[str, Any]:
        variables = dict(self._options.chat_template_kwargs or {})
        instruction = self._options.instruction
        if instruction and variables.setdefault("instruction", instruction) != instruction:
            raise RequestError("instruction", "disagrees with the one in chat_template_kwargs")
        return variables

    async def run(self) -> np.ndarray:
        """The scores, f32[pairs]."""
        client = self._client
        logits = (
            await self._judge(client)
            if isinstance(client, GenerationClient)
            else (await self._read_out())[:, 0]
        )
        return np.exp(-np.logaddexp(0, -logits)) if self._is_activated else logits

    async def _judge(self, client: GenerationClient) -> np.ndarray:
        """Score each pair as the logit of the true token, less that of the false one.

        The model still serves completions, so it is on the engine that generates. Each token is
        forced in turn, and the prefix cache spares the second prefill and the shared query.
        """
        builder = RequestBuilder(client)
        requests = await asyncio.to_thread(self._forcing_requests, builder)
        updates = await collect(client.batches(requests))
        if any(each.token_ids != [*each.request.params.logit_bias] for each in updates):
            raise EngineError("the model rules out the tokens that it scores with; check its files")
        logprobs = np.array([update.logprobs.values[0] for update in updates], np.float32)
        return logprobs[::2] - logprobs[1::2]

    def _forcing_requests(self, builder: RequestBuilder) -> list[Request]:
        assert self._head.answer_ids
        prompts, salt = [each.token_ids.tolist() for each in self.prompts], self._options.cache_salt
        forced = (
            SamplingParams(temperature=0, max_tokens=1, logprobs=0, logit_bias={token_id: 100})
            for token_id in self._head.answer_ids
        )
        by_answer = [
            builder.prepare(prompts, params, cache_salt=salt, priority=self._lane.priority)
            for params in forced
        ]
        requests = (request for pair in zip(*by_answer, strict=True) for request in pair)
        return [dataclasses.replace(request, index=at) for at, request in enumerate(requests)]


def what_it_serves(client: AnyClient) -> str:
    """The advice, for an error message, that names this model's route."""
    if client.retrieval:
        return "use /v1/embeddings" if client.retrieval.kind == "embedder" else "use /v1/rerank"
    return "use /v1/systemone" if isinstance(client, PoolingClient) else "use /v1/chat/completions"
