"""The core's process and the front end's: neither outlives the other."""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

from tests.helpers.processes import ONE_ROW, cores_of, fetch, serve
from tests.helpers.serving import ROOT, TINY, chat_body, edited_copy, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
LONG = {"prompt": [1], "max_tokens": 2000, "ignore_eos": True, "stream": True}


def core_of(pid):
    return next(iter(cores_of(pid)), None)


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def long_stream(url):
    stream = urllib.request.urlopen(f"{url}/v1/completions", json.dumps(LONG).encode(), timeout=60)
    assert stream.readline().startswith(b"data:")
    return stream


def test_if_the_only_core_dies_its_requests_fail_and_the_server_exits_with_1(tmp_path):
    with serve(tmp_path / "log", *ONE_ROW) as (process, url, _), long_stream(url) as stream:
        assert "jaxlib" not in Path(f"/proc/{process.pid}/maps").read_text()
        os.kill(core_of(process.pid), signal.SIGKILL)
        assert b"the engine's process has ended" in stream.read()
        assert process.wait(30) == 1
    assert "has stopped: the engine's process has ended" in (tmp_path / "log").read_text()


def test_if_the_front_end_dies_the_core_ends(tmp_path):
    with serve(tmp_path / "log", *ONE_ROW) as (process, url, _), long_stream(url):
        core = core_of(process.pid)
        process.kill()
        wait_until(lambda: is_gone(core))


def test_a_sigterm_to_both_processes_drains_once(tmp_path):
    with serve(tmp_path / "log", *ONE_ROW) as (process, url, _), long_stream(url) as stream:
        core = core_of(process.pid)
        for pid in (core, process.pid):
            os.kill(pid, signal.SIGTERM)
        assert (stream.read().count(b'"choices"'), process.wait(30)) == (1999, 0)
        assert is_gone(core)


@pytest.mark.parametrize("signals", [[signal.SIGTERM] * 2, [signal.SIGINT]])
def test_signals_to_the_only_core_stop_the_server_too(tmp_path, signals):
    with (
        serve(log := tmp_path / "log", *ONE_ROW, "--drain-seconds", "600") as (process, url, _),
        socket.create_connection(("127.0.0.1", urllib.parse.urlsplit(url).port)) as unfinished,
    ):
        unfinished.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n"
        )
        fetch(f"{url}/health")
        for number in signals:
            os.kill(core_of(process.pid), number)
            wait_until(lambda: process.poll() is not None or "Draining" in log.read_text())
        assert process.wait(30) == 0


# A swap's thread aborts the interpreter's own way out only now and then. With this, it always does.
ABORT_AT_EXIT = """
import atexit, os, sys

def notice(event, args):
    if event == "open" and str(args[0]).endswith("other/special_tokens_map.json"):
        atexit.register(os.abort)
        os.write(2, b"%d is swapping\\n" % os.getpid())

sys.addaudithook(notice)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_in_a_swap_answers_those_that_wait_with_503(tmp_path, number):
    def post(path, body):
        connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)
        connection.request("POST", path, json.dumps(body))
        return connection

    other = edited_copy(TINY, tmp_path / "other")
    os.mkfifo(other / "special_tokens_map.json")  # whoever reads it waits for the test
    flags = *ONE_ROW, "--enable-admin", "--drain-seconds", "0.1"
    tmp_path.joinpath("sitecustomize.py").write_text(ABORT_AT_EXIT)
    paths = os.pathsep.join([str(ROOT), str(tmp_path)])
    with serve(log := tmp_path / "log", *flags, PYTHONPATH=paths) as (process, url, _):
        waiting = [post("/v1/models/load", {"model": str(other)})]
        (other / "special_tokens_map.json").write_text("{}")  # for the front end, but not the core
        waiting += [post("/v1/completions", {"prompt": [1]}) for _ in range(3)]
        wait_until(lambda: re.search(r"waiting_for_swap{.*} 3", fetch(f"{url}/metrics")))
        wait_until(lambda: f"{core_of(process.pid)} is swapping" in log.read_text())
        process.send_signal(number)
        replies = [each.getresponse() for each in waiting]
        assert {(each.status, b"shutting down" in each.read()) for each in replies} == {(503, True)}
        assert (process.wait(30), "Traceback" in log.read_text()) == (0, False)


def test_both_processes_keep_what_they_started_with_from_the_collector(tmp_path):
    tmp_path.joinpath("sitecustomize.py").write_text(
        "import gc, os, signal\n"
        "report = lambda *_: os.write(2, b'unfrozen %d\\n' % len(gc.get_objects()))\n"
        "signal.signal(signal.SIGUSR1, report)\n"
    )
    paths = os.pathsep.join([str(ROOT), str(tmp_path)])
    with serve(log := tmp_path / "log", *ONE_ROW, PYTHONPATH=paths) as (process, _, _):
        for pid in (process.pid, core_of(process.pid)):
            os.kill(pid, signal.SIGUSR1)
        wait_until(lambda: log.read_text().count("unfrozen") == 2)
    assert max(map(int, re.findall(r"unfrozen (\d+)", log.read_text()))) < 10_000


def test_a_template_may_come_from_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "template")
    threading.Thread(target=pipe.write_text, args=["{{ 'a' }}"], daemon=True).start()
    with serve(tmp_path / "log", *ONE_ROW, "--chat-template", pipe) as (_, url, _):
        reply = fetch(f"{url}/v1/chat/completions", chat_body("Hello", max_tokens=1))
    assert json.loads(reply)["usage"]["prompt_tokens"] == 1


@pytest.mark.parametrize(("victim", "status"), [("group", 0), ("core", 1)])
def test_while_the_model_loads_both_end_together(victim, status):
    command = [sys.executable, ROOT / "serve.py", "--port", "0", *ONE_ROW]
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as process:
        wait_until(lambda: core_of(process.pid))
        core = core_of(process.pid)
        if victim == "group":  # as Ctrl-C does
            os.killpg(process.pid, signal.SIGINT)
        else:
            os.kill(core, signal.SIGKILL)
        assert (b"Traceback" in process.stderr.read(), process.wait(30)) == (False, status)
    assert is_gone(core)
