"""The commands as a user runs them, and the official client against the default model."""

import json
import os
import re
import signal
import subprocess
import sys
import urllib.request
from typing import Literal

import openai
import pydantic
import pytest

from jaxserve.config import DEFAULT_MODEL
from tests.helpers.processes import ONE_ROW, serve
from tests.helpers.serving import ROOT, wait_until
from tests.helpers.smollm import REVISION

SMALL = ["--max-num-seqs", "2", "--max-num-batched-tokens", "4"]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    log = tmp_path_factory.mktemp("default-model") / "log"
    with serve(log, *SMALL, "--no-enable-prefix-caching", "--revision", REVISION) as (_, url, _):
        yield openai.OpenAI(base_url=f"{url}/v1", api_key="none")


def asking(question):
    messages = [{"role": "user", "content": question}]
    return {
        "model": DEFAULT_MODEL,
        "messages": messages,
        "temperature": 0,
        "max_completion_tokens": 80,
    }


@pytest.mark.hub
def test_the_openai_client_chats_with_the_default_model(client):
    assert [model.id for model in client.models.list()] == [DEFAULT_MODEL]
    request = asking("What is the capital of Norway?") | {"extra_body": {"return_token_ids": True}}
    create = client.chat.completions.create
    whole = create(**request)
    *chunks, last = create(**request, stream=True, stream_options={"include_usage": True})
    with pytest.raises(openai.BadRequestError, match="top_p"):
        create(**request, top_p=2)
    (choice,), deltas = whole.choices, [chunk.choices[0] for chunk in chunks]
    assert "Oslo" in choice.message.content
    assert "".join(delta.delta.content for delta in deltas) == choice.message.content
    assert [token_id for delta in deltas for token_id in delta.token_ids] == choice.token_ids
    assert (deltas[-1].finish_reason, last.usage) == (choice.finish_reason, whole.usage)


class Capital(pydantic.BaseModel):
    city: str
    size: Literal["small", "large"]
    has_port: bool | None


@pytest.mark.hub
def test_the_openai_helpers_parse_the_default_models_replies(client):
    completions = client.chat.completions
    request = asking("Describe the capital of Norway in JSON.") | {"response_format": Capital}
    parsed = completions.parse(**request).choices[0].message.parsed
    with completions.stream(**request) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed
    assert parsed.city == "Oslo"

    request = asking("Look up Oslo.") | {"tools": [openai.pydantic_function_tool(Capital)]}
    request |= {"tool_choice": "required", "parallel_tool_calls": False}
    with completions.stream(**request) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Capital)


def test_restarts_a_damaged_cache_and_signals(tmp_path):
    log, cache = tmp_path / "log", {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    flags = ONE_ROW

    def ended(process):
        assert (process.wait(60), "Traceback" in log.read_text()) == (0, False)
        return re.search(r"(\d+) programs compiled, (\d+) read", log.read_text()).groups()

    with serve(log, *flags, **cache) as (process, _, banner):
        process.send_signal(signal.SIGINT)
        first = ended(process)
    assert re.search(r"device .*dtype .*attention .*KV cache +2,048 tokens", banner, re.DOTALL)

    with serve(log, *flags, **cache) as (process, url, _):
        body = {"prompt": [1], "max_tokens": 2000, "ignore_eos": True, "stream": True}
        with urllib.request.urlopen(f"{url}/v1/completions", json.dumps(body).encode()) as stream:
            process.send_signal(signal.SIGTERM)
            assert stream.read().count(b'"choices"') == 2000
        assert ended(process) == first[::-1] != first

    for entry in tmp_path.glob("cache/jit_[ah][de][ma]*"):
        entry.write_bytes(b"damaged")
    with serve(log, *flags, **cache) as (process, _, _):
        process.send_signal(signal.SIGTERM)
        assert (ended(process)[0], log.read_text().count("compile cache")) == ("2", 1)

    with log.open("w") as file:
        command = [sys.executable, ROOT / "serve.py", "--port", "0", *flags, "--dtype", "bfloat16"]
        with subprocess.Popen(command, stderr=file, env=os.environ | cache) as process:
            wait_until(lambda: "Warming up" in log.read_text())
            process.send_signal(signal.SIGINT)
    assert (process.returncode, re.search("Traceback|Warmed", log.read_text())) == (0, None)


def test_a_failed_start_is_one_line(tiny, tmp_path):
    busy_port = tiny.url.rpartition(":")[2]
    for port, cause in [("0", "config.json"), (busy_port, "--port")]:
        command = [sys.executable, ROOT / "serve.py", "--model", tmp_path, "--port", port]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        # The GPU compiler that the tests install says, on import, that it finds no driver.
        (line,) = re.sub(r".*(absl::|cudart_stub).*\n", "", result.stderr).splitlines()
        assert (result.returncode, line.startswith("error: "), cause in line) == (1, True, True)
