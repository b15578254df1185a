"""Several keys on one server: what each can see, and what it cannot do to the others."""

import contextlib
import json
import logging
import os
from pathlib import Path

import pytest

from jaxserve.errors import StartError
from jaxserve.frontend.server.keys import Keys
from jaxserve.frontend.server.options import ServerOptions
from tests.frontend.server.test_access import door
from tests.frontend.server.test_keys_and_logs import ask
from tests.helpers.serving import Served, chat_body, start_engine, wait_until

LONG = {"prompt": [1], "max_tokens": 400, "ignore_eos": True}


def post(server, key, path, body):
    status, _, text = ask(server, "POST", path, {"Authorization": f"Bearer {key}"}, body)
    return status, json.loads(text)


def statuses(server, *keys):
    return [ask(server, "GET", "/v1/models", {"x-api-key": key})[0] for key in keys]


def test_the_file_is_read_again_and_a_fault_in_it_never_opens_the_server(tiny, tmp_path, caplog):
    (path := tmp_path / "keys").write_text("ann: sesame1\nsesame2\n")
    with door(tiny, api_key_file=path, api_keys=["flag"]) as server:
        assert statuses(server, "sesame1", "sesame2", "flag", "ann", "") == [200] * 3 + [401] * 2
        path.write_text("ann: sesame3\nsesame2 is for bob\n")
        assert statuses(server, "sesame1", "sesame2", "sesame3") == [401, 401, 200]
        for change in (lambda: path.write_text(""), path.unlink):
            change()
            assert statuses(server, "sesame3", "", "flag") == [401, 401, 200]
        path.write_text("sesame1")
        assert statuses(server, "sesame1") == [200]
    assert ("line 2 of --api-key-file" in caplog.text, "sesame" in caplog.text) == (True, False)


@pytest.mark.parametrize(
    "content",
    [
        b"ann: k/1=\nk#2\n",
        b"\xef\xbb\xbfann: k/1=\r\nk#2",
        b"ann: k/1=\rk#2\r",
        b"# the team\n\n  ann:\tk/1=  # until May\n k#2 \n\n",
    ],
)
def test_a_key_file_as_people_save_it(tmp_path, content):
    (path := tmp_path / "keys").write_bytes(content)
    keys = Keys(ServerOptions(api_key_file=path))
    labels = [keys.caller({"x-api-key": key}).label for key in ("k/1=", "k#2")]
    assert (labels[0], labels[1].startswith("line-")) == ("ann", True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"# nobody", "has no key"),
        (b"ann:", "line 1"),
        (b"a\nsesame ann", "line 2"),
        (b'ann: "sesame"', "no quotes"),
        (b"ann: ${SESAME}", "expanded"),
        (b"ann: admin-sesame", "the admin key"),
        ("sesame".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_fault_in_a_key_file_stops_the_start_and_shows_no_key(tmp_path, content, cause):
    (path := tmp_path / "keys").write_bytes(content)
    with pytest.raises(StartError, match=cause) as caught:
        Keys(ServerOptions(api_key_file=path, admin_key="admin-sesame"))
    assert "sesame" not in str(caught.value).lower().replace(str(path).lower(), "")


def test_keys_in_a_pipe_are_read_once():
    reading, writing = os.pipe()
    os.write(writing, b"sesame")
    os.close(writing)
    keys = Keys(ServerOptions(api_key_file=Path(f"/dev/fd/{reading}")))
    assert all(keys.caller({"x-api-key": "sesame"}) for _ in range(2))
    os.close(reading)


def test_prefix_hits_never_cross_keys_and_tokens_are_counted_by_label(tiny, tmp_path, caplog):
    (path := tmp_path / "keys").write_text("ann: sesame1\nbob: sesame2")
    text = "Count from 3 to 29, and do not tell the others."
    bodies = {
        "/v1/completions": {"prompt": text * 2, "max_tokens": 2},
        "/v1/chat/completions": chat_body(text, max_tokens=2),
    }
    with (
        door(tiny, api_key_file=path) as server,
        caplog.at_level(logging.INFO, "jaxserve.frontend.server.access_log"),
    ):
        for route, body in bodies.items():
            usages = [post(server, f"sesame{n}", route, body)[1]["usage"] for n in (1, 2, 1)]
            hits = [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages]
            assert (hits[:2], hits[2] > 0) == ([0, 0], True)
        series = ask(server, "GET", "/metrics", {"x-api-key": "sesame1"})[2]
    for label, count in (("ann", 8), ("bob", 4)):
        labels = f'engine="0",key="{label}",model_name="tiny"'
        assert f"jaxserve:generation_tokens_by_key_total{{{labels}}} {count}.0" in series
    assert ("key=bob" in caplog.text, "sesame" in caplog.text + series) == (True, False)


def opened(server, key, body):
    connection = server.open("/v1/completions", body, {"x-api-key": key})
    return contextlib.closing(connection)


@pytest.mark.parametrize("extra", [{}, {"structured_outputs": {"regex": "a{999}"}}])
def test_a_key_that_fills_the_queue_neither_shuts_another_out_nor_starves_it(tiny, extra):
    num_flooding = 8 + 80  # more than have their grammars compiled
    with (
        door(tiny, api_keys=["a", "b"], max_queued=80) as server,
        tiny.stepping() as gate,
        contextlib.ExitStack() as connections,
    ):
        for _ in range(num_flooding):
            connections.enter_context(opened(server, "a", LONG | extra))
        wait_until(lambda: len(tiny.engine._entries) == num_flooding)
        assert post(server, "a", "/v1/completions", LONG)[0] == 429
        short = connections.enter_context(opened(server, "b", LONG | extra | {"max_tokens": 3}))
        wait_until(lambda: len(tiny.engine._entries) == num_flooding + 1)
        gate.step_until(lambda: len(tiny.engine._entries) <= num_flooding)
        assert (short.getresponse().status, len(tiny.engine._entries)) == (200, num_flooding)


def test_a_priority_is_refused_unless_the_server_schedules_by_it(tiny):
    status, text = tiny.send("/v1/completions", {"prompt": "a", "priority": 1})
    assert (status, "--scheduling-policy priority" in text) == (400, True)


def test_an_evaluation_yields_to_a_person_and_says_the_same():
    with Served(start_engine(scheduling_policy="priority", max_num_seqs=1)) as server:
        evaluation = LONG | {"priority": 5, "seed": 1, "max_tokens": 60}
        wanted = server.json("/v1/completions", evaluation)["choices"]
        with server.stepping() as gate:
            yielding = server.open("/v1/completions", evaluation)
            gate.step(3)
            person = server.open("/v1/chat/completions", chat_body("Hello", max_tokens=3))
            wait_until(lambda: len(server.engine._entries) == 2)
            gate.step_until(lambda: len(server.engine._entries) < 2)
            (left,) = server.engine._entries.values()
            assert (person.getresponse().status, left.request.lane.priority) == (200, 5)
        assert json.load(yielding.getresponse())["choices"] == wanted
