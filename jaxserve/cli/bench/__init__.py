"""Measure OpenAI-compatible servers, this device's kernels and steps, or the host."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxserve.cli.bench import http
from jaxserve.cli.bench.tasks import TASKS
from jaxserve.cli.engine_flags import positive
from jaxserve.config import CHOICES

_CHECKPOINTS = Path(__file__).parents[3] / "checkpoints"  # of a clone


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, default: Any, text: str, **options: Any) -> None:
        parser.add_argument(flag, default=default, help=f"{text} (default: {default})", **options)

    def add_length(flag: str, usual: int, text: str) -> None:
        """A check has defaults of its own, which depend on the device."""
        parser.add_argument(flag, type=positive, help=f"{text} (default: {usual})")

    add(
        "--mode",
        "http",
        "load servers, time or check this device, or time the host",
        choices=("http", "kernel", "step", "check", "host"),
    )
    add(
        "--url",
        ["http://127.0.0.1:8000"],
        "servers; ratios are to the last and its last task",
        nargs="+",
    )
    parser.add_argument(
        "--concurrency",
        nargs="+",
        type=positive,
        help="clients (default: 1 8 32), rows of a step (1 8 64), or a check's (1 8 64 256)",
    )
    add("--task", ["random"], "json is chat under a schema; edit copies", choices=TASKS, nargs="+")
    add_length("--input-len", 128, "words in a random prompt, about a token each")
    add_length("--output-len", 128, "tokens in a reply; natural ones may end sooner")
    add("--requests-per-client", 2, "requests that a client sends in turn", type=positive)
    add_length("--kernel-tokens", 2048, "the length of a kernel's rows")
    add("--repeats", 3, "runs on each server, alternating; medians are shown", type=positive)
    parser.add_argument(
        "--model", help="default: the first that a server lists; for steps, a built-in shape"
    )
    parser.add_argument("--quantization", choices=CHOICES["quantization"], help="for steps")
    parser.add_argument("--vary-lengths", action="store_true", help="of replies, by up to a half")
    parser.add_argument(
        "--draft", default=str(_CHECKPOINTS / "tiny-dspark"), help="for the host: a block drafter"
    )
    parser.add_argument("--baseline", type=Path, help="for the host: a checkout to compare with")
    parser.add_argument("--json", action="store_true", help="print JSON lines, not a table")
    parser.epilog = "OPENAI_API_KEY is sent as a bearer token if it is set."


def run(args: argparse.Namespace) -> int:
    if args.mode in ("http", "step"):
        args.input_len, args.output_len = args.input_len or 128, args.output_len or 128
    if args.mode == "http":
        http.run(args)
        return 0
    from jaxserve.runtime.warmup import enable_compile_cache

    enable_compile_cache()
    has_failed = False
    for heading, results in _host_tables(args) if args.mode == "host" else _device_tables(args):
        if not args.json:
            print(heading, flush=True)
        for row, text in results:
            print(json.dumps(row) if args.json else text, flush=True)
            has_failed |= row.get("failed", False)
    return int(has_failed and args.mode == "check")


def _device_tables(args: argparse.Namespace) -> Iterator[tuple[str, Iterator[Any]]]:
    from jaxserve.cli.bench import check, device, kernels, serving, shapes, steps

    roofline = device.Roofline.measure()
    print(json.dumps(roofline._asdict()) if args.json else roofline, flush=True)
    if args.mode == "kernel":
        yield kernels.HEADING, kernels.results(roofline, args.kernel_tokens or 2048)
    elif args.mode == "step":
        sizes = args.concurrency or (1, 8, 64), args.input_len, args.output_len
        yield steps.HEADING, steps.results(roofline, args.model, *sizes, args.quantization)
    else:
        length, num_in, num_out = (2048, 128, 256) if device.on_gpu() else (80, 4, 4)
        yield (
            kernels.HEADING,
            kernels.results(roofline, args.kernel_tokens or length, is_check=True),
        )
        load = args.input_len or num_in, args.output_len or num_out, args.requests_per_client
        loads = [serving.Load(clients, *load) for clients in args.concurrency or check.CLIENTS]
        yield check.HEADING, check.results(roofline, loads)
        for kind in ("fp8", "int4"):
            sizes = [1], num_in, min(num_out, 64)
            yield steps.HEADING, steps.results(roofline, None, *sizes, kind, shapes.TINY)


def _host_tables(args: argparse.Namespace) -> Iterator[tuple[str, Iterator[Any]]]:
    from jaxserve.cli.bench import host, serving

    clients = sorted(args.concurrency or host.CLIENTS)
    load = args.input_len or 32, args.output_len or 256, args.requests_per_client
    model = args.model or str(_CHECKPOINTS / "tiny-qwen3")
    yield host.SIMULATED_HEADING, host.simulated(model, args.draft, clients, *load)
    yield (
        host.HTTP_HEADING,
        host.over_http(args.baseline, serving.Load(clients[-1], *load), args.repeats),
    )
