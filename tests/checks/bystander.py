"""What one heavy request costs the others: `python -m tests.checks.bystander [NAME ...]`.

A name is that of a request, or of a kind of server in tests/helpers/servers.py. Those that generate
have a window of 32,768. Beside each request, one client sends short requests, and another streams
without a break if the model generates. Each request is sent at two sizes, ten times apart. The run
fails on a long wait, a 5xx, or time or memory that grows much faster than the size.
"""

import asyncio
import itertools
import json
import multiprocessing
import re
import sys
import tempfile
import time
import urllib.error
import urllib.request
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import aiohttp

from tests.helpers import awkward
from tests.helpers.awkward import (
    ADAPTERS,
    CHAT,
    COMPLETIONS,
    DECISIONS,
    EMBEDDINGS,
    MESSAGES,
    RERANK,
    RESPONSES,
)
from tests.helpers.processes import fetch, resident_mib, serve
from tests.helpers.servers import SHORT_REQUESTS, server_flags

MAX_GAP, MAX_SHORT = 0.25, 1  # seconds
MAX_GROWTH = 2.5  # times that of the size
NOISE_SECONDS, NOISE_MIB = 0.2, 20  # a smaller cost counts as this much
# Attention and llguidance's parser take more than linear time, which only their own request pays.
SUPERLINEAR = {"128 choices, prompt", "strict tools", "optional properties", "ambiguous grammar"}
ARGUMENTS = {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(8)}}
CUT = {"truncate_prompt_tokens": 500}


def constrained(**constraint):
    return COMPLETIONS, {"prompt": "a", "structured_outputs": constraint}


def forced(count, **fields):
    return {"prompt": "a", "max_tokens": count, "min_tokens": count} | fields


def messages(count):
    call = {"id": "1", "function": {"name": "f0", "arguments": '{"p0": "a"}'}}
    turns = [{"role": "user", "content": "Go on."}, {"role": "assistant", "tool_calls": [call]}]
    turns.append({"role": "tool", "content": "Done."})
    return {"messages": list(itertools.islice(itertools.cycle(turns), count))}


def lark(source, count):
    return COMPLETIONS, forced(count, structured_outputs={"grammar": source})


def response_items(count):
    """They are over the window at either size, so this times their preparation alone."""
    call = {"type": "function_call", "call_id": "1", "name": "f0", "arguments": '{"p0": "a"}'}
    result = {"type": "function_call_output", "call_id": "1", "output": "Done." * 20}
    items = itertools.cycle([{"role": "user", "content": "Go on."}, call, result])
    return {"input": list(itertools.islice(items, count)), "max_output_tokens": 1}


def anthropic_turns(count):
    call = {"type": "tool_use", "id": "1", "name": "f0", "input": {"p0": "a"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "Done."}
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    return {"messages": [{"role": "user", "content": "Go on."}, *turns * (count // 2)]}


def in_parts(kind, count):
    return [{"role": "user", "content": [{"type": kind, "text": kind[0]}] * count}]


def pairs(num_query_words, num_document_words, count=1, **fields):
    documents = [f"{number} " + "word " * num_document_words for number in range(count)]
    return {"query": "what " * num_query_words, "documents": documents} | fields


def questions(count, state="It is noon.", **question):
    asked = {f"q{n}": {"type": "noul", "instructions": f"{n}?"} | question for n in range(count)}
    return DECISIONS, {"state": state, "questions": asked}


# name -> its sizes, and the request of a size
GENERATING = {
    "chain of $refs": ([500, 5000], lambda n: constrained(json=awkward.chain_of_refs(n))),
    "doubling $refs": ([6, 60], lambda n: constrained(json=awkward.doubling_refs(n))),
    "slow regex": ([500, 5000], lambda n: constrained(regex=awkward.slow_regex(n))),
    "chain of rules": ([2000, 20_000], lambda n: constrained(grammar=awkward.chain_of_rules(n))),
    "GBNF rules": ([200, 2000], lambda n: constrained(grammar=awkward.chain_in_gbnf(n))),
    "optional properties": (
        [500, 5000],
        lambda n: constrained(json=awkward.optional_properties(n)),
    ),
    "choices": ([5000, 50_000], lambda n: constrained(choice=list(map(str, range(n))))),
    "ambiguous grammar": ([100, 1000], lambda n: lark('start: s "!"\ns: s s | "a"', n)),
    "forced text": ([4, 40], lambda n: lark(awkward.doubling_rules(n), 9)),
    "exploding regex": ([100, 1000], lambda n: lark("start: /[ab]*a[ab]{40}!/", n)),
    "strict tools": (
        [20, 200],
        lambda n: (
            CHAT,
            messages(1)
            | {"tools": awkward.functions(n, ARGUMENTS), "tool_choice": "required"}
            | {"max_tokens": 9},
        ),
    ),
    "messages": ([1600, 16_000, 10**6], lambda n: ("/tokenize", messages(n))),
    "text to tokenize": (
        [400_000, 4_000_000],
        lambda n: ("/tokenize", {"prompt": "a b" * (n // 3)}),
    ),
    "messages to render": (
        [1600, 16_000],
        lambda n: ("/v1/chat/completions/render", messages(n) | {"truncate_prompt_tokens": -1}),
    ),
    "ids to detokenize": ([400_000, 4_000_000], lambda n: ("/detokenize", {"tokens": [300] * n})),
    "escapes in a string": ([10**6, 10**7], lambda n: (COMPLETIONS, forced(1, user="\n" * n))),
    "keys of a map": (
        [50_000, 500_000, 3_000_000],
        lambda n: (COMPLETIONS, forced(1, metadata=dict.fromkeys(range(n), 0))),
    ),
    "prompts": ([200, 2000], lambda n: (COMPLETIONS, forced(1, prompt=[[7] * 2000] * n))),
    "short prompts": (
        [100, 1000],
        lambda n: (COMPLETIONS, forced(1, prompt=[[k // 500, k % 500] * 150 for k in range(n)])),
    ),
    "128 choices, prompt": (
        [3200, 32_000],
        lambda n: (COMPLETIONS, forced(1, prompt=[n % 7] * n, n=128)),
    ),
    "prompt logprobs": (
        [78, 780],
        lambda n: (COMPLETIONS, forced(1, prompt=[7] * n, n=128, prompt_logprobs=20)),
    ),
    "unread stream": (
        [125, 1250],
        lambda n: (COMPLETIONS, forced(n, n=31, logprobs=20, stream=True)),
    ),
    "stop strings": (
        [100, 1000],
        lambda n: (
            COMPLETIONS,
            forced(n, n=31, logit_bias={64: 100}, stop=[f"{'a' * 1020}{k}" for k in range(64)]),
        ),
    ),
    "response items": ([1600, 16_000], lambda n: (RESPONSES, response_items(n))),
    "response parts": (
        [300, 3000],
        lambda n: (RESPONSES, {"input": in_parts("input_text", n), "max_output_tokens": 1}),
    ),
    "turns to count": ([1600, 16_000], lambda n: (f"{MESSAGES}/count_tokens", anthropic_turns(n))),
    "message blocks": (
        [300, 3000],
        lambda n: (MESSAGES, {"messages": in_parts("text", n), "max_tokens": 1}),
    ),
}
# The short requests and the stream are on the first adapter.
ADAPTING = {
    "adapter's choices": ([30, 300], lambda n: (COMPLETIONS, forced(n, n=32, model=ADAPTERS[1]))),
    "adapter's prompts": (
        [100, 1000],
        lambda n: (
            COMPLETIONS,
            forced(1, prompt=[[k // 500, k % 500] * 150 for k in range(n)], model=ADAPTERS[1]),
        ),
    ),
}
EMBEDDING = {
    "texts to embed": ([200, 2000], lambda n: (EMBEDDINGS, {"input": ["word " * 100] * n})),
    "ids to embed": ([200, 2000], lambda n: (EMBEDDINGS, {"input": [[7] * 400 + [540]] * n})),
    "text to cut": ([80_000, 800_000], lambda n: (EMBEDDINGS, {"input": "word " * n} | CUT)),
}
RERANKING = {
    "pairs": ([200, 2000], lambda n: ("/score", {"text_1": ["a"] * n, "text_2": ["b"] * n})),
    "long texts to score": (
        [20_000, 200_000],
        lambda n: ("/v1/score", {"text_1": "a " * n, "text_2": "b " * n, **CUT}),
    ),
    "long pair": ([20_000, 200_000], lambda n: (RERANK, pairs(n, n, **CUT))),
    "query by documents": ([200, 2000], lambda n: (RERANK, pairs(10 * n, 1, n, **CUT))),
    "documents": ([200, 2000], lambda n: ("/rerank", pairs(5, 20, n))),
    "documents to cut": ([40, 400], lambda n: ("/v2/rerank", pairs(5, 2000, n, **CUT))),
}
DECIDING = {
    "questions": ([100, 1000], questions),
    "state": ([40, 400], lambda n: questions(9, "word " * n)),
    "state by questions": ([30, 300], lambda n: questions(n, "word " * 100 * n)),
    "options": ([25, 250], lambda n: questions(9, type="choice", criteria=dict.fromkeys(range(n)))),
}
# by the kind of server
REQUESTS = {
    "generator": GENERATING,
    "adapters": ADAPTING,
    "embedder": EMBEDDING,
    "scorer": RERANKING,
    "judge": RERANKING,
    "decider": DECIDING,
}


def send(url, kind, name, size):
    """In a process of its own -> the status, and the seconds that it took."""
    path, body = REQUESTS[kind][name][1](size)
    payload, started = json.dumps(body).encode(), time.monotonic()
    try:
        with urllib.request.urlopen(url + path, payload) as reply:
            while body.get("stream") and is_crowded(url):
                pass
            while reply.read(2**20):
                pass
            return reply.status, time.monotonic() - started
    except urllib.error.HTTPError as error:
        return error.code, time.monotonic() - started


def is_crowded(url):
    time.sleep(0.5)
    return float(re.search(r"requests_running{.*} (\S+)", fetch(f"{url}/metrics"))[1]) > 3


async def beside(url, pid, work, kind):
    """-> the longest gap in a stream, the slowest short request, and the growth of memory."""
    gap = short = 0
    before = peak = resident_mib(pid)
    path, body = SHORT_REQUESTS[kind]

    async def stream():
        nonlocal gap
        while path == COMPLETIONS and not work.done():
            async with session.post(path, json=body | forced(500, stream=True)) as reply:
                last = None
                async for _ in reply.content.iter_any():
                    now = time.monotonic()
                    gap, last = max(gap, now - (last or now)), now
                    if work.done():
                        return

    async def ask():
        nonlocal short, peak
        while not work.done():
            started = time.monotonic()
            async with session.post(path, json=body) as reply:
                assert reply.status == 200, await reply.text()
            short, peak = max(short, time.monotonic() - started), max(peak, resident_mib(pid))
            await asyncio.sleep(0.1)

    async with aiohttp.ClientSession(url) as session:
        await asyncio.gather(stream(), ask())
    return gap, short, peak - before


def measure(sender, url, pid, kind, name):
    """Prints a line for each size -> whether it has failed."""
    has_failed, last = False, None
    for size in REQUESTS[kind][name][0]:
        work = sender.submit(send, url, kind, name, size)
        gap, short, grown = asyncio.run(beside(url, pid, work, kind))
        status, seconds = work.result()
        costs = max(seconds, NOISE_SECONDS) / size, max(grown, NOISE_MIB) / size
        growth = max(now / then for now, then in zip(costs, last or costs, strict=True))
        faults = {"5xx": status >= 500, "wait": gap > MAX_GAP or short > MAX_SHORT}
        faults["growth"] = growth > MAX_GROWTH and name not in SUPERLINEAR
        has_failed, last = has_failed or any(faults.values()), costs
        figures = f"{status:8}{seconds:9.2f}{grown:7}{gap:8.2f}{short:10.2f}"
        print(f"{kind:10}{name:20}{size:10,}{figures}", *filter(faults.get, faults), flush=True)
    return has_failed


def main(names):
    if unknown := {*names}.difference(REQUESTS, *REQUESTS.values()):
        sys.exit(f"no request or kind of server is called {min(unknown)!r}")
    context, has_failed = multiprocessing.get_context("spawn"), False
    print("server    request                   size  status  seconds  + MiB  gap, s  short, s")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as sender:
        for kind, requests in REQUESTS.items():
            if not (chosen := [name for name in requests if not names or {kind, name} & {*names}]):
                continue
            flags = server_flags(kind, Path(folder), 65_536, window=32_768)
            with serve(Path(folder) / "log", *flags) as (server, url, _):
                sender.submit(send, url, kind, next(iter(requests)), 1).result()
                for name in chosen:
                    has_failed |= measure(sender, url, server.pid, kind, name)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
