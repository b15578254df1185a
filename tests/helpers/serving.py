"""The real engine and the real server, on a tiny checkpoint."""

import asyncio
import contextlib
import dataclasses
import http.client
import json
import random
import shutil
import threading
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from jaxserve.config import EngineConfig
from jaxserve.core.engine_core import Core
from jaxserve.core.loading import model_worker
from jaxserve.core.runtime.compiling.compiler import Compiler
from jaxserve.core.runtime.compiling.warmup import num_compilations
from jaxserve.core.scheduling.buckets import Buckets
from jaxserve.frontend.client import connect
from jaxserve.frontend.client.streaming import collect
from jaxserve.frontend.server.app import Server
from jaxserve.frontend.server.options import ServerOptions
from jaxserve.frontend.tasks.request_builder import RequestBuilder
from jaxserve.ops.cpu import library
from jaxserve.request import SamplingParams

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
TINY = ROOT / "checkpoints" / "tiny-qwen3"
EXPECTED = [json.loads(line) for line in (DATA / "expected.jsonl").read_bytes().splitlines()]
COUNT = EXPECTED[0]  # "<think>\nI count 3, 4, 5, ... 29.\n</think>\n\nI reached 29."
EOS, SECOND_EOS, VOCAB_SIZE = 542, 540, 576
OPTIONS = {
    "dtype": "float32",  # which the references are in; "auto" is bfloat16 on a card
    "served_model_name": "tiny",
    "max_model_len": 512,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 32,
}
# How far two of the engine's paths may differ. On the native kernels they have the same bits.
OWN_TOLERANCE = 0 if jax.default_backend() == "cpu" and shutil.which("c++") else 1e-3


def skip_warm_up(compiler, warmup_shapes, have_arrays, timed):
    """Not a mock, which would keep every engine that it was called for."""
    have_arrays()


def need_native_kernels():
    if jax.default_backend() != "cpu" or not shutil.which("c++"):
        pytest.skip("needs a CPU backend and a C++ compiler")
    assert library.load()


def two_buckets(buckets, largest, smallest=1, halves=False, build=Buckets.__init__, **_):
    build(buckets, largest, smallest)
    buckets.lengths = sorted({min(512 if halves else 8, largest), largest})
    buckets.seconds = np.ones(len(buckets.lengths))


@contextlib.contextmanager
def few_programs(*, warm=False, all_buckets=False):
    """Engines that start inside pad to two buckets, and compile each when a step first needs it.

    Compiling is most of the tests' time. test_warmup.py checks the real buckets and warm-up.
    """
    with contextlib.ExitStack() as patches:
        if not warm:
            patches.enter_context(mock.patch.object(model_worker, "warm_up", skip_warm_up))
            patches.enter_context(
                mock.patch.object(model_worker.GenerationWorker, "prepare_updates")
            )
        if not all_buckets:
            patches.enter_context(mock.patch.object(Buckets, "__init__", two_buckets))
        yield


def optimised_sampler():
    """Optimise the sampler's programs that are compiled inside this context, for a busy engine.

    conftest.py turns XLA's optimisation off, and without it these run up to ten times slower.
    """

    def options(compiler, program, usual=Compiler.options):
        is_slow = program.name in ("draft", "find_cutoffs", "logprobs", "sample", "score")
        return usual(compiler, program) | ({"xla_backend_optimization_level": 2} if is_slow else {})

    return mock.patch.object(Compiler, "options", options)


def start_engine(model=TINY, *, warm=False, all_buckets=False, **options):
    with few_programs(warm=warm, all_buckets=all_buckets):
        core = Core(EngineConfig(model=str(model), **OPTIONS | options))
    return connect(core, core.card)


@contextlib.contextmanager
def running(model=TINY, **options):
    engine = start_engine(model, **options)
    with contextlib.closing(engine.core):
        yield engine
        assert_idle(engine)


def generate(engine, prompt_ids, **params):
    """One finished update. Greedy, unless the parameters say otherwise."""
    return generate_together(engine, [(prompt_ids, params)])[0]


def generate_together(engine, jobs):
    builder = RequestBuilder(engine)
    requests = [
        request
        for prompt_ids, params in jobs
        for request in builder.prepare(
            [prompt_ids], SamplingParams(**{"temperature": 0, "max_tokens": None} | params)
        )
    ]
    requests = [dataclasses.replace(request, index=at) for at, request in enumerate(requests)]
    return asyncio.run(asyncio.wait_for(collect(engine.batches(requests)), 300))


def mixed_jobs(count, seed=0):
    """Prompts that the model knows and ones that it does not, under every sampling option."""
    rng = random.Random(seed)
    options = {
        "temperature": [0, 0.7, 1.5],
        "top_k": [0, 5],
        "top_p": [1, 0.9],
        "min_p": [0, 0.05],
        "repetition_penalty": [1, 1.3],
        "frequency_penalty": [0, 0.5],
        "presence_penalty": [0, -0.5],
        "logit_bias": [{}, {11: -3.0, 13: 2.0}],
        "n": [1, 1, 1, 2],
        "min_tokens": [0, 5],
        "stop": [[], ["17, 1"]],
        "stop_token_ids": [[], [], [13]],
        "ignore_eos": [False, True],
        "logprobs": [None, 3],
        "prompt_logprobs": [None, None, 1],
    }
    jobs = []
    for index in range(count):
        prompt = rng.choice(EXPECTED)["prompt_ids"][:150]
        if index % 4 == 3:
            prompt = rng.choices(range(540), k=rng.randint(1, 100))
        params = {name: rng.choice(values) for name, values in options.items()}
        jobs.append((prompt, params | {"seed": index, "max_tokens": rng.randint(5, 100)}))
    return jobs


def exactly(wanted):
    """What another path of the same engine must give."""
    return pytest.approx(wanted, abs=OWN_TOLERANCE)


def assert_same_reply(got, wanted, atol=OWN_TOLERANCE):
    assert (got.token_ids, got.text, got.finish) == (wanted.token_ids, wanted.text, wanted.finish)
    for name in ("logprobs", "prompt_logprobs"):
        for ours, theirs in zip(getattr(got, name), getattr(wanted, name), strict=True):
            assert ours.token_id == theirs.token_id
            assert abs(ours.logprob - theirs.logprob) <= atol


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)


def wait_until_stored(engine):
    """Until the KV of all finished requests has reached the host or the disk."""
    core_engine = engine.core.engine
    store = core_engine.worker.kv_store
    core_engine.between_steps(store.save).result()
    store._writer.submit(int).result()


def assert_idle(engine):
    scheduler = engine.core.engine.scheduler
    wait_until(lambda: len(scheduler.slots.free) == engine.limits.max_num_seqs)
    wait_until(lambda: not engine._entries)
    assert not engine.stopped.done()
    assert not scheduler.slots.sequences
    assert not scheduler.waiting
    assert all(pool.num_free == pool.num_pages for pool in scheduler.pools)
    if scheduler.snapshots:
        assert scheduler.snapshots.pool.num_free == scheduler.snapshots.pool.num_pages


def metric(engine, name, **labels):
    """The sum of the series of that name that carry the labels."""
    return sum(
        sample.value
        for family in engine.metrics.registry.collect()
        for sample in family.samples
        if sample.name == f"jaxserve:{name}" and labels.items() <= sample.labels.items()
    )


def speculation_counts(engine):
    names = ["num_drafts", "num_draft_tokens", "num_verified_tokens", "num_accepted_tokens"]
    names += ["hedge_rounds", "hedge_wins"]
    return Counter({name: metric(engine, f"spec_decode_{name}_total") for name in names})


def edited_copy(source, folder, file_name="config.json", **changes):
    """A copy of a checkpoint, with keys of one JSON file replaced."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    path = folder / file_name
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))
    return folder


class Gate:
    def __init__(self, launch):
        self.permits = threading.Semaphore(0)
        self._launch = launch
        self._num_arrived = self._num_allowed = 0

    def launch(self, plan):
        self._num_arrived += 1
        self.permits.acquire()
        return self._launch(plan)

    def step(self, count, or_until=lambda: False):
        """Returns when the engine has come to the gate again."""
        self._num_allowed += count
        self.permits.release(count)
        wait_until(lambda: self._num_arrived > self._num_allowed or or_until())

    def step_until(self, condition):
        while not condition():
            self.step(1)
            time.sleep(0.01)  # so that a request in the socket is not outrun


class Served:
    """An engine behind a server on a free port, and a small client for it."""

    def __init__(self, engine, **options):
        self.engine, self.server = engine, Server(ServerOptions(**{"access_log": True} | options))
        self._num_compilations = num_compilations()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self.url = self._call(self.server.listen())
        if engine:
            self.attach(engine)

    def attach(self, engine):
        self.host = self.server.models.attach(engine)

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.engine:
            self.host.service.client.core.close()
        self._call(self.server.close())
        self._loop.call_soon_threadsafe(self._loop.stop)

    @contextlib.contextmanager
    def audited(self):
        """On leaving, every page and slot is free and nothing has compiled."""
        self._start_counting()
        yield
        assert_idle(self.engine)
        assert num_compilations() == self._num_compilations

    @contextlib.contextmanager
    def unaudited(self):
        """For the life of another engine, whose compilations the process counts as well."""
        assert num_compilations() == self._num_compilations
        yield
        self._start_counting()

    def _start_counting(self):
        self._num_compilations = num_compilations()

    @contextlib.contextmanager
    def stepping(self):
        """The engine stops before each launch, until the test lets it through."""
        gate = Gate(self.engine.core.engine.runner.launch)
        with mock.patch.object(self.engine.core.engine.runner, "launch", gate.launch):
            try:
                yield gate
            finally:
                gate.permits.release(10**6)

    def open(self, path, body=None, headers=None):
        """Sends the request and returns the connection, unread."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=300)
        payload = body if isinstance(body, bytes | None) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, payload, headers or {})
        return connection

    def send(self, path, body=None):
        """-> the status and the text."""
        with contextlib.closing(self.open(path, body)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def json(self, path, body=None):
        status, text = self.send(path, body)
        assert status == 200, text
        return json.loads(text)

    def frames(self, path, body):
        status, text = self.send(path, body | {"stream": True})
        assert status == 200, text
        *frames, done, nothing = text.split("\n\n")
        assert (done, nothing) == ("data: [DONE]", "")
        return [json.loads(frame.removeprefix("data: ")) for frame in frames if frame[0] != ":"]

    def complete(self, prompt, **fields):
        return self.json("/v1/completions", {"prompt": prompt, "temperature": 0} | fields)

    def chat(self, content, **fields):
        return self.json("/v1/chat/completions", chat_body(content, **fields))

    def chat_both_ways(self, content, **fields):
        """-> the whole reply's choice, with its usage, once a stream has added up to the same."""
        whole = self.chat(content, **fields)
        options = {"stream_options": {"include_usage": True}}
        *frames, last = self.frames("/v1/chat/completions", chat_body(content, **fields | options))
        choice, chunks = whole["choices"][0], [frame["choices"][0] for frame in frames]
        assert gist(joined(chunk["delta"] for chunk in chunks)) == gist(choice["message"])
        for key in ("finish_reason", "stop_reason"):
            assert chunks[-1][key] == choice[key]
        assert [i for chunk in chunks for i in chunk.get("token_ids", [])] == choice.get(
            "token_ids", []
        )
        assert_same_logprobs(
            [e for chunk in chunks for e in logprob_entries(chunk)], logprob_entries(choice)
        )
        for key in ("completion_tokens", "completion_tokens_details"):
            assert last["usage"][key] == whole["usage"][key]
        return choice | {"usage": whole["usage"]}

    def metrics(self):
        return list(text_string_to_metric_families(self.send("/metrics")[1]))


def logprob_entries(choice):
    return (choice["logprobs"] or {}).get("content", [])


def assert_same_logprobs(got, wanted):
    """Of a chat reply. Runners-up that nearly tie may change places, so they go unnamed."""

    def numbers(entry):
        return [each["logprob"] for each in [entry, *entry["top_logprobs"]]]

    for ours, theirs in zip(got, wanted, strict=True):
        assert ours["bytes"] == theirs["bytes"]
        assert numbers(ours) == exactly(numbers(theirs))


def joined(deltas):
    """The message that a client builds from a stream."""
    message = {"content": "", "reasoning_content": "", "tool_calls": []}
    for delta in deltas:
        for key in ("content", "reasoning_content"):
            message[key] += delta.get(key, "")
        for fragment in delta.get("tool_calls", []):
            if "id" in fragment:
                assert fragment["index"] == len(message["tool_calls"])
                message["tool_calls"].append(fragment)
            else:
                function = message["tool_calls"][fragment["index"]]["function"]
                function["arguments"] += fragment["function"]["arguments"]
    return message


def gist(message):
    """-> reasoning, content, and each call's name and arguments."""
    calls = message.get("tool_calls", [])
    assert len({call["id"] for call in calls}) == len(calls)
    functions = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
    return message["reasoning_content"] or "", message["content"] or "", functions


def chat_body(content, **fields):
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    return {"messages": messages, "temperature": 0} | fields
