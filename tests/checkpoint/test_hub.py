"""Fetching from a hub that moves on, hangs or refuses. The hub is a small local server."""

import hashlib
import http.server
import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from jaxserve.cli.main import main
from tests.checkpoint.test_published import write_published
from tests.helpers.quantised import write_gguf
from tests.helpers.serving import ROOT, TINY

FILES = ["config.json", "model.safetensors"]
FETCH = """
import sys
from jaxserve.checkpoint.source import Source
source = Source(sys.argv[1])
try:
    print(source.gguf_file or f"{source.settings_folder().name} {source.weights_folder().name}")
except Exception as error:
    print(error)
"""
INSPECT = "import sys; from jaxserve.cli.main import main; print(main(['inspect', sys.argv[1]]))"


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, self.path.partition("?")[0].split("/")
        if hub.mode == "hung":
            hub.has_ended.wait()
            return
        commit = next((part for part in parts if len(part) == 40), hub.head)
        tag = hashlib.sha1(parts[-1].encode()).hexdigest()
        status, headers, content = 200, {"X-Repo-Commit": commit, "ETag": f'"{tag}"'}, {}
        if hub.mode == "down":
            status = 503
        elif hub.mode == "unlisted" and "tree" in parts:
            status = 404
        elif "tree" in parts:
            sizes = {name: len(hub.contents.get(name, "{}")) for name in hub.files}
            content = [{"type": "file", "path": n, "size": sizes[n], "oid": n} for n in sizes]
        elif "api" in parts:
            content = {"id": "team/model", "sha": commit}
            content["siblings"] = [{"rfilename": name} for name in hub.files]
        elif hub.mode == "gated":
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        elif hub.mode == "moving" and self.command == "GET":
            hub.head = "b" * 40
        body = json.dumps(content).encode()
        if status == 200 and "resolve" in parts and parts[-1] in hub.contents:
            body = hub.contents[parts[-1]]
            if wanted := self.headers.get("Range"):
                first, last = map(int, wanted.removeprefix("bytes=").split("-"))
                status, body = 206, body[first : last + 1]
            hub.sent.append(len(body) * (self.command == "GET"))
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path):
    def fetch(mode, model="team/model", files=FILES, script=FETCH):
        server.mode, server.files = mode, files
        server.contents = files if isinstance(files, dict) else {}
        variables = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
        variables |= {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_HUB_ETAG_TIMEOUT": "1"}
        command = [sys.executable, "-c", script, model]
        return subprocess.check_output(command, cwd=ROOT, env=variables, text=True, timeout=90)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.head, server.has_ended = "a" * 40, threading.Event()
        fetch.sent = server.sent = []  # how many bytes each reply had, of files with contents
        url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield fetch
        server.has_ended.set()
        server.shutdown()


def test_settings_and_weights_come_from_one_commit(hub):
    assert hub("moving").split() == ["a" * 40] * 2


def test_a_hub_that_never_answers_leaves_the_cache(hub):
    assert "the hub is out of reach" in hub("hung")
    assert hub("well").split() == hub("hung").split() == ["a" * 40] * 2


@pytest.mark.parametrize(("mode", "status"), [("unlisted", 404), ("down", 503)])
def test_a_hub_that_answers_with_an_error_is_not_called_out_of_reach(hub, mode, status):
    assert f"the hub answered with status {status}" in hub(mode)


def test_a_gated_model_says_what_to_do(hub):
    message = hub("gated")
    assert ("/team/model, and" in message, "HF_TOKEN" in message) == (True, True), message


@pytest.mark.parametrize("beside", [[], ["config.json"]])
def test_a_label_fetches_one_file_which_then_needs_no_hub(hub, tmp_path, beside):
    files = ["m-Q4_0.gguf", "m-Q8_0.gguf", *beside]
    assert "out of reach" in hub("hung", "team/model:Q8_0")
    path = hub("well", "team/model:Q8_0", files)
    assert [str(file) for file in tmp_path.rglob("snapshots/*/*")] == [path.strip()]
    assert hub("hung", "team/model:Q8_0") == hub("down", "team/model:Q8_0") == path
    assert "in the cache: there is no GGUF file for Q4_0" in hub("down", "team/model:Q4_0")
    assert "(Q4_0, Q8_0); add a label" in hub("well", "team/model", files)


def test_a_gguf_header_is_read_before_the_download(hub, tmp_path):
    long = {"general.description": "a" * 10**5}  # so that the header takes several requests
    keys = long | {"qwen3.attention.sliding_window": 9}
    content = write_gguf(TINY, tmp_path / "a.gguf", lambda _: "F32", keys).read_bytes()
    assert "sliding_window = 9" in hub("well", "team/model:F32", {"m_f32-it.gguf": content})
    assert 10**5 < sum(hub.sent) < len(content) / 3
    content = write_gguf(TINY, tmp_path / "b.gguf", keys=long).read_bytes()
    path = hub("well", "team/model", {"m.gguf": content, "mmproj-m.gguf": b""})
    assert Path(path.strip()).read_bytes() == content


@pytest.mark.parametrize("name", ["ct-w4a16", "gptq-4-desc-act", "gguf"])
def test_inspect_reads_headers_and_says_what_it_says_of_the_files(hub, tmp_path, capsys, name):
    """The first two cannot be described without the values of some small tensors."""
    (folder := tmp_path / "local").mkdir()
    write_gguf(TINY, folder / "m.gguf") if name == "gguf" else write_published(name, folder)
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert main(["inspect", str(folder)]) == 0
    reports = hub("well", files=files, script=INSPECT), capsys.readouterr().out + "0\n"
    assert len({re.sub("Machine:.*", "", report) for report in reports}) == 1, reports
    assert sum(hub.sent) < sum(map(len, files.values())) / 3
    assert {path.suffix for path in tmp_path.rglob("snapshots/*/*")} <= {".json", ".jinja"}
