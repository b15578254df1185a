"""The admin routes with which a trainer in another process pauses a server and updates it."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxserve import Model
from tests.helpers.llms import interrupted, shaken
from tests.helpers.processes import ONE_ROW, fetch, serve
from tests.helpers.serving import COUNT, TINY, Served, assert_idle, start_engine

UPDATE = "/update_weights_from_disk"
BODY = {"prompt": COUNT["prompt_ids"], "max_tokens": 30, "seed": 0, "ignore_eos": True}
BODY |= {"return_token_ids": True, "logprobs": 0}
CHAT = {"messages": [{"role": "user", "content": "Count from 3 to 29."}], "max_tokens": 99}


@pytest.fixture(scope="module")
def shared_admin():
    with Served(start_engine(), enable_admin=True, swap_wait_seconds=30) as served:
        yield served


@pytest.fixture
def admin(shared_admin):
    yield shared_admin
    assert shared_admin.json("/resume", {}) == {"status": "resumed"}
    assert_idle(shared_admin.engine)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    model, params = Model.load(TINY)
    model.save(shaken(params), folder := tmp_path_factory.mktemp("trainer") / "step")
    return str(folder)


def paused_during(admin, path, body, pause_path):
    threads = ThreadPoolExecutor(1)
    with interrupted(admin.engine.core.engine, 6, lambda: admin.json(pause_path, {})) as (done, _):
        reply = threads.submit(admin.send, path, body)
        assert done.result(60) == {"status": "paused"}
    threads.shutdown(wait=False)
    return reply


def test_a_kept_request_goes_on_with_the_weights_of_a_folder(admin, trained):
    reply = paused_during(admin, "/v1/completions", BODY, "/pause?mode=keep")
    assert admin.json("/is_paused") == {"is_paused": True}
    assert admin.json("/tokenize", {"prompt": "a"})["count"] == 1
    assert admin.send("/v1/models/load", {"model": trained})[0] == 409
    updated = admin.json(UPDATE, {"model_path": trained, "weight_version": "7"})
    assert updated == {"success": True, "weight_version": 7}
    admin.json("/resume", {})
    (choice,) = json.loads(reply.result(60)[1])["choices"]
    assert choice["weight_versions"] == [0] * 6 + [7] * 24
    assert choice["forced"] == [False] * 30


@pytest.mark.parametrize(
    ("path", "body", "ending"),
    [
        ("/v1/completions", BODY | {"stream": True}, '"finish_reason":"abort"'),
        ("/v1/chat/completions", CHAT, '"finish_reason":"abort"'),
        ("/v1/messages", CHAT | {"stream": True}, '"stop_reason":"pause_turn"'),
        ("/v1/responses", {"input": CHAT["messages"]}, '"incomplete_details":{"reason":"abort"}'),
    ],
)
def test_the_default_pause_aborts_and_each_dialect_says_so(admin, path, body, ending):
    status, text = paused_during(admin, path, body, "/pause").result(60)
    assert status == 200
    assert ending in text.replace(" ", "")


def test_bad_bodies_are_refused(admin, tmp_path):
    for path, body, cause in [
        ("/pause", {"mode": ["keep"]}, "mode: must be one of"),
        (UPDATE, {}, "model_path"),
        (UPDATE, {"model_path": str(tmp_path)}, "config.json"),
        (UPDATE, {"model_path": str(TINY), "weight_version": "new"}, "weight_version"),
    ]:
        status, text = admin.send(path, body)
        assert (status, cause in text) == (400, True)
    assert admin.json("/is_paused") == {"is_paused": False}


def test_a_real_server_compiles_nothing_for_an_update(tmp_path, trained):
    def compilations():
        return [x for x in fetch(f"{url}/metrics").splitlines() if "compilations_total{" in x]

    def choice():
        return json.loads(fetch(f"{url}/v1/completions", BODY))["choices"][0]

    with serve(tmp_path / "log", *ONE_ROW, "--enable-admin", "--dtype", "float32") as (_, url, _):
        before, counted = choice(), compilations()
        assert json.loads(fetch(url + UPDATE, {"model_path": trained}))["weight_version"] == 1
        after = choice()
        assert compilations() == counted != []
    assert after["weight_versions"] == [1] * 30
    assert after["logprobs"] != before["logprobs"]
