"""What one heavy request costs the others: `python -m tests.checks.bystander [NAME ...]`.

The server runs tiny-qwen3 with a window of 32,768. Beside each request, one client streams without
a break and another sends short requests. Most requests are sent at two sizes, ten times apart.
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
from tests.helpers.awkward import CHAT, COMPLETIONS
from tests.helpers.processes import fetch, resident_mib, serve
from tests.helpers.serving import TINY, edited_copy

MAX_GAP, MAX_SHORT = 0.25, 1  # seconds
ARGUMENTS = {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(8)}}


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


# name -> its sizes, and the request of a size
REQUESTS = {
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
}


def send(url, name, size):
    """In a process of its own -> the status, and the seconds that it took."""
    path, body = REQUESTS[name][1](size)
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


async def beside(url, pid, work):
    """-> the longest gap in a stream, the slowest short request, and the growth of memory."""
    gap = short = 0
    before = peak = resident_mib(pid)

    async def stream():
        nonlocal gap
        while not work.done():
            async with session.post(COMPLETIONS, json=forced(500, stream=True)) as reply:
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
            async with session.post(COMPLETIONS, json=forced(4)) as reply:
                assert reply.status == 200, await reply.text()
            short, peak = max(short, time.monotonic() - started), max(peak, resident_mib(pid))
            await asyncio.sleep(0.1)

    async with aiohttp.ClientSession(url) as session:
        await asyncio.gather(stream(), ask())
    return gap, short, peak - before


def main(names):
    context, has_failed = multiprocessing.get_context("spawn"), False
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as sender:
        model = edited_copy(TINY, Path(folder) / "model", max_position_embeddings=32_768)
        flags = "--model", model, "--kv-cache-tokens", "65536"
        with serve(Path(folder) / "log", *flags) as (server, url, _):
            sender.submit(send, url, "choices", 1).result()
            print("request                   size  status  seconds  + MiB  gap, s  short, s")
            for name in names or REQUESTS:
                for size in REQUESTS[name][0]:
                    work = sender.submit(send, url, name, size)
                    gap, short, grown = asyncio.run(beside(url, server.pid, work))
                    status, seconds = work.result()
                    has_failed |= gap > MAX_GAP or short > MAX_SHORT or status >= 500
                    figures = f"{status:8}{seconds:9.2f}{grown:7}{gap:8.2f}{short:10.2f}"
                    print(f"{name:20}{size:10,}{figures}", flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
