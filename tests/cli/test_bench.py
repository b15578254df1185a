"""`jaxserve bench`, in each of its modes."""

import json
import subprocess
import sys
from collections import defaultdict
from unittest import mock

import jax
import pytest

from jaxserve.cli.bench import agreement, check, check_parts, device, host_cost, kernels
from jaxserve.cli.bench.device import Roofline
from jaxserve.cli.bench.stand_in import StepRecord
from jaxserve.cli.main import main
from jaxserve.ops import operations
from pallas_kernels.backends import installed_backends, load_kernel
from tests.helpers.serving import TINY, few_programs
from tests.helpers.speculating import served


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


def device_rows(capsys, *flags, status=0):
    with (
        few_programs(),
        mock.patch.object(Roofline, "measure", return_value=Roofline(1e9, 1e9)),
        mock.patch.multiple(device, RUN_SECONDS=0, NUM_RUNS=1),
    ):
        assert main(["bench", "--json", "--mode", *flags]) == status
    return list(map(json.loads, capsys.readouterr().out.splitlines()))[1:]


def test_bench_times_kernels_and_steps(capsys):
    rows = device_rows(
        capsys, "step", "--model", str(TINY), "--concurrency", "1", "2", "--input-len", "8"
    )
    assert [(row["rows"], row["ms_per_step"] > 0) for row in rows] == [(1, True), (2, True)]
    rows = device_rows(capsys, "kernel", "--kernel-tokens", "16")
    assert len({row["case"] for row in rows if row.get("roofline_share", 0) > 0}) == 27


def check_rows(capsys, *flags, status=0):
    assert main(["bench", "--json", "--mode", "check", *flags]) == status
    return list(map(json.loads, capsys.readouterr().out.splitlines()))


def test_a_check_describes_the_machine_and_runs_the_parts_that_are_named(capsys):
    machine, *rows, end = check_rows(capsys, "--parts", "allocators", "--concurrency", "1")
    assert machine["versions"]["jax"] == jax.__version__
    assert machine["backends"] == installed_backends()
    assert {row["part"] for row in rows} == {"allocators"}
    assert (rows[-1]["clients"], rows[-1]["backend"]) == (1, installed_backends()[0])
    assert min(rows[-1][key] for key in ("tokens_per_second", "dispatch_ms", "roofline_share")) > 0
    assert (end["part"], end["failed"]) == ("allocators", False)


def part_rows(part):
    """The results of one part of the check, from this process."""
    run = check.Run(part, installed_backends()[:1], defaultdict(lambda: None), (1e9, 1e9))
    with few_programs(), mock.patch.multiple(device, RUN_SECONDS=0, NUM_RUNS=1):
        return [row for row, _ in check_parts.results(run) if row]


def test_the_check_compares_every_kernel_and_a_wrong_one_fails_its_own_case_alone():
    with mock.patch.object(kernels, "load_kernel", with_wrong_eps):
        rows = [row for row in part_rows("kernels") if "off_reference" in row]
    assert len({row["case"] for row in rows if row["kernel"] == installed_backends()[0]}) == 27
    assert [row["case"] for row in rows if row.get("failed")] == ["add and norm, 16 tokens"]


def test_the_check_compares_bits_under_batch_invariant_and_times_its_cost():
    crowd, prompt, timed = part_rows("invariant")
    assert [(row["same_bits"], row["failed"]) for row in (crowd, prompt)] == [(1, False)] * 2
    assert (timed["case"], timed["rows"]) == ("cost", 1)


def test_the_check_times_quantised_weights():
    assert [(row["quantization"], row["ms_per_step"] > 0) for row in part_rows("fp8")] == [
        ("fp8", True)
    ]


def test_a_part_that_dies_or_overruns_fails_and_the_next_still_runs(capsys):
    def start(module, run, **options):
        part = json.loads(run)[0]
        machine = {"failed": False, "platform": "gpu", "bytes_a_second": 1, "flops_a_second": 1}
        code = {
            "machine": f"print({json.dumps([machine, ''])!r})",
            "decode": "import os; os.abort()",
            "pool": "import time; time.sleep(60)",
        }.get(part, 'print(\'[{"ran": true}, ""]\')')
        return subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True)

    with mock.patch.multiple(check, start_module=start, RUN_SECONDS=2):
        flags = "--parts", "decode,pool,allocators", "--gpu-kernels", installed_backends()[0]
        rows = check_rows(capsys, *flags, status=1)
    died, late = (row["error"] for row in rows if "error" in row)
    assert ("status -6" in died, "within 2 s" in late) == (True, True)
    assert [row["allocator"] for row in rows if "ran" in row] == ["default", "vmm"]


def test_a_fault_that_stops_both_backends_kernels_is_followed_by_each_alone():
    def run(asked, allocator=None):
        facts = {"platform": "gpu", "bytes_a_second": 1, "flops_a_second": 1}
        dies = asked.part == "kernels" and "b" in asked.backends
        yield facts | {"backend": "+".join(asked.backends), "failed": dies}, ""

    with mock.patch.object(check, "_in_a_process", run):
        rows = [row for row, _ in check.results(["kernels"], ["a", "b"], {}) if "backend" in row]
    assert [(row["backend"], row["failed"]) for row in rows[1:]] == [
        ("a+b", True),
        ("a", False),
        ("b", True),
    ]


def test_unknown_parts_are_named(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--mode", "check", "--parts", "kernels,decoding"])
    assert "'decoding' is not one of kernels, decode" in capsys.readouterr().err
    assert main(["bench", "--parts", "kernels"]) == 1
    assert "--parts needs --mode check" in capsys.readouterr().err


def with_wrong_eps(name, backend):
    kernel = load_kernel(name, backend)
    if name != "add_norm":
        return kernel
    return lambda *inputs, eps, **options: kernel(*inputs, eps=1.0, **options)


@pytest.mark.parametrize("part", ["decode", "pool", "hybrid", "drafter"])
def test_replies_agree_with_the_reference_engine(part):
    with few_programs():
        rows = [row for row, _ in agreement.results(part, "auto", Roofline(1e9, 1e9))]
    assert [row["failed"] for row in rows if row["case"] == "greedy"] == [False] * 3
    assert any(row.get("cached_tokens") for row in rows)
    assert any(row.get("kept") for row in rows) == (part == "drafter")
    assert not any(row.get("failed") for row in rows)


def test_replies_of_a_wrong_kernel_do_not():
    with few_programs(), mock.patch.object(operations, "load_kernel", with_wrong_eps):
        rows = [row for row, _ in agreement.results("pool", "auto", Roofline(1e9, 1e9))]
    assert [row["failed"] for row in rows] == [True] * 3


@pytest.mark.parametrize(("streams", "timed"), [([1, 1, 2, 1, 1], 4), ([1, 2, 2, 2, 1], 2)])
def test_the_host_is_timed_however_little_the_replies_overlap(streams, timed):
    records = [StepRecord(count, False, 0.0, 1.0, at / 1e3) for at, count in enumerate(streams)]
    summary = host_cost._summary(records, 2)
    assert (summary["steps"], summary["core_ms"]) == (timed, pytest.approx(1.0))


def test_the_host_is_timed_beside_a_simulated_card_and_over_http(capsys):
    flags = ["--concurrency", "2", "--input-len", "2", "--output-len", "24", "--repeats", "1"]
    with few_programs():
        assert main(["bench", "--json", "--mode", "host", *flags]) == 0
    *simulated, http = map(json.loads, capsys.readouterr().out.splitlines())
    assert [row["case"] for row in simulated] == ["plain", "json", "instant", "drafts"]
    assert [row["drafted_share"] > 0.5 for row in simulated] == [False, False, False, True]
    assert all(row["simulated"] and row["core_ms"] > 0 for row in simulated)
    assert http["tokens_per_second"] > 0
