"""When each model has a core. The cores are scripted, since real ones take seconds to start."""

import asyncio
import contextlib
import dataclasses
from concurrent.futures import Future
from unittest import mock

import pytest

from jaxserve.config import EngineConfig
from jaxserve.errors import EngineError, RequestError, ShuttingDown, StartError, Unavailable
from jaxserve.frontend.client import connect
from jaxserve.frontend.model_host import ModelHost, Weights
from jaxserve.frontend.served_models import ServedModels
from jaxserve.link.messages import ModelPlan
from jaxserve.request import Adapter


class Cores:
    def __init__(self, card):
        self.card, self.alive, self.started, self.broken = card, {}, [], set()
        self.most_alive, self.models = 0, ServedModels()

    def launch(self, config):
        core, name = mock.Mock(stopped=Future()), config.model

        async def connected():
            await asyncio.sleep(0.01)
            if name in self.broken:
                raise StartError("it is broken")
            return connect(core, dataclasses.replace(self.card, config=config, name=name))

        async def close():
            await asyncio.sleep(0.01)
            del self.alive[name]

        assert name not in self.alive
        self.alive[name] = core
        self.started.append(config)
        self.most_alive = max(self.most_alive, len(self.alive))
        return mock.Mock(connect=connected, close=close, pid=0)

    async def start(self, names, max_loaded):
        plans = [ModelPlan(EngineConfig(name, enable_lora=True), name) for name in names]
        await self.models.start(plans, self.launch, max_loaded)

    async def ask(self, name, seconds=0):
        async with self.models.using(self.models.route(name, "")) as (host, _), host.using():
            core = self.alive[name]
            await asyncio.sleep(seconds)
            assert self.alive.get(name) is core
            assert self.models.route(name, "").host is host
        return host

    async def kill(self, name):
        self.alive[name].stopped.set_result(EngineError("killed"))
        await asyncio.sleep(0.005)


@pytest.fixture
def run(shared_tiny):
    def run(test, names="abc", max_loaded=2):
        async def main():
            await cores.start(names, max_loaded)
            await asyncio.wait_for(test(cores), 30)
            await cores.models.close()

        cores = Cores(shared_tiny.engine.card)
        asyncio.run(main())
        assert (cores.alive, cores.most_alive) == ({}, max_loaded)

    return run


def test_the_least_recently_used_gives_way_and_an_idle_one_before_a_busy_one(run):
    async def test(cores):
        for name in "ac":
            await cores.ask(name)
        assert cores.alive.keys() == {"a", "c"}
        busy = asyncio.create_task(cores.ask("a", 0.2))
        await cores.ask("c", 0.01)
        await cores.ask("b")
        assert (cores.alive.keys(), busy.done()) == ({"a", "b"}, False)
        await busy

    run(test)


@pytest.mark.parametrize("max_loaded", [1, 2])
def test_steady_traffic_on_every_model_starves_none_and_drops_nothing(run, max_loaded):
    async def client(cores, name):
        for _ in range(4):
            await cores.ask(name, 0.013)

    run(lambda cores: asyncio.gather(*(client(cores, x) for x in "aabbcc")), "abc", max_loaded)


def test_two_busy_models_do_not_starve_a_third(run):
    async def test(cores):
        async def client(name, seconds):
            while not is_answered.is_set():
                await cores.ask(name, seconds)

        is_answered = asyncio.Event()
        clients = asyncio.gather(*(client("ab"[n % 2], 0.02 + 0.007 * n) for n in range(8)))
        await asyncio.sleep(0.05)
        await asyncio.wait_for(cores.ask("c"), 5)
        is_answered.set()
        await clients

    run(test)


def test_a_model_stays_if_the_request_for_another_leaves(run):
    async def test(cores):
        busy = asyncio.create_task(cores.ask("a", 0.1))
        await asyncio.sleep(0)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(cores.ask("b"), 0.01)
        assert await cores.ask("a") is await busy
        assert len(cores.started) == 1

    run(test, "ab", 1)


def test_a_start_that_fails_refuses_its_requests_and_is_tried_again(run):
    async def test(cores):
        cores.broken.add("a")
        await cores.kill("a")
        for _ in range(2):  # one that waits for the start, and one that comes after it
            with pytest.raises(Unavailable, match="cannot load a: it is broken"):
                await cores.ask("a")
            await asyncio.sleep(0.05)
        assert (len(cores.started), await cores.ask("b") is not None) == (3, True)
        cores.broken.clear()
        while cores.models.route("a", "").state != "ready":
            await asyncio.sleep(0.01)

    run(test, "ab")


def test_a_restart_keeps_adapters_and_does_not_serve_old_weights_for_updated_ones(run):
    async def test(cores):
        host = await cores.ask("a")
        host.service.adapters["tuned"], host.weights = Adapter("tuned", 1, "path"), Weights.UPDATED
        with pytest.raises(Unavailable, match="no loaded model can give way"):
            await cores.ask("b")
        await cores.kill("a")
        assert cores.models.route("tuned", "").names[0] == "a"
        gone = RequestError("lora_path", "it has gone")
        with (
            mock.patch.object(ModelHost, "load_adapter", side_effect=gone) as load,
            pytest.raises(Unavailable, match="lost its updated weights"),
        ):
            await cores.ask("a")
        assert (load.call_args.args, cores.started[-1].lora_modules) == (("tuned", "path"), ())
        assert cores.models.route("a", "").state == "needs weights"

    run(test, "ab", 1)


def test_closing_answers_the_requests_that_wait(run):
    async def test(cores):
        waiting = asyncio.create_task(cores.ask("c"))
        await asyncio.sleep(0)
        await cores.models.close()
        with pytest.raises(ShuttingDown):
            await waiting

    run(test)


def test_two_models_cannot_have_one_name(run):
    with pytest.raises(StartError, match="two models have the name a"):
        run(None, "aba")
