"""`serve.py` as a user runs it."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import urllib.error
import urllib.request

import psutil

from tests.helpers.serving import ROOT, TINY

ONE_ROW = ["--model", TINY, "--max-num-seqs", "1", "--max-num-batched-tokens", "1"]


def fetch(url, body=None):
    with urllib.request.urlopen(url, None if body is None else json.dumps(body).encode()) as reply:
        return reply.read().decode()


def call(url, path, body=None):
    """-> the reply, or the status and the message of its error."""
    try:
        return json.loads(fetch(url + path, body))
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)["error"]["message"]


def series(url, name):
    return float(re.search(rf"^jaxserve:{name}{{.*}} (.*)", fetch(url + "/metrics"), re.M)[1])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def started(log_path, *words, **environment):
    """A Python process, with both of its outputs in the log."""
    command, options = [sys.executable, *map(str, words)], {"env": os.environ | environment}
    with (
        log_path.open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=ROOT, **options) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def serve(log_path, *flags, **environment):
    """-> the process, its URL and the rest of its banner."""
    command = [sys.executable, ROOT / "serve.py", *flags, "--port", "0"]
    with log_path.open("w") as log:
        options = {"stdout": subprocess.PIPE, "stderr": log, "env": os.environ | environment}
        with subprocess.Popen(command, text=True, **options) as process:
            try:
                banner = ""
                while "\n  access " not in banner and (line := process.stdout.readline()):
                    banner += line
                assert banner, log_path.read_text()
                yield process, re.search(r"http://\S+", banner)[0], banner
            finally:
                process.kill()


def cores_of(pid):
    """The ids of a server's child processes that hold a model, oldest first."""
    cores = []
    for child in sorted(psutil.Process(pid).children(), key=lambda child: child.pid):
        with contextlib.suppress(psutil.Error):  # it has just ended
            cores += [child.pid] * ("jaxserve.core.process" in child.cmdline())
    return cores


def resident_mib(pid):
    """Of a process and all below it. Pages that they share count once."""
    total, root = 0, psutil.Process(pid)
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):  # it has just ended
            total += process.memory_full_info().pss
    return total >> 20
