"""Measure the host's cost per step: with a simulated card, and over HTTP with a tiny model."""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxserve.cli.bench.dummy import write_dummy
from jaxserve.cli.bench.serving import Load, run_clients, served
from jaxserve.cli.bench.shapes import TINY
from jaxserve.cli.bench.stand_in import StandIn, StepRecord
from jaxserve.config import EngineConfig
from jaxserve.core.loading.capacity import GPU_STEP
from jaxserve.errors import StartError
from jaxserve.processes import start_module

SIMULATED_HEADING = "simulated card  streams   steps  with drafts  device idle  core ms/step"
HTTP_HEADING = "one layer, over HTTP  streams     tok/s  ratio"
Rows = Iterator[tuple[dict[str, Any], str]]
CLIENTS = (1, 64, 256)
MOST_WITH_EXTRAS = 64  # streams, with drafts or a grammar
WINDOW = 32_768


def simulated(
    model: str, draft: str, clients: Sequence[int], num_in: int, num_out: int, rounds: int
) -> Rows:
    """Time the core beside a simulated card. Replies vary in length, so requests come and go."""
    few = [count for count in clients if count <= MOST_WITH_EXTRAS]
    plain = [("plain", count) for count in clients] + [("json", count) for count in few[-1:]]
    plain += [("instant", count) for count in clients[-2:]]  # the host alone, with warm caches
    drafting: dict[str, Any] = {"draft": draft, "adaptive_speculation": False}
    for options, cases in ({}, plain), (drafting, [("drafts", count) for count in few]):
        if not cases:
            continue
        most, step_tokens = max(count for _, count in cases), GPU_STEP[1]
        config = EngineConfig(
            model, max_num_seqs=most, max_num_batched_tokens=step_tokens, **options
        )
        with served(config) as (engine, url):
            for case, count in cases:
                engine.runner.compiler.launch = card = StandIn(engine, is_instant=case == "instant")
                flags = "--vary-lengths", "--task", "json" if case == "json" else "random"
                run_clients([url], Load(count, num_in, num_out, rounds), *flags)
                row = {"case": case, "streams": count, "simulated": True} | _summary(
                    card.steps, count
                )
                text = "{case:14}{streams:9}{steps:8}{drafted_share:13.0%}{idle_share:13.1%}"
                if case == "instant":
                    del row["idle_share"]
                    text = text.replace("{idle_share:13.1%}", " " * 13)
                yield row, (text + "{core_ms:14.2f}").format(**row)


def _summary(steps: list[StepRecord], num_streams: int) -> dict[str, float]:
    """Summarise the steps from the first to the last that have nearly all the streams."""
    if len(steps) < 2:
        raise StartError("the replies were too short to time; raise --output-len")
    # Timing takes two steps, and quick replies may overlap in only one.
    most = min(num_streams, sorted(step.num_streams for step in steps)[-2])
    full = [at for at, step in enumerate(steps) if step.num_streams >= 0.9 * most]
    first, *rest = steps[full[0] : full[-1] + 1]
    idle = sum(step.idle_seconds for step in rest)
    return {
        "steps": len(rest),
        "drafted_share": sum(step.has_drafts for step in rest) / len(rest),
        "idle_share": idle / (idle + sum(step.busy_seconds for step in rest)),
        "core_ms": 1e3 * (rest[-1].host_seconds - first.host_seconds) / len(rest),
    }


def over_http(baseline: Path | None, load: Load, repeats: int) -> Rows:
    """Measure a one-layer model's throughput over HTTP.

    `baseline` is a checkout of another version, whose serve.py gets the same model and flags.
    """
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as servers:
        model = write_dummy(Path(folder), TINY | {"num_hidden_layers": 1})
        flags = ["--port", "0", "--model", model, "--load-format", "dummy"]
        flags += ["--max-model-len", str(WINDOW), "--max-num-seqs", str(load.clients)]
        flags += ["--kv-cache-tokens", str(max(2 * load.clients * sum(load[1:3]), WINDOW))]
        processes = {
            "this version": start_module("jaxserve", "serve", *flags, stdout=subprocess.PIPE)
        }
        if baseline:
            command = [sys.executable, str(baseline / "serve.py"), *flags]
            processes["baseline"] = subprocess.Popen(command, stdout=subprocess.PIPE)
        for process in processes.values():
            servers.enter_context(process)
            servers.callback(process.terminate)
        urls = [_url(name, process) for name, process in processes.items()]
        for name, result in zip(
            processes, run_clients(urls, load, "--repeats", str(repeats)), strict=True
        ):
            speed, ratio = result["output_tokens_per_second"], result["ratio"]
            row = {
                "server": name,
                "streams": load.clients,
                "tokens_per_second": speed,
                "ratio": ratio,
            }
            yield row, f"{name:20}{load.clients:9}{speed:10,.0f}{ratio:7.2f}"


def _url(name: str, server: subprocess.Popen[bytes]) -> str:
    if not (server.stdout and (banner := server.stdout.readline().split())):
        raise StartError(f"the server of {name} did not start")
    return banner[-1].decode()
