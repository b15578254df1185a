"""The engine as a Python object."""

import asyncio
import contextlib
import gc
import itertools
import operator
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import Any, Self, TypeVar

from tqdm.auto import tqdm

from jaxserve.config import DEFAULT_MODEL
from jaxserve.core.engine_core import Core
from jaxserve.errors import EngineError, RequestError
from jaxserve.frontend.client import connect
from jaxserve.frontend.model_host import ModelHost
from jaxserve.frontend.protocols.base_schema import are_token_ids
from jaxserve.frontend.protocols.openai.chat import ChatReply
from jaxserve.frontend.protocols.openai.completions import CompletionReply
from jaxserve.frontend.protocols.reply import Json
from jaxserve.frontend.protocols.retrieval.schemas import RetrievalFields
from jaxserve.frontend.protocols.schemas import parse
from jaxserve.frontend.protocols.service import Service
from jaxserve.frontend.tasks.retrieval import Embedding, Scoring
from jaxserve.offline.arguments import (
    Sampling,
    as_many,
    chat_bodies,
    check_keywords,
    completion_bodies,
    engine_config,
    for_each_prompt,
    plain,
    prompt_of,
)
from jaxserve.offline.concurrency import for_each
from jaxserve.offline.in_unison import InUnison
from jaxserve.offline.lora_requests import Lora, LoraRequests
from jaxserve.offline.outputs import (
    EmbeddingOutput,
    Outputs,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
)
from jaxserve.offline.stream import Stream
from jaxserve.offline.tokenizer import LLMTokenizer
from jaxserve.request import Adapter, SamplingParams

T = TypeVar("T")
RETRIEVED_AT_ONCE = 256
Prepare = Callable[[Service, Json], Awaitable[ChatReply | CompletionReply]]
Loras = Lora | Sequence[Lora]


class LLM:
    """A model that is loaded in this process, with the methods of vLLM's class of the same name.

    `model` is a hub id or a folder. `options` are the engine's flags, such as `max_model_len`. Call
    `close`, or use a `with` block, to release the device.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        core = Core(engine_config(model, options), takes_updates=True)
        self._host: ModelHost | None = ModelHost(connect(core, core.card), cuts_to_window=True)
        self._loras = LoraRequests(self._host)
        # A loop of its own, so that it also works where one is running, as in a notebook.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=_run_loop, args=[self._loop], name="llm", daemon=True).start()
        self._in_unison = InUnison(core, self._host) if core.hosts else None
        self._release = weakref.finalize(self, _release, core, self._loop)

    def generate(
        self,
        prompts: Any,
        sampling_params: Sampling = None,
        *,
        use_tqdm: bool = True,
        lora_request: Loras = None,
        **fields: Any,
    ) -> list[RequestOutput]:
        """Complete one prompt or a list of them, and return an output for each, in order.

        A prompt is a string, token ids, or a dict with `prompt` or `prompt_token_ids`.

        `fields` are further fields of /v1/completions, such as `structured_outputs`.
        """
        bodies = completion_bodies(prompts, sampling_params, fields)
        return self._replies(Service.completion, bodies, lora_request, use_tqdm)

    def chat(
        self,
        messages: Any,
        sampling_params: Sampling = None,
        *,
        use_tqdm: bool = True,
        lora_request: Loras = None,
        **fields: Any,
    ) -> list[RequestOutput]:
        """Reply to one conversation or a list of them, and return an output for each, in order.

        `fields` are further fields of /v1/chat/completions, such as `tools` or `response_format`.
        """
        bodies = chat_bodies(messages, sampling_params, fields)
        return self._replies(Service.chat, bodies, lora_request, use_tqdm)

    def stream(
        self,
        prompt: Any,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: Lora = None,
        **fields: Any,
    ) -> Stream:
        """Stream the reply to one prompt or one list of messages, for `for` or `async for`.

        Each output holds only what one step added.
        """
        self._check_alone("stream")
        prompt = plain(prompt)
        is_chat = isinstance(prompt, list) and any(
            isinstance(x, dict) and "role" in x for x in prompt
        )
        bodies = (chat_bodies if is_chat else completion_bodies)(prompt, sampling_params, fields)
        if len(bodies) != 1:
            raise RequestError("prompt", f"a stream takes one, not {len(bodies)}")
        host, loras, body = self._open_host, self._loras, plain(bodies[0])

        async def pieces() -> AsyncGenerator[RequestOutput, None]:
            async with host.using():
                service = await loras.service_for(lora_request, {})
                reply = await (service.chat if is_chat else service.completion)(body)
                outputs = Outputs(body.get("prompt", [None])[0], reply, service.client.tokenizer)
                async with contextlib.aclosing(reply.batches(None)) as batches:
                    async for batch in batches:
                        for update in batch:
                            yield outputs.of([update])

        return Stream(pieces(), self._loop, self)

    def embed(
        self, prompts: Any, *, use_tqdm: bool = True, **fields: Any
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """Embed prompts, given as in `generate`. `fields` are those of /v1/embeddings."""
        inputs = [*map(prompt_of, as_many(prompts))]
        if not all(isinstance(each, str) or are_token_ids(each) for each in inputs):
            raise RequestError("prompts", "each must be a string or a list of token ids")
        work = _retrieve(self._open_host, Embedding, inputs, fields, use_tqdm)
        results = self._call(work, inputs, fields)
        return [PoolingRequestOutput(EmbeddingOutput(row), ids) for row, ids in results]

    def score(
        self, queries: Any, documents: Any, *, use_tqdm: bool = True, **fields: Any
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """Score one query against each document, or equally many of each, pair by pair."""
        queries, documents = as_many(queries), as_many(documents)
        if not all(isinstance(each, str) for each in queries + documents):
            raise RequestError("documents", "they and the queries must be strings")
        if len(queries) not in (1, len(documents)):
            raise RequestError(
                "queries", f"there are {len(queries)} for {len(documents)} documents"
            )
        pairs = [*zip(itertools.cycle(queries), documents)]
        work = _retrieve(self._open_host, Scoring, pairs, fields, use_tqdm)
        results = self._call(work, pairs, fields)
        return [PoolingRequestOutput(ScoringOutput(score), ids) for score, ids in results]

    def decide(
        self,
        state: Any,
        questions: Mapping[str, Any],
        *,
        images: Sequence[str] | None = None,
        videos: Sequence[str] | None = None,
    ) -> dict[str, Any]:
        """Ask a decision model questions about a state, and return what /v1/systemone would.

        A refusal raises a ValueError that has the server's `detail`.
        """
        fields = {"state": state, "questions": questions, "images": images, "videos": videos}

        async def decide(host: ModelHost) -> Json:
            async with host.using() as (service, _):
                return await (await service.decision(fields)).whole()

        return self._call(decide(self._open_host), fields)

    def get_tokenizer(self) -> LLMTokenizer:
        """The engine's tokenizer and chat template, with the method names of transformers."""
        return LLMTokenizer(self._open_host.service)

    def update_weights(self, tree: Any, version: int | None = None) -> int:
        """Replace all or some weights with arrays under the checkpoint's names, in any pytree.

        `tree` may also be a checkpoint's folder. Unless generation is paused, it waits for calls in
        flight. Weights that do not fit raise a ValueError and change none.

        Returns the `version` that later tokens carry, which by default is the last one plus 1.
        """
        version = version if version is None else operator.index(version)
        return self._call(self._open_host.update_weights(tree, version), version, lent=tree)

    def pause_generation(self, *, mode: str = "abort") -> None:
        """Stop generating until `resume_generation`. Calls that come meanwhile wait.

        Calls in flight end with what they have ("abort"), run to their end first ("wait"), or stop
        after the running step and keep their KV ("keep").
        """
        self._check_alone("pause_generation")
        self._call(self._open_host.pause(mode))

    def resume_generation(self) -> None:
        self._call(self._open_host.resume())

    def is_paused(self) -> bool:
        return self._open_host.is_paused

    def sleep(self, level: int = 1) -> None:
        """Free the KV cache once calls end or are paused. Level 2 moves weights to the host."""
        if level not in (1, 2):
            raise ValueError(f"level must be 1 or 2, not {level!r}")
        self._call(self._open_host.sleep(level), level)

    def wake_up(self) -> None:
        """Undo `sleep`."""
        self._call(self._open_host.sleep(0), 0)

    def is_sleeping(self) -> bool:
        return self._open_host.is_sleeping

    def close(self) -> None:
        """Release the device."""
        self._host = self._in_unison = None
        vars(self._loras).clear()  # it holds a reference to the model
        self._release()
        gc.collect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _open_host(self) -> ModelHost:
        if self._host is None:
            raise EngineError("this LLM is closed")
        return self._host

    def _replies(
        self, prepare: Prepare, bodies: list[Json], lora: Loras, use_tqdm: bool
    ) -> list[RequestOutput]:
        loras = for_each_prompt(lora, len(bodies))
        work = _reply_to(self._open_host, self._loras, prepare, bodies, loras, use_tqdm)
        return self._call(work, bodies, [str(getattr(each, "lora_name", each)) for each in loras])

    def _check_alone(self, method: str) -> None:
        if self._in_unison:
            raise ValueError(f"{method} needs a model whose devices are all this process's")

    def _call(self, work: Coroutine[Any, Any, T], *arguments: Any, lent: Any = None) -> T:
        """Answer a call. On several processes `arguments` must agree, and it may read `lent`."""
        if self._in_unison:
            return self._in_unison.call(self._run, work, arguments, lent)
        return self._run(work)

    def _run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on this object's loop, and wait for its result."""
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, this aborts the requests


async def _reply_to(
    host: ModelHost,
    lora_requests: LoraRequests,
    prepare: Prepare,
    bodies: list[Json],
    loras: list[Lora],
    use_tqdm: bool,
) -> list[RequestOutput]:
    """Generate a reply to each body. All are checked first, so that a bad one loses no work."""
    outputs: dict[int, RequestOutput] = {}

    async def run(index: int) -> None:
        reply, (prompt,) = replies.pop(index), bodies[index].get("prompt", [None])
        updates, tokenizer = await reply.collected(), service.client.tokenizer
        outputs[index] = Outputs(prompt, reply, tokenizer).of(updates)
        progress.update()

    async with host.using() as (service, _):
        replies, adapters = {}, dict[Any, Adapter]()
        for index, body in enumerate(bodies):
            try:
                lora_service = await lora_requests.service_for(loras[index], adapters)
                replies[index] = await prepare(lora_service, plain(body))
            except RequestError as error:
                error.add_note(f"The prompt's index is {index}.")
                raise
        with tqdm(
            total=len(bodies), desc="Generating", unit="prompt", disable=not use_tqdm
        ) as progress:
            await for_each(range(len(bodies)), run, service.client.num_slots)
    return [outputs[index] for index in range(len(bodies))]


async def _retrieve(
    host: ModelHost,
    kind: type[Embedding] | type[Scoring],
    inputs: list[Any],
    fields: Json,
    use_tqdm: bool,
) -> list[tuple[Any, list[int]]]:
    """Embed or score the inputs, and return each one's result and token ids.

    All are checked before any runs.
    """
    check_keywords(fields, RetrievalFields)
    options = parse(RetrievalFields, plain(fields)).options
    results: list[tuple[Any, list[int]]] = []
    async with host.using() as (service, _):
        tasks: list[Any] = []
        for start in range(0, len(inputs), RETRIEVED_AT_ONCE):
            try:
                chunk = inputs[start : start + RETRIEVED_AT_ONCE]
                tasks.append(await asyncio.to_thread(kind, service.client, chunk, options))
            except RequestError as error:
                error.add_note(f"Numbers count from input {start}.")
                raise
        with tqdm(
            total=len(inputs), desc="Reading", unit="input", disable=not use_tqdm
        ) as progress:
            for task in tasks:
                ids = [prompt.token_ids.tolist() for prompt in task.prompts]
                results += zip((await task.run()).tolist(), ids, strict=True)
                progress.update(len(ids))
    return results


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


def _release(core: Core, loop: asyncio.AbstractEventLoop) -> None:
    """Release the engine, and stop the loop once the calls in flight have got its error."""
    core.engine.release()

    async def finish() -> None:
        await asyncio.gather(
            *asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True
        )
        loop.stop()

    loop.call_soon_threadsafe(lambda: loop.create_task(finish()))
