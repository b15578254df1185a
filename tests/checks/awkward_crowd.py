"""20,000 awkward requests beside a bystander: `python -m tests.checks.awkward_crowd [COUNT]`.

Further arguments are flags for the server, which runs on tiny-qwen3. The run fails on a death, a
5xx, a leaked page, a changed answer, or on passing its cap on memory or time.
"""

import asyncio
import itertools
import json
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp

from tests.checks.soak import gauges
from tests.helpers.awkward import Awkward
from tests.helpers.processes import resident_mib, serve
from tests.helpers.serving import COUNT, TINY

NUM_CLIENTS, SIZE = 8, 20_000
MAX_MIB, REQUEST_SECONDS, RUN_SECONDS = 4096, 180, 3600
BYSTANDER = {"prompt": COUNT["prompt_ids"], "temperature": 0, "max_tokens": 200}


async def post(session, path, body):
    """-> the status and the text. An error in mid-stream counts as the status."""
    async with asyncio.timeout(REQUEST_SECONDS), session.post(path, json=body) as reply:
        text = await reply.text()
    if (at := text.find('data: {"error"')) >= 0:
        return json.loads(text[at + 6 :].partition("\n")[0])["error"]["code"], text[at:]
    return reply.status, text


async def crowd(url, seeds, size):
    """-> how many requests got each status. The bystander's answers count as `same`."""
    outcomes = Counter()
    async with aiohttp.ClientSession(url) as session:

        async def client():
            for seed in seeds:
                status, text = await post(session, *Awkward(seed, size).request())
                assert status in (200, 400, 413), f"seed {seed}: {text:.300}"
                outcomes[status] += 1

        async def bystander():
            while not all(task.done() for task in clients):
                text = json.loads((await post(session, "/v1/completions", BYSTANDER))[1])
                assert text["choices"][0]["text"] + "<|im_end|>" == COUNT["text"]
                outcomes["same"] += 1

        async with asyncio.TaskGroup() as tasks:
            clients = [tasks.create_task(client()) for _ in range(NUM_CLIENTS)]
            tasks.create_task(bystander())
    return outcomes


async def check(url, pid, count):
    outcomes, peak, started = Counter(), 0, time.monotonic()

    async def watch_memory():
        nonlocal peak
        while (peak := max(peak, resident_mib(pid))) < MAX_MIB:
            await asyncio.sleep(0.5)
        raise MemoryError(f"the server's processes hold {peak} MiB")

    async with (
        asyncio.timeout(RUN_SECONDS),
        asyncio.TaskGroup() as tasks,
        aiohttp.ClientSession(url) as session,
    ):
        watching, seeds = tasks.create_task(watch_memory()), iter(range(count))
        compiled = (await gauges(session, pid))[1]
        for _ in range(0, count, 1000):
            outcomes += await crowd(url, itertools.islice(seeds, 1000), SIZE)
            assert (await gauges(session, pid))[:2] == (0, compiled)
            seconds, now = time.monotonic() - started, resident_mib(pid)
            print(dict(outcomes), f"{seconds:.0f} s, {now} MiB, at most {peak}", flush=True)
        watching.cancel()


if __name__ == "__main__":
    count, *flags = sys.argv[1:] or [20_000]
    with tempfile.TemporaryDirectory() as folder:
        log, flags = Path(folder) / "log", ["--model", TINY, "--kv-cache-tokens", "8192", *flags]
        with serve(log, *flags) as (server, url, _):
            try:
                asyncio.run(check(url, server.pid, int(count)))
            finally:
                print(log.read_text(), file=sys.stderr)
