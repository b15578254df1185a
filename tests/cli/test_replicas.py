"""Replicas behind one server, each in a process of its own."""

import itertools
import os
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

from jaxserve.config import Limits
from jaxserve.frontend.replicas.routing import Destination, choose, page_keys
from jaxserve.request import Lane, Request, SamplingParams, StopPolicy
from tests.cli.test_processes import long_stream
from tests.helpers.adapters import matrix_shapes, random_adapter, write_adapter
from tests.helpers.processes import ONE_ROW, call, cores_of, series, serve
from tests.helpers.serving import COUNT, TINY, wait_until


def keys_of(ids, **fields):
    return page_keys(Request(ids, SamplingParams(), StopPolicy(), 1, (0, 0), **fields))


def replicas(count, num_pages=1000):
    return [Destination(Limits(4096, 8, 64, num_pages), True) for _ in range(count)]


def test_a_conversation_stays_unless_its_replica_is_much_busier():
    first, second = pair = replicas(2)
    second.remember(keys_of([*range(64)]))
    longer = keys_of([*range(99)])
    for loads, wanted in [((0, 8), second), ((0, 9), first), ((20, 40), second)]:
        first.load, second.load = loads
        assert choose(pair, longer) is wanted
    for other in ({"cache_key": b"a"}, {"adapter_id": 1}, {"lane": Lane(b"a")}):
        assert not second.num_matched(keys_of([*range(99)], **other))


@pytest.mark.parametrize("num_at_once", [1, 6, 48])
def test_conversations_with_one_system_prompt_spread_and_hit_as_in_one_large_cache(num_at_once):
    """Only all four caches together hold the conversations."""

    def hits(destinations):
        rng, total, running = random.Random(0), 0, []
        talks = [[*range(160)] for _ in range(48)]
        for talk in itertools.chain(*(rng.sample(talks, 48) for _ in range(6))):
            talk += rng.choices(range(999), k=rng.randint(20, 150))
            running.append(replica := choose(destinations, keys := keys_of(talk)))
            total += replica.num_matched(keys)
            replica.remember(keys)
            replica.load += 1
            if len(running) == num_at_once:
                running.pop(rng.randrange(num_at_once)).load -= 1
        return total

    assert hits(replicas(4, 500)) > 0.95 * hits(replicas(1, 2000))


@pytest.mark.skipif(
    sys.platform != "linux" or jax.default_backend() != "cpu", reason="needs /proc, or two cards"
)
def test_changes_reach_every_replica_and_a_dead_ones_requests_go_to_the_other(tmp_path):
    adapter = write_adapter(tmp_path / "adapter", *random_adapter(matrix_shapes(TINY), size=0.5))
    flags = *ONE_ROW, "-dp", "2", "--enable-admin", "--enable-lora", "--profile-dir", tmp_path
    with serve(tmp_path / "log", *flags) as (process, url, _), ThreadPoolExecutor(4) as threads:

        def complete(ids=COUNT["prompt_ids"], **fields):
            body = {"prompt": ids, "temperature": 0, "max_tokens": 9, "return_token_ids": True}
            return call(url, "/v1/completions", body | fields)

        def on_both(**fields):
            """Prompts of one request go to the least busy, one after another."""
            choices = complete([COUNT["prompt_ids"]] * 2, **fields)["choices"]
            (reply,) = {(*x["token_ids"], *x["weight_versions"]) for x in choices}
            return [*reply]

        def kill_and_wait(pid):
            os.kill(pid, signal.SIGKILL)
            wait_until(lambda: series(url, "replicas") == 1)

        for turn, ids in itertools.product((1, 2), ([5] * 40, [6] * 40)):
            usage = complete(ids * turn, stop=["e"])["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] == 32 * (turn - 1)
        assert call(url, "/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "/no"})[0] == 400
        call(url, "/v1/load_lora_adapter", {"lora_name": "a", "lora_path": str(adapter)})
        plain, adapted = on_both(), on_both(model="a")
        assert plain[:9] == COUNT["output_ids"][:9] != adapted[:9]

        call(url, "/pause?mode=keep", {})
        waiting = [threads.submit(complete) for _ in range(4)]
        wait_until(lambda: series(url, "num_requests_waiting") == 4)
        kill_and_wait(cores_of(process.pid)[0])
        wait_until(lambda: series(url, "replicas") == 2, 300)
        assert (series(url, "num_requests_waiting"), any(x.done() for x in waiting)) == (4, False)
        call(url, "/resume", {})
        assert [x.result()["choices"][0]["token_ids"] for x in waiting] == [plain[:9]] * 4
        assert on_both(model="a") == adapted

        update = {"model_path": str(TINY)}
        assert call(url, "/update_weights_from_disk", {"model_path": "/no"})[0] == 400
        assert call(url, "/update_weights_from_disk", update)["weight_version"] == 1
        write_adapter(adapter, *random_adapter(matrix_shapes(TINY), seed=1, size=0.5))
        call(url, "/start_profile", {})
        with long_stream(url) as first, long_stream(url) as second:
            kill_and_wait(cores_of(process.pid)[0])
            ends = [b"its replica has stopped" in stream.read() for stream in (first, second)]
        assert sorted(ends) == [False, True]
        wait_until(lambda: "is idle until" in (tmp_path / "log").read_text(), 300)
        assert call(url, "/stop_profile", {})["status"] == "written"
        assert on_both()[9:] == [1] * 9
        assert call(url, "/update_weights_from_disk", update)["weight_version"] == 2
        assert (series(url, "replicas"), on_both(model="a")[:9]) == (1, adapted[:9])
        call(url, "/v1/unload_lora_adapter", {"lora_name": "a"})
        wait_until(lambda: series(url, "replicas") == 2)
        assert (call(url, "/sleep", {}), complete()[0]) == ({"is_sleeping": True}, 503)
        call(url, "/wake_up", {})
        assert on_both()[9:] == [2] * 9
        assert call(url, "/v1/models/load", {"model": str(TINY)})["object"] == "model"
        assert (on_both(), series(url, "replicas")) == (plain, 2)

        for pid in cores_of(process.pid):
            os.kill(pid, signal.SIGKILL)
        assert process.wait(60) == 1
