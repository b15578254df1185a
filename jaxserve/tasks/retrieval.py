"""Embed texts, and score pairs of a query and a document. Making a task tokenizes them."""

import asyncio
import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxserve.architectures.retrieval import Retrieval
from jaxserve.client import AnyClient, GenerationClient, PackedClient
from jaxserve.errors import EngineError, RequestError, over_window
from jaxserve.giving_up import check_wanted
from jaxserve.request import MAX_PROMPT_TOKENS, PackedPrompt, SamplingParams
from jaxserve.tasks.generation import Generator, check_ids, collect
from jaxserve.text.retrieval_prompts import INSTRUCTION, judging_prompt


class Options(NamedTuple):
    truncate_to: int | None = None  # tokens, or -1 for the window
    is_activated: bool | None = None  # as the model has it, by default
    add_special_tokens: bool = True
    dimensions: int | None = None
    instruction: str | None = None


class _Task:
    """`param` is the field that holds the inputs."""

    def __init__(self, engine: AnyClient, head: Retrieval, options: Options, param: str) -> None:
        self.prompts: list[PackedPrompt] = []
        self.num_tokens = 0
        self._engine, self._head, self._options, self._param = engine, head, options, param
        self._window = engine.limits.max_model_len - (head.kind == "judge")  # it says one token
        self._longest = self._window if options.truncate_to == -1 else options.truncate_to
        if (self._longest or 0) > engine.limits.max_model_len:
            raise RequestError("truncate_prompt_tokens", f"is over the model's {self._window}")
        self._longest = self._longest and min(self._longest, self._window)
        self._is_activated = (
            head.is_activated if options.is_activated is None else options.is_activated
        )

    def _add_texts(self, *texts: str) -> None:
        encoding = self._engine.tokenizer.encode_cut(
            [text.lower() for text in texts] if self._head.lowers_case else texts,
            self._longest,
            add_special_tokens=self._options.add_special_tokens,
            param=self._param,
        )
        bert = self._engine.arch.bert
        self._add(encoding.ids, sum(encoding.type_ids) if bert and bert.num_token_types > 1 else 0)

    def _add(self, token_ids: Sequence[int], num_second: int = 0) -> None:
        check_wanted()
        index, count = len(self.prompts), len(token_ids)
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
        self.prompts.append(PackedPrompt(np.array(token_ids, np.int32), (), num_second))

    async def _read_out(self) -> np.ndarray:
        """Cancelling this drops the prompts that have not run."""
        assert isinstance(self._engine, PackedClient)
        rows = np.stack(await asyncio.wrap_future(self._engine.submit(self.prompts)))
        if not np.isfinite(rows).all():
            raise EngineError("the model's outputs are not numbers; check its weights")
        return rows


class Embedding(_Task):
    def __init__(
        self, engine: AnyClient, inputs: Iterable[str | Sequence[int]], options: Options
    ) -> None:
        if not (head := engine.retrieval) or head.kind != "embedder":
            raise RequestError(
                None, f"{engine.model_name} is not an embedding model; {what_it_serves(engine)}"
            )
        super().__init__(engine, head, options, "input")
        if (options.dimensions or 0) > engine.arch.hidden_size:
            raise RequestError("dimensions", f"is over the model's {engine.arch.hidden_size}")
        for each in inputs:
            if isinstance(each, str):
                self._add_texts(head.prefix + each)
            else:
                check_ids("input", each, engine.arch.vocab_size)
                self._add(each[: self._longest])

    async def run(self) -> np.ndarray:
        """-> f32[inputs, dimensions]. They are cut before they are normalised."""
        rows = (await self._read_out())[:, : self._options.dimensions]
        lengths = np.linalg.norm(rows, axis=1, keepdims=True)
        return rows / np.maximum(lengths, 1e-12) if self._is_activated else rows


class Scoring(_Task):
    def __init__(
        self, engine: AnyClient, pairs: Iterable[tuple[str, str]], options: Options
    ) -> None:
        if not (head := engine.retrieval) or head.kind == "embedder":
            raise RequestError(
                None, f"{engine.model_name} is not a reranker; {what_it_serves(engine)}"
            )
        super().__init__(engine, head, options, "documents")
        if engine.arch.bert and options.instruction:
            raise RequestError("instruction", "this model takes none")
        for pair in pairs:
            if engine.arch.bert:
                self._add_texts(*pair)
            else:
                instruction = options.instruction or INSTRUCTION
                self._add(judging_prompt(engine.tokenizer, instruction, *pair, self._longest))

    async def run(self) -> np.ndarray:
        """-> f32[pairs]."""
        engine = self._engine
        logits = (
            await self._judge(engine)
            if isinstance(engine, GenerationClient)
            else (await self._read_out())[:, 0]
        )
        return np.exp(-np.logaddexp(0, -logits)) if self._is_activated else logits

    async def _judge(self, engine: GenerationClient) -> np.ndarray:
        """-> the logit of yes, less that of no.

        The model still serves completions, so it is on the engine that generates. Each word is
        forced in turn, and the prefix cache spares the second prefill and the shared query.
        """
        generator, prompts = Generator(engine), [each.token_ids.tolist() for each in self.prompts]
        words = [engine.tokenizer.token_id(word) for word in ("yes", "no")]
        forced = [
            SamplingParams(temperature=0, max_tokens=1, logprobs=0, logit_bias={word: 100})
            for word in words
            if word is not None
        ]
        if len(forced) < 2:
            raise RequestError(None, "this model's tokenizer has no tokens for yes and no")
        each = await asyncio.to_thread(lambda: [generator.prepare(prompts, own) for own in forced])
        pairs = (request for pair in zip(*each, strict=True) for request in pair)
        requests = [dataclasses.replace(request, index=at) for at, request in enumerate(pairs)]
        updates = await collect(generator.batches(requests))
        logprobs = np.array([update.scores.logprobs[0] for update in updates], np.float32)
        return logprobs[::2] - logprobs[1::2]


def what_it_serves(engine: AnyClient) -> str:
    if engine.retrieval:
        return "use /v1/embeddings" if engine.retrieval.kind == "embedder" else "use /v1/rerank"
    return "use /v1/systemone" if isinstance(engine, PackedClient) else "use /v1/chat/completions"
