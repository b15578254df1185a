"""A large request, or a large reply, leaves room for the others."""

import asyncio
import contextlib
import json
import random
import threading
import tracemalloc
from unittest import mock

import pytest

from jaxserve.core.scheduling import scheduler, sequence
from jaxserve.frontend.client.streaming import MAX_BATCH, Inbox
from jaxserve.frontend.protocols import json_reader
from jaxserve.frontend.protocols.json_writer import BLOCK_CHARACTERS, Lazy, Writer
from jaxserve.frontend.protocols.service import ROUTES
from jaxserve.request import Update
from tests.checks import awkward_crowd, bystander
from tests.helpers import awkward
from tests.helpers.awkward import COMPLETIONS
from tests.helpers.servers import SHORT_REQUESTS, write_model
from tests.helpers.serving import Served, generate_together, start_engine, wait_until


def test_awkward_requests_beside_a_bystander(tiny):
    outcomes = asyncio.run(awkward_crowd.crowd(tiny.url, iter(range(400)), size=200))
    assert min(outcomes[200], outcomes[400]) > 80
    assert outcomes["same"]


@pytest.mark.parametrize("kind", [kind for kind in SHORT_REQUESTS if kind != "generator"])
def test_awkward_requests_to_the_other_kinds_of_server(tmp_path, kind):
    model, adapters = write_model(kind, tmp_path)
    options = {"enable_lora": bool(adapters), "lora_modules": tuple(adapters.items())}
    with Served(start_engine(model, **options)) as served:
        for size in (40, 400):
            outcomes = asyncio.run(
                awkward_crowd.crowd(served.url, iter(range(size, size + 25)), size, kind)
            )
            assert min(outcomes[200], outcomes[400] + outcomes[422], outcomes["same"]) > 0


def test_every_route_is_in_the_crowd_and_in_the_benchmark():
    seeded = [(seed, kind) for seed in range(100) for kind in SHORT_REQUESTS]
    assert {awkward.Awkward(seed, 2).request_for(kind)[0] for seed, kind in seeded} == {*ROUTES}
    assert bystander.REQUESTS.keys() == SHORT_REQUESTS.keys()
    heavy = [each for requests in bystander.REQUESTS.values() for each in requests.values()]
    assert {make(1)[0] for _, make in heavy} == {*ROUTES}
    assert all(sizes[1] == 10 * sizes[0] for sizes, _ in heavy)


def test_a_reader_that_has_fallen_behind_lets_the_loop_turn():
    async def read():
        inbox, turns = Inbox(asyncio.get_running_loop(), 1, None), []
        for _ in range(10 * MAX_BATCH):
            inbox.post(Update(None))
        for _ in range(10):
            asyncio.get_running_loop().call_soon(turns.append, None)
            assert len(await inbox.take()) == MAX_BATCH
        return len(turns)

    assert asyncio.run(read()) == 10


def test_a_large_reply_is_never_in_memory_whole(tiny):
    body = {"prompt": [7] * 200, "n": 12, "prompt_logprobs": 20, "max_tokens": 1}
    num_bytes = 0
    tracemalloc.start()
    try:
        with contextlib.closing(tiny.open(COMPLETIONS, body)) as connection:
            response = connection.getresponse()
            while part := response.read(2**16):
                num_bytes += len(part)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < num_bytes > 3_000_000


@pytest.mark.parametrize("seed", range(20))
def test_json_in_pieces_is_the_same_json(seed):
    def build(rng, depth, listed):
        kind, count = rng.randrange(4 if depth else 1), rng.choice([0, 1, 2, 9])
        if kind == 0:
            return rng.choice([None, 1.5, "é\u2028", "a" * (BLOCK_CHARACTERS // 50)])
        items = [build(rng, depth - 1, listed) for _ in range(count)]
        return [dict(zip('a"cdefghi', items, strict=False)), items, listed(items)][kind - 1]

    plain = build(random.Random(seed), 4, list)
    lazy = build(random.Random(seed), 4, lambda items: Lazy(items, 2))
    assert b"".join(Writer().blocks_here(lazy)) == json.dumps(plain).encode()


def test_a_large_body_is_parsed_off_the_loop_by_code_that_lets_other_threads_run(tiny):
    def parse(self, text, decode=json_reader._PatientDecoder.decode):
        threads.append(threading.current_thread().name)
        return decode(self, text)

    threads = []
    with mock.patch.object(json_reader._PatientDecoder, "decode", parse):
        assert tiny.json("/detokenize", {"tokens": [64] * 200_000})["prompt"] == "a" * 200_000
    assert [name.partition("_")[0] for name in threads] == ["large-request"]


def test_a_long_agent_conversation_is_within_the_limits(tiny):
    tools = awkward.functions(200, bystander.ARGUMENTS)
    assert tiny.json("/tokenize", bystander.messages(5000) | {"tools": tools})["count"] > 100_000
    for tool in tools:
        tool["function"]["strict"] = True
    body = bystander.messages(5000) | {"tools": tools}
    assert "maximum context length" in tiny.send(awkward.CHAT, body)[1]


def test_a_prompt_is_hashed_once_and_not_on_the_engines_thread(tiny):
    def page_key(*args, page_key=sequence.page_key):
        threads.append(threading.current_thread().name)
        return page_key(*args)

    threads = []
    with mock.patch.object(sequence, "page_key", page_key):
        tiny.complete([9] * 320, n=20, max_tokens=1)
    assert (len(threads), "engine" in threads) == (20, False)


@pytest.mark.parametrize(
    "heavy",
    [
        {"n": 100, "max_tokens": 60},
        {"prompt": [[n] * 400 for n in range(20)], "max_tokens": 1},
        {"prompt": [[n] * 40 for n in range(100)], "max_tokens": 1},
    ],
    ids=["choices", "long prompts", "many prompts"],
)
def test_a_short_request_passes_one_that_fills_the_engine(tiny, heavy):
    def texts(reply):
        return [choice["text"] for choice in reply["choices"]]

    heavy = {"prompt": "a", "seed": 1, "ignore_eos": True} | heavy
    short, engine = {"prompt": "b", "max_tokens": 2, "temperature": 0}, tiny.engine.core.engine
    with tiny.stepping() as gate:
        first = tiny.open(COMPLETIONS, heavy)
        gate.step(12)
        second = tiny.open(COMPLETIONS, short)
        wait_until(lambda: engine._inbox.qsize())
        gate.step(10)
        second.sock.settimeout(10)
        assert second.getresponse().status == 200
    assert texts(json.load(first.getresponse())) == texts(tiny.json(COMPLETIONS, heavy))


def test_a_short_request_passes_a_medium_one_that_waits_behind_a_long_prefill(tiny):
    inbox, clients = tiny.engine.core.engine._inbox, []
    with tiny.stepping() as gate:
        for token_id, count in [(21, 500), (22, 50), (23, 1)]:
            clients.append(tiny.open(COMPLETIONS, {"prompt": [token_id] * count, "max_tokens": 1}))
            if count < 500:
                wait_until(inbox.qsize)
            gate.step(1)
        gate.step(4)
        clients[2].sock.settimeout(10)
        assert clients[2].getresponse().status == 200
    assert [client.getresponse().status for client in clients[:2]] == [200, 200]


@contextlib.contextmanager
def plans_of(server):
    """-> the plans that are launched from now on."""
    runner, plans = server.engine.core.engine.runner, []

    def launch(plan, launch=runner.launch):
        plans.append(plan)
        return launch(plan)

    with mock.patch.object(runner, "launch", launch):
        yield plans


def test_requests_take_turns_of_a_steps_worth_of_prompts(tiny):
    inbox, clients = tiny.engine.core.engine._inbox, []
    with plans_of(tiny) as plans, tiny.stepping() as gate:
        clients.append(tiny.open(COMPLETIONS, {"prompt": [30], "min_tokens": 2, "max_tokens": 2}))
        gate.step(1)
        for count, token_id in enumerate([31, 32], start=1):
            prompts = [[token_id] * 16] * 6  # a step holds two, and so short a prompt is not cached
            clients.append(tiny.open(COMPLETIONS, {"prompt": prompts, "max_tokens": 1}))
            wait_until(lambda count=count: inbox.qsize() == count)
        gate.permits.release(10**6)
        assert [client.getresponse().status for client in clients] == [200] * 3
    admitted = [each.request.prompt_ids[0] for plan in plans for each in plan.admitted]
    assert admitted == [30, *[31, 31, 32, 32] * 3]


@pytest.mark.parametrize(
    ("fields", "most"),
    [
        ({}, 4),
        ({"logit_bias": dict.fromkeys(range(8), 1)}, 1),
        ({"stop_token_ids": [*range(8)]}, 1),
        ({"repetition_penalty": 1.5}, 1),
        ({"prompt": [33] * 60}, 2),
    ],
    ids=["plain", "biases", "stop ids", "penalised tokens", "pages"],
)
def test_a_step_admits_few_choices_that_bring_much_to_the_device(tiny, fields, most):
    body = {"prompt": [33] * 7, "max_tokens": 1} | fields
    tiny.json(COMPLETIONS, body)  # which caches a long prompt
    with plans_of(tiny) as plans, mock.patch.object(scheduler, "MAX_ADMISSION_ENTRIES", 8):
        assert len(tiny.json(COMPLETIONS, body | {"n": 4})["choices"]) == 4
    assert max(len(plan.admitted) for plan in plans) == most


def test_a_chunk_deep_in_a_long_prompt_is_halved_unless_it_is_alone(tiny):
    def chunks(*jobs):
        with plans_of(tiny) as plans, mock.patch.object(scheduler, "LONG_CONTEXT", 100):
            generate_together(tiny.engine, jobs)
        prefills = (prefill for plan in plans for prefill in plan.prefills)
        return {each.num_tokens for each in prefills if 100 < each.start < 200}

    stream = [7], {"max_tokens": 30, "ignore_eos": True}
    assert chunks(([34] * 300, {"max_tokens": 1})) == {32}
    assert chunks(stream, ([35] * 300, {"max_tokens": 1})) == {16}
