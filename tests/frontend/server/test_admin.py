"""Swapping the model under traffic, and traces."""

import contextlib
import gzip
import json
import re
import urllib.error
import urllib.request
from pathlib import Path
from unittest import mock

import jax
import pytest
from safetensors.numpy import load_file, save_file

from jaxserve.core.runtime.compiling.warmup import num_compilations
from jaxserve.core.runtime.profiling import Profiler
from tests.core.engine.test_hard_grammars import Panic
from tests.frontend.protocols.test_reasoning import DIGITS, QUESTION
from tests.helpers.llms import device_bytes
from tests.helpers.processes import ONE_ROW, fetch, serve
from tests.helpers.random_models import write_model
from tests.helpers.serving import (
    COUNT,
    TINY,
    Served,
    edited_copy,
    few_programs,
    metric,
    optimised_sampler,
    start_engine,
    wait_until,
)
from tests.helpers.speculating import blurred_target, speculating

LOAD = "/v1/models/load"
BODY = {"prompt": COUNT["prompt_ids"] * 3, "temperature": 0, "max_tokens": 5, "logprobs": 0}


@pytest.fixture
def admin():
    with (
        few_programs(),
        Served(start_engine(served_model_name=None, dtype="float32"), enable_admin=True) as served,
        # Other tests in this process would lose their programs.
        mock.patch("jaxserve.core.engine_core.forget_programs") as served.forget,
    ):
        yield served


def test_the_old_model_serves_on_if_the_front_end_cannot_read_the_new_one(admin):
    with mock.patch("jaxserve.frontend.model_host.read_model_text", side_effect=OSError("gone")):
        assert admin.send(LOAD, {"model": str(blurred_target())})[0] == 400
    assert admin.json("/health")["model"] == admin.engine.core.card.name == str(TINY)
    assert admin.json("/v1/completions", BODY)["choices"]


@pytest.mark.parametrize(
    "place",
    ["jaxserve.frontend.model_host.read_model_text", "jaxserve.core.engine_core.Core._start"],
)
def test_a_panic_while_loading_leaves_the_old_model(admin, place):
    with mock.patch(place, side_effect=Panic):
        assert admin.send(LOAD, {"model": str(blurred_target())})[0] == 400
    assert admin.json("/v1/completions", BODY)["model"] == str(TINY)


def logprob(reply):
    return round(sum(reply["choices"][0]["logprobs"]["token_logprobs"]), 3)


def test_admin_routes_are_absent_unless_enabled(tiny):
    for path in (LOAD, "/start_profile", "/stop_profile"):
        assert tiny.send(path, {"model": str(TINY)})[0] in (404, 405)


@pytest.mark.parametrize("path", ["/stop_profile", "/start_profile"])
def test_a_profile_route_gets_a_503_before_the_model_is_ready_and_the_server_lives_on(tiny, path):
    with Served(None, profile_dir="traces") as server:
        status, text = server.send(path, {})
        assert (status, "not ready" in text) == (503, True), text
        server.attach(tiny.engine)
        assert server.complete("a", max_tokens=1)["choices"]


def test_a_swap_drains_running_requests_and_holds_new_ones(admin):
    old, other = logprob(admin.json("/v1/completions", BODY)), str(blurred_target())
    with admin.stepping() as gate:
        running = admin.open("/v1/completions", BODY)
        gate.step(1)
        loading = admin.open(LOAD, {"model": other})
        wait_until(lambda: admin.host.closed_since)
        waiting = admin.open("/v1/completions", BODY | {"model": str(TINY)})
        wait_until(lambda: admin.server.backpressure.num_choices == 2)
        assert admin.json("/health")["model"] == str(TINY)
    first, card, second = (json.load(each.getresponse()) for each in (running, loading, waiting))
    assert (logprob(first), card["id"], second["model"]) == (old, other, other)
    assert (logprob(second) != old, second["usage"]["prompt_tokens_details"]["cached_tokens"]) == (
        True,
        0,
    )


def test_twenty_swaps_compile_nothing_and_leave_memory_flat(admin):
    admin.engine, seen = True, set()  # the test's own reference would keep the first engine
    admin.json(LOAD, {"model": str(blurred_target())})  # its file's dtype needs other casts
    admin.json("/v1/completions", BODY)
    before = num_compilations(), device_bytes()
    for model in [blurred_target(), TINY] * 10:
        admin.json(LOAD, {"model": str(model)})
        seen.add((model, logprob(admin.json("/v1/completions", BODY))))
    assert (num_compilations(), device_bytes(), len(seen), admin.forget.called) == (
        *before,
        2,
        False,
    )


def test_a_swap_to_another_shape_is_warm_before_it_serves(tmp_path):
    """In a server of its own, where nothing is mocked and no other test has compiled."""

    def compilations():
        return re.search(r"compilations_total{.*} (\S+)", fetch(f"{url}/metrics"))[1]

    flags = ["--enable-admin", "--profile-dir", tmp_path / "traces", *ONE_ROW]
    with serve(tmp_path / "log", *flags) as (_, url, _):
        first, other = compilations(), tmp_path / "other"
        other.mkdir()
        with pytest.raises(urllib.error.HTTPError, match="400"):
            fetch(url + LOAD, {"model": str(other)})
        fetch(url + LOAD, {"model": str(write_model("qwen2", other))})
        warm = compilations()
        fetch(f"{url}/start_profile", {})
        options = {"top_k": 3, "top_p": 0.9, "presence_penalty": 1, "logprobs": 1, "echo": True}
        assert json.loads(fetch(f"{url}/v1/completions", {"prompt": [1, 2]} | options))[
            "model"
        ] == str(other)
        assert Path(json.loads(fetch(f"{url}/stop_profile", {}))["folder"]).is_dir()
        with pytest.raises(urllib.error.HTTPError, match="409"):
            fetch(f"{url}/stop_profile", {})
        assert float(first) < float(warm) == float(compilations())


def test_a_failed_load_leaves_the_old_model_and_another_shape_loads(admin, tmp_path):
    old = logprob(admin.json("/v1/completions", BODY))
    core, tensors = admin.engine.core, load_file(TINY / "model.safetensors")
    del tensors["model.layers.3.mlp.up_proj.weight"]
    save_file(tensors, edited_copy(TINY, tmp_path / "cut") / "model.safetensors")
    for model, cause in [
        ("./absent", "no such folder"),
        (tmp_path / "cut", "up_proj.weight is missing"),
    ]:
        with mock.patch.object(core, "replace", wraps=core.replace) as replace:
            status, text = admin.send(LOAD, {"model": str(model)})
        assert (status, cause in text, replace.called) == (400, True, model != "./absent")
        assert logprob(admin.json("/v1/completions", BODY)) == old
    admin.json(LOAD, {"model": str(write_model("qwen2", tmp_path)), "served_model_name": "new"})
    assert (admin.complete([1, 2])["model"], admin.forget.called) == ("new", True)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("model.norm.weight", "nan", "model.norm.weight holds a NaN"),
        ("model.layers.1.mlp.up_proj.weight", "inf", "up_proj.weight holds a NaN or an infinity"),
        ("model.norm.weight", "3e38", "cannot answer a request"),
    ],
)
def test_weights_that_give_no_numbers_are_refused(admin, tmp_path, name, value, cause):
    old = logprob(admin.json("/v1/completions", BODY))
    tensors = {k: v.astype("float32") for k, v in load_file(TINY / "model.safetensors").items()}
    tensors[name][:40] = float(value)
    save_file(tensors, edited_copy(TINY, tmp_path) / "model.safetensors")
    status, text = admin.send(LOAD, {"model": str(tmp_path)})
    assert (status, cause in text) == (400, True), text
    assert logprob(admin.json("/v1/completions", BODY)) == old


def test_a_failure_while_moving_the_old_weights_leaves_them_serving(tmp_path):
    def device_get(tree, device_get=jax.device_get):
        if any(leaf is last for leaf in jax.tree.leaves(tree)):
            raise MemoryError("the host is full")
        return device_get(tree)

    with few_programs(), Served(start_engine(draft=str(TINY)), enable_admin=True) as server:
        old = logprob(server.json("/v1/completions", BODY))
        last = jax.tree.leaves(server.engine.core.engine.offloader.holders[-1].params)[-1]
        with mock.patch.object(jax, "device_get", device_get):
            status, text = server.send(LOAD, {"model": str(TINY)})
        assert (status, "the host is full" in text) == (400, True)
        assert logprob(server.json("/v1/completions", BODY)) == old


@pytest.mark.parametrize("stream", [False, True])
def test_a_swap_does_not_wait_for_a_slow_reader(admin, stream):
    body = {"prompt": "a", "n": 24, "max_tokens": 500, "ignore_eos": True, "logprobs": 20}
    body |= {"stream": stream, "return_tokens_as_token_ids": True}
    admin.server._swap_wait_seconds = 20
    with optimised_sampler(), contextlib.closing(admin.open("/v1/completions", body)) as reader:
        wait_until(lambda: metric(admin.engine, "request_success_total") == 24)
        assert admin.json(LOAD, {"model": str(blurred_target())})
        assert admin.server.backpressure.num_choices == 24  # it is still being written
        assert (
            reader.getresponse().read().count(b'"finish_reason":' + b" " * (not stream) + b'"l')
            == 24
        )


def test_a_swap_shows_in_health_and_metrics_and_gives_up_at_its_deadline(admin):
    def gauges():
        samples = {sample.name: sample.value for each in admin.metrics() for sample in each.samples}
        return [
            samples[f"jaxserve:{n}"] for n in ("swap_in_progress", "num_requests_waiting_for_swap")
        ]

    with admin.stepping() as gate:
        running = admin.open("/v1/completions", BODY)
        gate.step(1)
        admin.server._swap_wait_seconds = 3
        loading = admin.open(LOAD, {"model": str(blurred_target())})
        wait_until(lambda: admin.host.closed_since)
        waiting = admin.open("/v1/completions", BODY)
        wait_until(lambda: gauges() == [1, 1], seconds=2)
        assert admin.json("/health")["swapping"]
        admin.server._swap_wait_seconds = 0
        assert admin.send("/health")[0] == 503
        refusal = loading.getresponse()
        assert (refusal.status, b"--swap-wait-seconds" in refusal.read()) == (409, True)
    assert {json.load(each.getresponse())["model"] for each in (running, waiting)} == {str(TINY)}
    assert (admin.send("/health")[0], gauges()) == (200, [0, 0])


@pytest.mark.parametrize("path", [LOAD, "/start_profile", "/stop_profile"])
def test_without_a_key_a_web_page_cannot_use_the_admin_routes(tiny, path):
    headers = {"Origin": "http://pages.example", "Content-Type": "text/plain"}
    with Served(tiny.engine, enable_admin=True, profile_dir="traces") as server:
        server.engine = None  # so that it is not closed
        request = urllib.request.Request(server.url + path, b'{"model": "./absent"}', headers)
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(request)


def test_a_trace_names_the_parts_of_a_step(tmp_path):
    with speculating("self", 0) as engine, Served(engine, profile_dir="traces") as server:
        engine.core.profiler = Profiler(tmp_path)
        server.engine = None  # so that it is not closed
        server.chat(QUESTION, max_tokens=12, **DIGITS)
        assert [server.send(f"/{word}_profile", {})[0] for word in ("stop", "start", "start")] == [
            409,
            200,
            409,
        ]
        server.chat(QUESTION, max_tokens=12, **DIGITS)
        folder = Path(server.json("/stop_profile", {})["folder"])
    (trace,) = folder.glob("*.trace.json.gz")
    names = {
        event.get("name")
        for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    }
    assert names >= {
        "step",
        "schedule",
        "draft",
        "forward",
        "grammar",
        "sample",
        "verify",
        "commit",
    }
    assert any(folder.glob("*.xplane.pb"))
