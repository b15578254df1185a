"""Three real models at one address, each killed in turn: `python -m tests.checks.team_soak`.

Clients send each model seeded requests, and compare every answer with the first that it gave. Only
a model that is being killed may fail one. Further arguments are flags for the server.
"""

import asyncio
import json
import os
import random
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

import aiohttp

from jaxserve.config import DEFAULT_MODEL
from tests.helpers.processes import cores_of, serve
from tests.helpers.serving import chat_body

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
MODELS = [DEFAULT_MODEL, EMBEDDER, RERANKER]
TOPICS = ["the sea", "a lost key", "winter", "bread", "a robot", "the moon"]
CLIENTS_OF_A_MODEL, STEADY_SECONDS = 3, 10


def request_for(model, seed):
    """-> the path, the body, and the field of the reply that must never change."""
    rng = random.Random(seed)
    text = " ".join(f"Tell me about {x}." for x in rng.choices(TOPICS, k=rng.randint(1, 9)))
    if model == EMBEDDER:
        return "/v1/embeddings", {"input": [text, *TOPICS[: seed % 6]]}, "data"
    if model == RERANKER:
        return "/v1/rerank", {"query": text, "documents": TOPICS}, "results"
    sampling = {"seed": seed, "temperature": seed % 2, "logprobs": True, "stream": seed % 3 == 0}
    return "/v1/chat/completions", chat_body(text, max_tokens=12, **sampling), "choices"


async def answer(session, model, seed):
    """-> what must never change, or None if the request failed."""
    path, body, field = request_for(model, seed)
    async with session.post(path, json=body | {"model": model}) as response:
        text = await response.text()
    if response.status != 200 or '"server_error"' in text:
        return None
    parts = [x[6:] for x in text.splitlines() if x.startswith("data: {")] or [text]
    return [json.loads(part)[field] for part in parts]


async def soak(url, pid):
    outcomes, known, victim = Counter(), {}, None

    async def client(model, rng):
        while True:
            seed, victim_before = rng.randrange(12), victim
            if (got := await answer(session, model, seed)) is None:
                assert model in (victim_before, victim), f"{model} lost a request"
            else:
                assert got == known.setdefault((model, seed), got), f"{model} changed an answer"
            outcomes[model, "answered" if got else "failed when killed"] += 1

    async def is_ready(model):
        async with session.get("/health") as response:
            return (await response.json())["models"][model] == "ready"

    async with aiohttp.ClientSession(url) as session, asyncio.TaskGroup() as tasks:
        clients = [
            tasks.create_task(client(model, random.Random(number)))
            for model in MODELS
            for number in range(CLIENTS_OF_A_MODEL)
        ]
        for model, core in zip(MODELS, cores_of(pid), strict=True):
            await asyncio.sleep(STEADY_SECONDS)
            victim = model
            os.kill(core, signal.SIGKILL)
            await asyncio.sleep(1)
            while not await is_ready(model):
                await asyncio.sleep(0.2)
            print(f"{model} was killed and is back", flush=True)
            victim = None
        await asyncio.sleep(STEADY_SECONDS)
        for each in clients:
            each.cancel()
    for (model, outcome), count in sorted(outcomes.items()):
        print(f"{model}: {count:,} {outcome}")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(Path(folder) / "log", *MODELS, *sys.argv[1:]) as (server, url, _),
    ):
        asyncio.run(soak(url, server.pid))
