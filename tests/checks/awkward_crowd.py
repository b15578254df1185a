"""Awkward requests to every route, beside a bystander.

    python -m tests.checks.awkward_crowd [COUNT] [KIND ...] [FLAG ...]

Each kind of server in tests/helpers/servers.py gets half of its requests at each of two sizes. The
generator gets COUNT (20,000), and the others a tenth. Flags are for the servers. The run fails on a
death, a 5xx, a leaked page, a changed answer, or on passing its cap on memory or time.
"""

import asyncio
import itertools
import json
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import pytest

from tests.checks.soak import gauges
from tests.helpers.awkward import Awkward
from tests.helpers.processes import resident_mib, serve
from tests.helpers.servers import SHORT_REQUESTS, server_flags
from tests.helpers.serving import COUNT

NUM_CLIENTS, SIZES = 8, (2000, 20_000)
MAX_MIB, REQUEST_SECONDS, RUN_SECONDS = 4096, 180, 3600
BYSTANDER = {"prompt": COUNT["prompt_ids"], "temperature": 0, "max_tokens": 200}


async def post(session, path, body):
    """-> the status and the text. An error in mid-stream counts as the status."""
    async with asyncio.timeout(REQUEST_SECONDS), session.post(path, json=body) as reply:
        text = await reply.text()
    if (at := text.find('data: {"error"')) >= 0:
        return json.loads(text[at + 6 :].partition("\n")[0])["error"]["code"], text[at:]
    if (at := text.find("event: error\n")) >= 0 or (at := text.find("event: response.failed")) >= 0:
        return 500 if re.search('"(api|server)_error"', text[at:]) else 400, text[at:]
    return reply.status, text


async def answer(session, kind):
    """-> what the bystander is told, as a list of texts and numbers."""
    path, body = SHORT_REQUESTS[kind]
    status, text = await post(session, path, BYSTANDER if kind == "generator" else body)
    assert status == 200, text
    reply = json.loads(text)
    if "choices" in reply:
        return [reply["choices"][0]["text"]]
    numbers = json.dumps(reply.get("data") or reply.get("results") or reply["answers"])
    return [*map(float, re.findall(r"-?\d+\.\d+(?:e-?\d+)?", numbers))]


async def crowd(url, seeds, size, kind="generator"):
    """-> how many requests got each status. The bystander's answers count as `same`."""
    outcomes = Counter()
    async with aiohttp.ClientSession(url) as session:
        alone = await answer(session, kind)
        assert alone == [COUNT["text"].removesuffix("<|im_end|>")] if kind == "generator" else alone

        async def client():
            for seed in seeds:
                status, text = await post(session, *Awkward(seed, size).request_for(kind))
                assert status in (200, 400, 404, 413, 422), f"{kind}, seed {seed}: {text:.300}"
                outcomes[status] += 1

        async def bystander():
            while not all(task.done() for task in clients):
                assert await answer(session, kind) == pytest.approx(alone, abs=1e-4)
                outcomes["same"] += 1

        async with asyncio.TaskGroup() as tasks:
            clients = [tasks.create_task(client()) for _ in range(NUM_CLIENTS)]
            tasks.create_task(bystander())
    return outcomes


async def check(url, pid, count, kind):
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
        for size in SIZES:
            for done in range(0, count // 2, 1000):
                batch = itertools.islice(seeds, min(1000, count // 2 - done))
                outcomes += await crowd(url, batch, size, kind)
                assert (await gauges(session, pid))[:2] == (0, compiled)
                seconds, now = time.monotonic() - started, resident_mib(pid)
                used = f"{seconds:.0f} s, {now} MiB, at most {peak}"
                print(f"{kind}, size {size}:", dict(outcomes), used, flush=True)
        watching.cancel()


def main(count=20_000, *arguments):
    kinds = [*itertools.takewhile(SHORT_REQUESTS.__contains__, arguments)]
    for kind in kinds or SHORT_REQUESTS:
        with tempfile.TemporaryDirectory() as folder:
            log, flags = Path(folder) / "log", server_flags(kind, Path(folder), 8192)
            with serve(log, *flags, *arguments[len(kinds) :]) as (server, url, _):
                try:
                    share = int(count) // (1 if kind == "generator" else 10)
                    asyncio.run(check(url, server.pid, share, kind))
                finally:
                    print(log.read_text(), file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
