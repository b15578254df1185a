"""Swapping the model under traffic, and traces."""

import gzip
import json
import re
import urllib.error
from pathlib import Path
from unittest import mock

import pytest
from safetensors.numpy import load_file, save_file

from jaxserve.runtime.profiling import Profiler
from jaxserve.runtime.warmup import num_compilations
from tests.api.test_reasoning import DIGITS, QUESTION
from tests.helpers.processes import ONE_ROW, fetch, serve
from tests.helpers.random_models import write_model
from tests.helpers.serving import (
    COUNT,
    TINY,
    Served,
    edited_copy,
    few_programs,
    start_engine,
    wait_until,
)
from tests.helpers.speculating import blurred_target, speculating
from tests.offline.test_llm import device_bytes

LOAD = "/v1/models/load"
BODY = {"prompt": COUNT["prompt_ids"] * 3, "temperature": 0, "max_tokens": 5, "logprobs": 0}


@pytest.fixture
def admin():
    with (
        few_programs(),
        Served(start_engine(served_model_name=None, dtype="float32"), enable_admin=True) as served,
        # Other tests in this process would lose their programs.
        mock.patch("jaxserve.engine.core.forget_programs") as served.forget,
    ):
        yield served


def test_no_request_is_served_if_only_the_core_could_load_the_new_model(admin):
    with mock.patch("jaxserve.api.host.connect", side_effect=OSError("gone")):
        assert admin.send(LOAD, {"model": str(TINY)})[0] == 400
    assert (admin.send("/health")[0], admin.send("/v1/completions", BODY)[0]) == (503, 503)


def logprob(reply):
    return round(sum(reply["choices"][0]["logprobs"]["token_logprobs"]), 3)


def test_admin_routes_are_absent_unless_enabled(tiny):
    for path in (LOAD, "/start_profile", "/stop_profile"):
        assert tiny.send(path, {"model": str(TINY)})[0] in (404, 405)


def test_a_swap_drains_running_requests_and_holds_new_ones(admin):
    old, other = logprob(admin.json("/v1/completions", BODY)), str(blurred_target())
    with admin.stepping() as gate:
        running = admin.open("/v1/completions", BODY)
        gate.step(1)
        loading = admin.open(LOAD, {"model": other})
        wait_until(admin.server.host._turnstile.locked)
        waiting = admin.open("/v1/completions", BODY | {"model": str(TINY)})
        wait_until(lambda: admin.server.admission.num_choices == 2)
        assert admin.json("/health")["model"] == str(TINY)
    first, card, second = (json.load(each.getresponse()) for each in (running, loading, waiting))
    assert (logprob(first), card["id"], second["model"]) == (old, other, other)
    assert (logprob(second) != old, second["usage"]["prompt_tokens_details"]["cached_tokens"]) == (
        True,
        0,
    )


def test_twenty_swaps_compile_nothing_and_leave_memory_flat(admin):
    admin.engine, seen = True, set()  # the test's own reference would keep the first engine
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


def test_a_trace_names_the_parts_of_a_step(tmp_path):
    with speculating("self", 0) as engine, Served(engine, profiler=Profiler(tmp_path)) as server:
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
