"""Measure the throughput and latency of OpenAI-compatible servers."""

import argparse
import asyncio
import itertools
import json
import os
import random
import re
import statistics
import sys
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from typing import NamedTuple

import aiohttp

from jaxserve.cli.bench.prompts import task_request
from jaxserve.errors import StartError

_HEADING = "clients  tokens in/out  output tok/s  ratio  TTFT ms (max)  ms/token  tok/round  server"
_NOTABLE = re.compile(rb'"(?:usage":\s*{|error")')


class Timing(NamedTuple):
    """The times and token counts of one request."""

    first_token_seconds: float
    total_seconds: float
    prompt_tokens: int
    output_tokens: int


class Result(NamedTuple):
    """The figures of one run, or the medians of several."""

    output_tokens_per_second: float
    first_token_ms: float
    slowest_first_token_ms: float
    ms_per_token: float
    prompt_tokens: float
    output_tokens: float
    tokens_per_round: float  # of speculation; 0 if the server ran none or does not say


def run(args: argparse.Namespace) -> None:
    try:
        asyncio.run(_compare(args))
    except (aiohttp.ClientError, TimeoutError) as error:
        raise StartError(f"the benchmark failed: {type(error).__name__}: {error}") from error
    except (ValueError, LookupError, TypeError) as error:
        raise StartError(f"a server's reply is not in OpenAI's format: {error!r}") from error


async def _compare(args: argparse.Namespace) -> None:
    key = os.environ.get("OPENAI_API_KEY")
    async with aiohttp.ClientSession(
        # Servers drop idle connections at moments of their own, so none is reused.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=600),
        headers={"Authorization": f"Bearer {key}"} if key else None,
    ) as session:
        targets = [
            await _Target.connect(session, url, task, args)
            for url in args.url
            for task in args.task
        ]
        if not args.json:
            print(_HEADING)
        for num_clients in args.concurrency or (1, 8, 32):
            runs = defaultdict(list)
            for _ in range(args.repeats):
                for target in targets:
                    runs[target].append(await target.run(num_clients))
            medians = {
                target: Result(*map(statistics.median, zip(*results, strict=True)))
                for target, results in runs.items()
            }
            baseline = medians[targets[-1]].output_tokens_per_second
            for target, result in medians.items():
                ratio = result.output_tokens_per_second / baseline
                _print_result(target, num_clients, result, ratio, as_json=args.json)


def _print_result(
    target: "_Target", num_clients: int, result: Result, ratio: float, *, as_json: bool
) -> None:
    if as_json:
        load = {"url": target.url, "task": target.task, "clients": num_clients}
        print(json.dumps({**load, "ratio": ratio, **result._asdict()}))
    else:
        lengths = f"{result.prompt_tokens:.0f}/{result.output_tokens:.0f}"
        first = f"{result.first_token_ms:.0f} ({result.slowest_first_token_ms:.0f})"
        print(
            f"{num_clients:7}  {lengths:>13}  {result.output_tokens_per_second:12.1f}  "
            f"{ratio:5.2f}  {first:>13}  {result.ms_per_token:8.1f}  "
            f"{result.tokens_per_round or 1:9.2f}  {target.url} {target.task}"
        )
    sys.stdout.flush()


class _Target:
    """One server under one task."""

    def __init__(
        self, session: aiohttp.ClientSession, url: str, task: str, args: argparse.Namespace
    ) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self.task = task
        self._session = session
        self._args = args
        self._model = args.model
        self._lengths = random.Random(0)
        self._numbers = itertools.count()  # so that every server gets the same natural prompts

    @classmethod
    async def connect(
        cls, session: aiohttp.ClientSession, url: str, task: str, args: argparse.Namespace
    ) -> "_Target":
        target = cls(session, url, task, args)
        if not target._model:
            async with session.get(f"{target.url}/v1/models") as response:
                await _check(response)
                target._model = (await response.json())["data"][0]["id"]
        await target._request(min(args.output_len, 4))  # the first request is not timed
        return target

    async def run(self, num_clients: int) -> Result:
        async def client() -> list[Timing]:
            length, turns = self._args.output_len, range(self._args.requests_per_client)
            spread = length // 2 * self._args.vary_lengths
            return [
                await self._request(length + self._lengths.randint(-spread, spread)) for _ in turns
            ]

        before = await self._speculation_counts()
        started = time.perf_counter()
        clients = await asyncio.gather(*(client() for _ in range(num_clients)))
        seconds = time.perf_counter() - started
        counts = await self._speculation_counts() - before
        rounds, accepted = counts["drafts"], counts["accepted_tokens"]
        timings = [timing for client in clients for timing in client]
        first_ms = [1000 * timing.first_token_seconds for timing in timings]
        token_ms = [
            1000 * (t.total_seconds - t.first_token_seconds) / max(t.output_tokens - 1, 1)
            for t in timings
        ]
        return Result(
            output_tokens_per_second=sum(timing.output_tokens for timing in timings) / seconds,
            first_token_ms=statistics.median(first_ms),
            slowest_first_token_ms=max(first_ms),
            ms_per_token=statistics.median(token_ms),
            prompt_tokens=statistics.mean(timing.prompt_tokens for timing in timings),
            output_tokens=statistics.mean(timing.output_tokens for timing in timings),
            tokens_per_round=1 + accepted / rounds if rounds else 0,
        )

    async def _speculation_counts(self) -> Counter[str]:
        """Read the speculation counters from jaxserve's or vLLM's /metrics."""
        async with self._session.get(f"{self.url}/metrics") as response:
            text = await response.text(errors="replace")
        counts: Counter[str] = Counter()
        for name, value in re.findall(r"^\w+:spec_decode_num_(\w+)_total{.*} (\S+)", text, re.M):
            counts[name] += int(float(value))
        return counts

    async def _request(self, num_tokens: int) -> Timing:
        path, fields = task_request(self.task, next(self._numbers), self._args.input_len)
        body = {
            **fields,
            "model": self._model,
            "max_tokens": num_tokens,
            "temperature": self._args.temperature,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        started, first_token, usage = time.perf_counter(), None, None
        async with self._session.post(self.url + path, json=body) as response:
            await _check(response)
            async for line in _notable_lines(response):
                chunk = json.loads(line[5:])
                if "error" in chunk:
                    raise StartError(f"{self.url} failed in mid-stream: {chunk['error']}")
                if chunk.get("choices") and first_token is None:
                    first_token = time.perf_counter() - started
                usage = chunk.get("usage") or usage
        if first_token is None or usage is None:
            raise StartError(f"{self.url} sent a stream without tokens or without usage")
        total = time.perf_counter() - started
        return Timing(first_token, total, usage["prompt_tokens"], usage["completion_tokens"])


async def _notable_lines(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """Yield data lines up to the first choice, and then only those that may hold usage or an error.

    Parsing every token would make the clients the slowest part of a large load.
    """
    rest, has_started = b"", False
    async for part in response.content.iter_any():
        whole, _, rest = (rest + part).rpartition(b"\n")
        if has_started and not _NOTABLE.search(whole):
            continue
        for line in whole.splitlines():
            if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                has_started = has_started or bool(re.search(rb'"choices":\s*\[\s*{', line))
                yield line


async def _check(response: aiohttp.ClientResponse) -> None:
    if not response.ok:
        raise StartError(f"{response.url} answered {response.status}: {await response.text():.300}")
