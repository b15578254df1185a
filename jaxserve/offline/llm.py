"""The engine as a Python object."""

import asyncio
import dataclasses
import gc
import itertools
import json
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import Any, Self, TypeVar, cast

from tqdm.auto import tqdm

from jaxserve.api.base_schema import are_token_ids
from jaxserve.api.chat import ChatReply
from jaxserve.api.completions import CompletionReply
from jaxserve.api.host import Host
from jaxserve.api.reply import Json
from jaxserve.api.retrieval_schemas import RetrievalFields
from jaxserve.api.schemas import parse
from jaxserve.api.service import Service
from jaxserve.api.spellings import respelt
from jaxserve.client import connect
from jaxserve.config import DEFAULT_MODEL, EngineConfig
from jaxserve.engine.core import Core
from jaxserve.errors import EngineError, RequestError, StartError
from jaxserve.offline.outputs import (
    EmbeddingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    request_output,
)
from jaxserve.offline.workers import for_each
from jaxserve.request import SamplingParams
from jaxserve.tasks.retrieval import Embedding, Scoring
from jaxserve.weights.tensors import TreeTensors

T = TypeVar("T")
RETRIEVED_AT_ONCE = 256
_WITHOUT_EFFECT = ("trust_remote_code", "enforce_eager", "disable_log_stats", "swap_space")
Sampling = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """Loads a model, given as a hub id or a folder. `options` are the engine's flags."""

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        options = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in options.items()}
        options = {name: value for name, value in options.items() if name not in _WITHOUT_EFFECT}
        core = Core(EngineConfig(os.fspath(model), **options))
        self._host: Host | None = Host(connect(core), cuts_to_window=True)
        # A loop of its own, so that it also works where one is running, as in a notebook.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=_run, args=[self._loop], name="llm", daemon=True).start()
        self._release = weakref.finalize(self, _release, core, self._loop)

    def generate(
        self,
        prompts: Any,
        sampling_params: Sampling = None,
        *,
        use_tqdm: bool = True,
        **fields: Any,
    ) -> list[RequestOutput]:
        """A prompt is a string, token ids, or a dict with `prompt` or `prompt_token_ids`.

        `fields` are further fields of /v1/completions, such as `structured_outputs`.
        """
        prompts = _as_many(prompts)
        bodies = [
            {**sampling, **respelt(fields), "prompt": [_prompt(prompt)]}
            for prompt, sampling in zip(prompts, _each(sampling_params, len(prompts)), strict=True)
        ]
        return self._call(_reply_to(self._open, bodies, Service.completion, use_tqdm))

    def chat(
        self,
        messages: Any,
        sampling_params: Sampling = None,
        *,
        use_tqdm: bool = True,
        **fields: Any,
    ) -> list[RequestOutput]:
        """One conversation, or a list of them.

        `fields` are further fields of /v1/chat/completions, such as `tools` or `response_format`.
        """
        messages = _plain(messages)
        is_many = isinstance(messages, list) and all(isinstance(each, list) for each in messages)
        conversations, bodies = messages if is_many else [messages], []
        each = _each(sampling_params, len(conversations))
        for conversation, sampling in zip(conversations, each, strict=True):
            if (num_top := sampling.get("logprobs")) is not None:
                sampling = sampling | {"logprobs": True, "top_logprobs": num_top}
            bodies.append({**sampling, **respelt(fields), "messages": conversation})
        return self._call(_reply_to(self._open, bodies, Service.chat, use_tqdm))

    def embed(
        self, prompts: Any, *, use_tqdm: bool = True, **fields: Any
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """Prompts are as in `generate`. `fields` are those of /v1/embeddings."""
        inputs = [*map(_prompt, _as_many(prompts))]
        if not all(isinstance(each, str) or are_token_ids(each) for each in inputs):
            raise RequestError("prompts", "each must be a string or a list of token ids")
        found = self._call(_retrieve(self._open, Embedding, inputs, fields, use_tqdm))
        return [PoolingRequestOutput(EmbeddingOutput(row), ids) for row, ids in found]

    def score(
        self, queries: Any, documents: Any, *, use_tqdm: bool = True, **fields: Any
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """One query against each document, or as many queries as documents, pair by pair."""
        queries, documents = _as_many(queries), _as_many(documents)
        if not all(isinstance(each, str) for each in queries + documents):
            raise RequestError("documents", "they and the queries must be strings")
        if len(queries) not in (1, len(documents)):
            raise RequestError(
                "queries", f"there are {len(queries)} for {len(documents)} documents"
            )
        pairs = [*zip(itertools.cycle(queries), documents)]
        found = self._call(_retrieve(self._open, Scoring, pairs, fields, use_tqdm))
        return [PoolingRequestOutput(ScoringOutput(score), ids) for score, ids in found]

    def decide(
        self,
        state: Any,
        questions: Mapping[str, Any],
        *,
        images: Sequence[str] | None = None,
        videos: Sequence[str] | None = None,
    ) -> dict[str, Any]:
        """What POST /v1/systemone would answer. A refusal raises a ValueError with its `detail`."""
        fields = {"state": state, "questions": questions, "images": images, "videos": videos}

        async def decide(host: Host) -> Json:
            async with host.using() as (service, _):
                return await (await service.decision(fields)).whole()

        return self._call(decide(self._open))

    def update_weights(self, tree: Any) -> None:
        """Replace the weights with arrays under the checkpoint's own names, flat or nested.

        It waits for calls in flight. A tree that does not fit raises a ValueError and changes none.
        """

        async def update(host: Host) -> None:
            async with host.alone():
                core = cast(Core, host.service.generator.engine.core)
                await asyncio.shield(asyncio.to_thread(core.update_weights, TreeTensors(tree)))

        try:
            self._call(update(self._open))
        except StartError as error:
            raise ValueError(str(error)) from None

    def close(self) -> None:
        """Release the device."""
        self._host = None
        self._release()
        gc.collect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _open(self) -> Host:
        if self._host is None:
            raise EngineError("this LLM is closed")
        return self._host

    def _call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, this aborts the requests


async def _reply_to(
    host: Host,
    bodies: list[Json],
    prepare: Callable[[Service, Json], Awaitable[ChatReply | CompletionReply]],
    shown: bool,
) -> list[RequestOutput]:
    """Every request is checked before any runs, so that a bad one loses no work."""
    outputs: dict[int, RequestOutput] = {}

    async def run(index: int) -> None:
        reply, (prompt,) = replies.pop(index), bodies[index].get("prompt", [None])
        updates, tokenizer = await reply.collected(), service.engine.tokenizer
        outputs[index] = request_output(prompt, updates, reply, tokenizer)
        progress.update()

    async with host.using() as (service, _):
        replies = {}
        for index, body in enumerate(bodies):
            try:
                replies[index] = await prepare(service, _plain(body))
            except RequestError as error:
                error.add_note(f"The prompt's index is {index}.")
                raise
        with tqdm(
            total=len(bodies), desc="Generating", unit="prompt", disable=not shown
        ) as progress:
            await for_each(range(len(bodies)), run, service.engine.limits)
    return [outputs[index] for index in range(len(bodies))]


async def _retrieve(
    host: Host, kind: type[Embedding] | type[Scoring], inputs: list[Any], fields: Json, shown: bool
) -> list[tuple[Any, list[int]]]:
    """-> each input's result and its ids. All are checked before any runs."""
    options = parse(RetrievalFields, _plain(fields)).options
    found: list[tuple[Any, list[int]]] = []
    async with host.using() as (service, _):
        tasks: list[Any] = []
        for start in range(0, len(inputs), RETRIEVED_AT_ONCE):
            try:
                own = inputs[start : start + RETRIEVED_AT_ONCE]
                tasks.append(await asyncio.to_thread(kind, service.engine, own, options))
            except RequestError as error:
                error.add_note(f"Numbers count from input {start}.")
                raise
        with tqdm(total=len(inputs), desc="Reading", unit="input", disable=not shown) as progress:
            for task in tasks:
                ids = [prompt.token_ids.tolist() for prompt in task.prompts]
                found += zip((await task.run()).tolist(), ids, strict=True)
                progress.update(len(ids))
    return found


def _as_many(prompts: Any) -> list[Any]:
    prompts = _plain(prompts)
    return (
        [prompts]
        if not isinstance(prompts, list) or (prompts and isinstance(prompts[0], int))
        else prompts
    )


def _each(sampling: Sampling, count: int) -> list[Json]:
    if sampling is None or isinstance(sampling, SamplingParams):
        return [_fields(sampling) if sampling else {}] * count
    if len(sampling) != count:
        raise RequestError("sampling_params", f"there are {len(sampling)} for {count} prompts")
    return list(map(_fields, sampling))


def _fields(params: SamplingParams) -> Json:
    """`max_tokens=None` runs to the end of the window."""
    return dataclasses.asdict(params) | ({"max_tokens": 2**62} if params.max_tokens is None else {})


def _prompt(prompt: Any) -> Any:
    if not isinstance(prompt, dict):
        return prompt
    if prompt.keys() not in ({"prompt"}, {"prompt_token_ids"}):
        raise RequestError(
            "prompt", "a dict must have prompt or prompt_token_ids, and nothing else"
        )
    return next(iter(prompt.values()))


def _plain(value: Any) -> Any:
    """As it would arrive over HTTP: tuples and arrays become lists."""

    def listed(array: Any) -> Any:
        if not hasattr(array, "tolist"):
            raise TypeError(f"a request cannot hold a {type(array).__name__}")
        return array.tolist()

    return json.loads(json.dumps(value, default=listed))


def _run(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


def _release(core: Core, loop: asyncio.AbstractEventLoop) -> None:
    """Calls in flight on other threads get the engine's error before the loop ends."""
    core.engine.release()

    async def finish() -> None:
        await asyncio.gather(
            *asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True
        )
        loop.stop()

    loop.call_soon_threadsafe(lambda: loop.create_task(finish()))
