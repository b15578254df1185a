"""The commands as a user runs them, and the official client against the default model."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from typing import Literal

import openai
import pydantic
import pytest

from jaxserve.cli.main import main
from jaxserve.config import DEFAULT_MODEL
from tests.serving import ROOT, TINY
from tests.speculating import served

SMALL = ["--max-num-seqs", "2", "--max-num-batched-tokens", "4"]


@contextlib.contextmanager
def serve(log_path, *flags, **environment):
    """-> the process, its URL and the rest of its banner."""
    command = [sys.executable, ROOT / "serve.py", "--port", "0", *flags]
    with log_path.open("w") as log:
        options = {"stdout": subprocess.PIPE, "stderr": log, "env": os.environ | environment}
        with subprocess.Popen(command, text=True, **options) as process:
            try:
                banner = "".join(process.stdout.readline() for _ in range(7))
                assert banner, log_path.read_text()
                yield process, re.search(r"http://\S+", banner)[0], banner
            finally:
                process.kill()


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    log = tmp_path_factory.mktemp("default-model") / "log"
    with serve(log, *SMALL, "--no-enable-prefix-caching") as (_, url, _):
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


def test_a_second_start_compiles_nothing_and_signals_exit_cleanly(tmp_path):
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    counts = []
    for stop_with in (signal.SIGINT, signal.SIGTERM):
        with serve(tmp_path / "log", "--model", TINY, *SMALL, **cache) as (process, _, banner):
            process.send_signal(stop_with)
            assert process.wait(60) == 0
        log = (tmp_path / "log").read_text()
        assert "Traceback" not in log
        counts.append(re.search(r"(\d+) programs compiled, (\d+) read", log).groups())
    assert counts[1] == counts[0][::-1] != counts[0]
    assert re.search(r"device .*dtype .*attention .*KV cache +4,096 tokens", banner, re.DOTALL)


def test_a_failed_start_is_one_line(tiny, tmp_path):
    busy_port = tiny.url.rpartition(":")[2]
    for port, cause in [("0", "config.json"), (busy_port, "--port")]:
        command = [sys.executable, ROOT / "serve.py", "--model", tmp_path, "--port", port]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        # The GPU compiler that the tests install says, on import, that it finds no driver.
        (line,) = re.sub(r".*(absl::|cudart_stub).*\n", "", result.stderr).splitlines()
        assert (result.returncode, line.startswith("error: "), cause in line) == (1, True, True)


def test_bench_compares_servers(tiny, capsys):
    flags = ["--concurrency", "1", "3", "--input-len", "4", "--output-len", "6", "--repeats", "1"]
    assert main(["bench", "--url", tiny.url, f"{tiny.url}/v1/", *flags, "--json"]) == 0
    ours, theirs, *crowded = map(json.loads, capsys.readouterr().out.splitlines())
    assert [row["clients"] for row in (ours, theirs, *crowded)] == [1, 1, 3, 3]
    assert ours["output_tokens"] == 6
    assert min(ours["first_token_ms"], ours["ms_per_token"]) > 0
    speeds = [row["output_tokens_per_second"] for row in (ours, theirs)]
    assert ours["ratio"] == pytest.approx(speeds[0] / speeds[1])


def test_bench_compares_tasks_and_reads_the_speculation_counters(capsys):
    flags = ["--concurrency", "1", "--output-len", "12", "--repeats", "1", "--json"]
    with served("self", 0) as server:
        assert main(["bench", "--url", server.url, "--task", "json", "chat", *flags]) == 0
    rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [row["task"] for row in rows] == ["json", "chat"]
    assert rows[1]["tokens_per_round"] > 2


def test_bench_reports_a_refusal(tiny, capsys):
    assert main(["bench", "--url", tiny.url, "--input-len", "1000"]) == 1
    assert "maximum context length" in capsys.readouterr().err
