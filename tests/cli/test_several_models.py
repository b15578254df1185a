"""Several models at one address, each in a process of its own."""

import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxserve.cli.main import main
from jaxserve.cli.model_set import model_set
from jaxserve.core.loading.planner import MIB, Needs, divide
from jaxserve.errors import StartError
from tests.cli.test_processes import is_gone, long_stream
from tests.cli.test_vllm_flags import parsed
from tests.helpers.processes import call, cores_of, fetch, serve
from tests.helpers.retrieval import write_retriever
from tests.helpers.serving import ROOT, TINY, chat_body, edited_copy, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
RERANK = {"query": "a", "documents": ["b"]}


def write_config(folder, *names):
    """A chat model, an embedder and a reranker, with flags for all that suit only the first."""
    kinds = {"embed": "bert", "rank": "bert-scorer"}
    entries = [
        {"model": str(write_retriever(kinds[name], folder / name)), "max-model-len": 64}
        if name in kinds
        else {"model": str(TINY), "max_num_batched_tokens": 1}
        for name in names
    ]
    entries = [x | {"served-model-name": name} for x, name in zip(entries, names, strict=True)]
    shared = {"max-num-seqs": 1, "kv-cache-tokens": 2048, "auto-truncate": True}
    (path := folder / "team.yaml").write_text(json.dumps(shared | {"models": entries}))
    return path


def test_three_models_answer_and_one_that_dies_fails_only_its_own_requests(tmp_path):
    config = write_config(tmp_path, "embed", "chat", "rank")
    with serve(tmp_path / "log", "--config", config, "--enable-admin") as (process, url, banner):
        listed = [(each["id"], each["task"]) for each in call(url, "/v1/models")["data"]]
        assert listed == [("embed", "embed"), ("chat", "generate"), ("rank", "score")]
        assert re.findall(r"Serving (\w+)", banner) == ["embed", "chat", "rank"]
        asked = {
            "/v1/chat/completions": chat_body("Hello", max_tokens=3),
            "/v1/embeddings": {"input": "a b " * 99},
            "/rerank": RERANK,
        }
        before = [call(url, *each) for each in asked.items()]
        assert [each["model"] for each in before] == ["chat", "embed", "rank"]
        assert call(url, "/rerank", RERANK | {"model": "embed"})[0] == 400
        assert call(url, "/rerank", RERANK | {"model": "x"}) == (
            404,
            "model: 'x' is not served here; use one of 'embed', 'chat', 'rank'",
        )
        swap = {"model": str(TINY), "served_model_name": "rank"}
        assert call(url, "/v1/models/load?model=chat", swap)[0] == 400

        embedder, chat, _ = cores_of(process.pid)
        with long_stream(url) as stream:
            os.kill(embedder, signal.SIGTERM)  # for that core alone
            assert stream.read().count(b'"choices"') == 1999
        wait_until(lambda: is_gone(embedder))
        with long_stream(url) as stream:
            os.kill(chat, signal.SIGKILL)
            assert b"the engine's process has ended" in stream.read()
        assert call(url, "/rerank", RERANK)["results"] == before[2]["results"]
        wait_until(lambda: {*call(url, "/health")["models"].values()} == {"ready"}, 180)
        after = [call(url, *each) for each in asked.items()]
        assert (after[0]["choices"], after[1]["data"]) == (before[0]["choices"], before[1]["data"])
        series = fetch(f"{url}/metrics")
        assert series.count("# TYPE jaxserve:prompt_tokens_total") == 1
        assert re.findall(r"core_failures_total{.*} (\d)", series) == ["1", "1", "0"]

        cores = cores_of(process.pid)
        for pid in (*cores, process.pid):
            os.kill(pid, signal.SIGTERM)
        assert (process.wait(30), all(map(is_gone, cores))) == (0, True)
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_models_load_on_demand_and_no_request_in_flight_is_dropped(tmp_path):
    flags = "--config", write_config(tmp_path, "chat", "embed"), "--max-loaded-models", "1"
    with serve(tmp_path / "log", *flags) as (process, url, _), ThreadPoolExecutor() as threads:
        assert call(url, "/health")["models"] == {"chat": "ready", "embed": "unloaded"}
        assert call(url, "/v1/models/embed")["max_model_len"] == 64
        (chat,) = cores_of(process.pid)
        with long_stream(url) as stream:
            embedding = threads.submit(call, url, "/v1/embeddings", {"input": "a"})
            assert stream.read().count(b'"choices"') == 1999
        assert embedding.result()["model"] == "embed"
        assert (is_gone(chat), len(cores_of(process.pid))) == (True, 1)
        assert call(url, "/health")["models"] == {"chat": "unloaded", "embed": "ready"}


def test_a_set_that_cannot_fit_is_refused_with_the_sizes(tmp_path):
    """Each takes 60% of the memory, in shapes alone."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    config = json.loads((TINY / "config.json").read_bytes())
    width = int(0.6 * memory) // (3 * 4 * config["hidden_size"] * config["num_hidden_layers"])
    large = edited_copy(TINY, tmp_path / "large", intermediate_size=width // 64 * 64)
    command = [sys.executable, ROOT / "serve.py", large, large, "--served-model-name", "a", "b"]
    command += ["--port=0", "--load-format=dummy", "--dtype=float32", "--max-num-batched-tokens=1"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    pattern = r"error: 2 loaded models need [\d.]+ GiB .* \(in GiB: a [\d.]+, b [\d.]+\); use"
    assert (result.returncode, bool(re.search(pattern, result.stderr))) == (1, True), result.stderr


def test_each_model_gets_its_least_and_an_even_part_of_the_rest():
    needs = [Needs(*(MIB * n for n in each)) for each in [(10, 99, 1), (30, 99, 1), (5, 7, 1)]]
    assert [part // MIB for part in divide(70 * MIB, needs, 3, "abc")] == [20, 40, 7]
    assert [part // MIB for part in divide(70 * MIB, needs, 1, "abc")] == [49, 69, 7]
    assert divide(31 * MIB, needs, 1, "abc") == [each.least for each in needs]
    with pytest.raises(StartError, match="2 loaded models need"):
        divide(31 * MIB, needs, 2, "abc")


def test_an_entrys_flags_lie_over_the_shared_ones_and_keep_their_text(tmp_path):
    lines = ["seed: 1", "models:", "- a/b", "- model: c/d", "  revision: 1.10", "  seed: 2"]
    lines += ["  enable_prefix_caching: no", "  speculative-config: {method: ngram}"]
    (path := tmp_path / "a.yaml").write_text("\n".join(lines))
    first, second = model_set(parsed(f"--config {path} --dtype bf16")).configs
    assert (first.model, first.seed, first.revision, first.draft) == ("a/b", 1, None, None)
    assert (second.seed, second.revision, second.draft) == (2, "1.10", "ngram")
    assert (second.dtype, second.enable_prefix_caching) == ("bfloat16", False)
    for line in ("e/f", "--model e/f"):
        assert [x.model for x in model_set(parsed(f"{line} --config {path}")).configs] == ["e/f"]


@pytest.mark.parametrize(
    ("yaml", "cause"),
    [
        ("models: [{seed: 1}]", "needs a model"),
        ("models: [a, {model: b, api-key: sesame}]", "model 2: api-key is not a flag"),
        ("models: [{model: a, max-num-seqs: many}]", "model 1: argument --max-num-seqs"),
        ("{model: a, models: [b]}", "both model and models"),
        ("{models: [a, b], served-model-name: c}", "one name for each"),
    ],
)
def test_a_fault_in_the_list_is_named(tmp_path, capsys, yaml, cause):
    (path := tmp_path / "a.yaml").write_text(yaml)
    assert main(["serve", "--config", str(path)]) == 1
    error = capsys.readouterr().err
    assert (cause in error, "sesame" in error) == (True, False)
