"""The core's process and the front end's: neither outlives the other."""

import json
import os
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from tests.helpers.processes import ONE_ROW, serve
from tests.helpers.serving import ROOT, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
LONG = {"prompt": [1], "max_tokens": 2000, "ignore_eos": True, "stream": True}


def front_end_of(pid):
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            parent = entry.joinpath("stat").read_text().rpartition(")")[2].split()[1]
            if int(parent) == pid and b"front_end" in entry.joinpath("cmdline").read_bytes():
                return int(entry.name)
        except OSError:  # it has just ended
            continue
    return None


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def long_stream(url):
    stream = urllib.request.urlopen(f"{url}/v1/completions", json.dumps(LONG).encode(), timeout=60)
    assert stream.readline().startswith(b"data:")
    return stream


def test_if_the_core_dies_the_front_end_fails_its_requests_and_ends(tmp_path):
    with serve(tmp_path / "log", *ONE_ROW) as (process, url, _), long_stream(url) as stream:
        front_end = front_end_of(process.pid)
        process.kill()
        assert b"the engine's process has ended" in stream.read()
        wait_until(lambda: is_gone(front_end))


def test_if_the_front_end_dies_the_core_exits_with_1(tmp_path):
    with serve(tmp_path / "log", *ONE_ROW) as (process, url, _), long_stream(url):
        front_end = front_end_of(process.pid)
        assert "jaxlib" not in Path(f"/proc/{front_end}/maps").read_text()
        os.kill(front_end, signal.SIGKILL)
        assert process.wait(30) == 1
    assert "The front end's process has ended" in (tmp_path / "log").read_text()


def test_a_sigterm_to_both_processes_drains_once(tmp_path):
    with serve(tmp_path / "log", *ONE_ROW) as (process, url, _), long_stream(url) as stream:
        front_end = front_end_of(process.pid)
        for pid in (front_end, process.pid):
            os.kill(pid, signal.SIGTERM)
        assert (stream.read().count(b'"choices"'), process.wait(30)) == (1999, 0)
        assert is_gone(front_end)


@pytest.mark.parametrize(("victim", "status"), [("group", 0), ("front end", 1)])
def test_while_the_model_loads_both_end_together(victim, status):
    command = [sys.executable, ROOT / "serve.py", "--port", "0", *ONE_ROW]
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as process:
        wait_until(lambda: front_end_of(process.pid))
        front_end = front_end_of(process.pid)
        if victim == "group":  # as Ctrl-C does
            os.killpg(process.pid, signal.SIGINT)
        else:
            os.kill(front_end, signal.SIGKILL)
        assert (b"Traceback" in process.stderr.read(), process.wait(30)) == (False, status)
    assert is_gone(front_end)
