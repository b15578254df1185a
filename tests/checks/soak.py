"""5,000 mixed requests from 64 clients, a fifth of which leave: `python -m tests.checks.soak`.

Further arguments are flags for the server, which runs as a process of its own on tiny-qwen3.
"""

import asyncio
import contextlib
import random
import re
import subprocess
import sys
from collections import Counter

import aiohttp

from tests.helpers.processes import resident_mib
from tests.helpers.random_requests import random_chat
from tests.helpers.serving import ROOT, TINY

NUM_REQUESTS, NUM_CLIENTS, NUM_ROUNDS = 5000, 64, 5
FLAGS = ["--port", "0", "--model", TINY, "--max-model-len", "512", "--kv-cache-tokens", "2048"]


async def ask(session, seed):
    rng = random.Random(f"client {seed}")
    body = random_chat(seed, may_compress=True) | {"stream": rng.random() < 0.5}
    if "reasoning_compression" not in body:
        body["n"] = rng.choice([1, 1, 1, 3])
    patience = rng.uniform(0, 0.6) if seed % 5 == 0 else 600
    if seed % 5 == 0:
        body |= {"max_tokens": 250, "min_tokens": 250, "stop": None}
    with contextlib.suppress(TimeoutError):
        async with (
            asyncio.timeout(patience),
            session.post("/v1/chat/completions", json=body) as got,
        ):
            return 500 if "server_error" in await got.text() else got.status
    return "left" if seed % 5 == 0 else "hung"


async def gauges(session, pid):
    await asyncio.sleep(1)
    async with session.get("/metrics") as response:
        series = dict(re.findall(r"^jaxserve:(\w+){.*} (\S+)", await response.text(), re.M))
    names = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]
    return sum(float(series[n]) for n in names), series["compilations_total"], resident_mib(pid)


async def soak(url, pid):
    outcomes, connector = Counter(), aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(url, connector=connector) as session:

        async def client(seeds):
            for seed in seeds:
                outcomes.update([await ask(session, seed)])

        readings = [await gauges(session, pid)]
        for first in range(0, NUM_REQUESTS, NUM_REQUESTS // NUM_ROUNDS):
            seeds = iter(range(first, first + NUM_REQUESTS // NUM_ROUNDS))
            await asyncio.gather(*(client(seeds) for _ in range(NUM_CLIENTS)))
            readings.append(await gauges(session, pid))
            print(dict(outcomes), "held {}, compiled {}, {} MiB".format(*readings[-1]), flush=True)
    held, compiled, resident = zip(*readings, strict=True)
    assert outcomes.keys() <= {200, "left"}
    assert (set(held), len(set(compiled))) == ({0}, 1)
    assert resident[-1] < 1.05 * resident[1]


if __name__ == "__main__":
    command = [sys.executable, ROOT / "serve.py", *FLAGS, *sys.argv[1:]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            asyncio.run(soak(server.stdout.readline().split()[-1], server.pid))
        finally:
            server.terminate()
