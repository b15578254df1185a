"""`jaxserve bench`, in each of its modes."""

import json
from unittest import mock

import pytest

from jaxserve.cli.bench import check, host, kernels, steps
from jaxserve.cli.bench.device import Roofline
from jaxserve.cli.bench.stand_in import StepRecord
from jaxserve.cli.main import main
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
    with few_programs(), mock.patch.object(Roofline, "measure", return_value=Roofline(1e9, 1e9)):
        assert main(["bench", "--json", "--mode", *flags]) == status
    return list(map(json.loads, capsys.readouterr().out.splitlines()))[1:]


@pytest.mark.long
def test_bench_times_kernels_and_steps(capsys):
    rows = device_rows(
        capsys, "step", "--model", str(TINY), "--concurrency", "1", "2", "--input-len", "8"
    )
    assert [(row["rows"], row["ms_per_step"] > 0) for row in rows] == [(1, True), (2, True)]
    rows = device_rows(capsys, "kernel", "--kernel-tokens", "16")
    assert len({row["case"] for row in rows if row.get("roofline_share", 0) > 0}) == 25


@pytest.mark.long
def test_the_check_compares_every_kernel_and_serves_both_ways(capsys):
    rows = device_rows(capsys, "check", "--kernel-tokens", "16", "--concurrency", "3")
    assert (
        len(
            {row["case"] for row in rows if "pallas" in row.get("kernel", "") and "off_twin" in row}
        )
        == 25
    )
    assert [row["quantization"] for row in rows if "ms_per_step" in row] == ["fp8", "int4"]
    loads = [row for row in rows if "clients" in row]
    assert [(row["fused"], row["clients"]) for row in loads] == [(True, 3), (False, 3)]
    for row in loads:
        assert min(row["tokens_per_second"], row["dispatch_ms"], row["roofline_share"]) > 0
        assert 0 <= row["idle_share"] < 1


@pytest.mark.long
def test_the_check_fails_if_a_kernel_is_off_its_twin(capsys):
    def wrong_eps(*inputs, eps, add_norm=kernels.add_norm, **options):
        return add_norm(*inputs, eps=1.0, **options)

    with (
        mock.patch.object(kernels, "add_norm", wrong_eps),
        mock.patch.object(check, "results"),
        mock.patch.object(steps, "results"),
        mock.patch.object(kernels, "KINDS", ()),
    ):
        rows = device_rows(capsys, "check", "--kernel-tokens", "16", status=1)
    assert [row["case"] for row in rows if row.get("failed")] == ["add and norm, 16 tokens"]


@pytest.mark.parametrize(("streams", "timed"), [([1, 1, 2, 1, 1], 4), ([1, 2, 2, 2, 1], 2)])
def test_the_host_is_timed_however_little_the_replies_overlap(streams, timed):
    records = [StepRecord(count, False, 0.0, 1.0, at / 1e3) for at, count in enumerate(streams)]
    summary = host._summary(records, 2)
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
