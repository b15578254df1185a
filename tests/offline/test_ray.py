"""Batch jobs on a real, local Ray."""

import asyncio
import contextlib
import json
import re
import sys
from unittest import mock

import jax
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxserve import BatchGenerator
from jaxserve.cli.main import main
from jaxserve.config import EngineConfig
from jaxserve.errors import StartError
from jaxserve.offline import ray_engines
from jaxserve.offline.ray_engines import EngineActor, resources
from tests.helpers.processes import ONE_ROW, started
from tests.helpers.serving import COUNT, OPTIONS, TINY, few_programs, wait_until

needs_two_cores = pytest.mark.skipif(
    sys.platform != "linux" or jax.default_backend() != "cpu" or psutil.cpu_count() < 2,
    reason="needs two cores, and no card",
)
QUESTION = COUNT["messages"][0]["content"]
EXAMPLE = """
import sys
from jaxserve.offline.ray_engines import connected
with connected("local"):
    from examples.ray_data import main
    main(sys.argv[1:])
"""


def rows_of(path):
    """Without what differs between any two runs."""
    text = re.sub(r'cmpl-\w+|"created": \d+,|"cached_tokens": \d+', "", path.read_text())
    return sorted(text.splitlines())


@needs_two_cores
def test_a_job_that_loses_a_worker_writes_what_one_engine_writes(tmp_path):
    lines = [{"prompt": [at + 1], "max_tokens": 12, "ignore_eos": True} for at in range(300)]
    lines[3:3] = [{"prompt": []}, {"prompt": [5], "logprobs": 2}, {"messages": COUNT["messages"]}]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = ["batch", *map(str, ONE_ROW), "--seed=1", "--max-model-len=128", "-i", str(source)]
    output, log = tmp_path / "out.jsonl", tmp_path / "log"
    ray = "--ray=local", "--replicas=2"
    alone = tmp_path / "alone.jsonl"
    with few_programs():
        assert main([*flags, "-o", str(alone)]) == 3
    output.write_bytes(alone.read_bytes()[:1500])  # as if it had been killed in its third row
    with started(log, "-m", "jaxserve", *flags, "-o", output, *ray) as job:

        def is_under_way():
            assert job.poll() is None, log.read_text()
            return output.exists() and output.read_bytes().count(b"\n") > 40

        wait_until(is_under_way, 300)
        addresses, workers = set(), []
        for process in psutil.Process(job.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):  # Ray has just ended an idle one
                sockets = (each for each in process.net_connections() if each.status == "LISTEN")
                addresses |= {each.laddr.ip.removeprefix("::ffff:") for each in sockets}
                workers += [process] * "".join(process.cmdline()).startswith("ray::EngineActor")
        assert (addresses, len(workers)) == ({"127.0.0.1"}, 2)
        max(workers, key=lambda worker: sum(worker.cpu_times()[:2])).kill()
        assert job.wait(300) == 3, log.read_text()
    assert " died" in log.read_text()
    assert (rows_of(output), len(rows_of(output))) == (rows_of(alone), 303)
    before = output.read_bytes()
    assert (main([*flags, "-o", str(output)]), output.read_bytes()) == (3, before)


@needs_two_cores
def test_the_example_for_ray_data(tmp_path):
    table = pa.table({"prompt": [QUESTION, None], "response": [1, 2]})
    pq.write_table(table, source := tmp_path / "in.parquet")
    words = source, tmp_path / "out", "--model", TINY
    with started(tmp_path / "log", "-c", EXAMPLE, *words) as job:
        assert job.wait(300) == 0, (tmp_path / "log").read_text()
    answered, empty = pq.read_table(tmp_path / "out").sort_by("input_response").to_pylist()
    assert (answered["response"], answered["error"]) == ("I reached 29.", None)
    assert (empty["response"], empty["error"]) == (None, "prompt: is empty")


def test_any_failure_to_load_is_reported_and_not_waited_for():
    actor = EngineActor(EngineConfig(load_format="dummy"), False, None)
    with mock.patch.object(ray_engines, "LocalEngine", side_effect=OSError("no disk")):
        error = asyncio.run(actor.start())
    assert (type(error), "no disk" in str(error)) == (StartError, True)


def test_a_seeded_row_has_one_reply_in_any_batch():
    sampling = {"temperature": 9, "max_tokens": 9}
    with few_programs():
        generate = BatchGenerator(
            TINY, prompt_column="text", raw=True, sampling=sampling, seed=1, **OPTIONS
        )
    table = pa.table({"text": ["a"] * 3, "id": [0, 1, 2]})
    replies = generate(table)["response"].to_pylist()
    assert (len({*replies}), generate(table[2:])["response"].to_pylist()) == (3, replies[2:])
    with pytest.raises(TypeError, match="pyarrow"):
        generate(table.to_pydict())
    with pytest.raises(ValueError, match="'text' is not one of"):
        generate(table.drop("text"))


def test_engines_ask_for_what_fits_the_nodes(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    cores, cards = [{"CPU": 8.0}, {"CPU": 3.0}], [{"CPU": 8.0, "GPU": 3.0}] * 2
    assert [resources(cores, count, 1)["num_cpus"] for count in (1, 3, 11)] == [8, 3, 1]
    assert resources(cards, 2, 2) == {"num_gpus": 2, "num_cpus": 0}
    with pytest.raises(StartError, match="3 is over the 2 that fit the cluster's GPUs"):
        resources(cards, 3, 2)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--replicas 2", "needs --ray"), ("--ray=", "is empty"), ("-dp 2", "--ray local --replicas")],
)
def test_flags_that_cannot_work(tmp_path, flags, cause, capsys):
    (tmp_path / "in").write_text('{"prompt": "a"}')
    assert main(f"batch -i {tmp_path}/in -o {tmp_path}/out --model {TINY} {flags}".split()) == 1
    assert cause in capsys.readouterr().err
