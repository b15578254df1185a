"""Measure OpenAI-compatible servers, this device's kernels and steps, or the host."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxserve.cli.bench import check, http_load
from jaxserve.cli.bench.prompts import TASKS
from jaxserve.cli.engine_flags import positive
from jaxserve.config import CHOICES, EngineConfig
from jaxserve.errors import StartError

_CHECKPOINTS = Path(__file__).parents[3] / "checkpoints"  # of a clone


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, default: Any, text: str, **options: Any) -> None:
        parser.add_argument(flag, default=default, help=f"{text} (default: {default})", **options)

    def add_length(flag: str, usual: int, text: str) -> None:
        """Add a size flag that defaults to None, since a check picks its sizes by the device."""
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
    add("--temperature", 0.0, "of the requests to servers", type=float)
    add_length("--requests-per-client", 2, "requests that a client sends in turn")
    add_length("--kernel-tokens", 2048, "the length of a kernel's rows")
    add("--repeats", 3, "runs on each server, alternating; medians are shown", type=positive)
    parser.add_argument(
        "--model", help="default: the first that a server lists; for steps, a built-in shape"
    )
    parser.add_argument("--quantization", choices=CHOICES["quantization"], help="for steps")
    parser.add_argument(
        "--parts",
        type=check.part_names,
        metavar="NAME,NAME",
        help=f"of a check (default: {','.join(check.PARTS)})",
    )
    add(
        "--gpu-kernels",
        "auto",
        "one backend alone; for kernels and a check, auto is all that this JAX has",
        choices=CHOICES["gpu_kernels"],
    )
    parser.add_argument("--vary-lengths", action="store_true", help="of replies, by up to a half")
    parser.add_argument(
        "--draft", default=str(_CHECKPOINTS / "tiny-dspark"), help="for the host: a block drafter"
    )
    parser.add_argument("--baseline", type=Path, help="for the host: a checkout to compare with")
    parser.add_argument("--json", action="store_true", help="print JSON lines, not a table")
    parser.epilog = "OPENAI_API_KEY is sent as a bearer token if it is set."


def run(args: argparse.Namespace) -> int:
    if args.parts and args.mode != "check":
        raise StartError("--parts needs --mode check")
    args.requests_per_client = args.requests_per_client or (1 if args.mode == "check" else 2)
    if args.mode in ("http", "step"):
        args.input_len, args.output_len = args.input_len or 128, args.output_len or 128
    if args.mode == "http":
        http_load.run(args)
        return 0
    has_failed = False
    modes = {"check": _check_results, "host": _host_results}
    for row, text in modes.get(args.mode, _device_results)(args):
        if row or not args.json:
            print(json.dumps(row) if args.json else text, flush=True)
        has_failed |= row.get("failed", False)
    return int(has_failed and args.mode == "check")


def _backends(args: argparse.Namespace) -> list[str]:
    from jaxserve.ops.operations import installed_gpu_kernels
    from pallas_kernels.backends import installed_backends

    wanted = args.gpu_kernels
    return installed_backends() if wanted == "auto" else [installed_gpu_kernels(wanted)]


def _check_results(args: argparse.Namespace) -> Iterator[check.Result]:
    names = "concurrency", "input_len", "output_len", "requests_per_client", "kernel_tokens"
    sizes = {name: getattr(args, name) for name in names}
    return check.results(args.parts or [*check.PARTS], _backends(args), sizes)


def _device_results(args: argparse.Namespace) -> Iterator[check.Result]:
    from jaxserve.cli.bench import device, kernels, shapes, steps
    from jaxserve.core.loading.devices import choose_devices
    from jaxserve.core.runtime.compiling.warmup import enable_compile_cache

    backends = _backends(args)
    choose_devices(EngineConfig())  # so that JAX takes an engine's share of the card
    enable_compile_cache()
    roofline = device.Roofline.measure()
    yield roofline._asdict(), str(roofline)
    if args.mode == "kernel":
        yield {}, kernels.HEADING
        yield from kernels.results(roofline, args.kernel_tokens or 2048, backends)
        return
    model = args.model or device.dense_shape(shapes.SMOLLM2_135M)
    sizes = args.concurrency or (1, 8, 64), args.input_len, args.output_len
    flags = {"quantization": args.quantization, "gpu_kernels": args.gpu_kernels}
    yield {}, steps.HEADING
    yield from steps.results(roofline, model, *sizes, **flags)


def _host_results(args: argparse.Namespace) -> Iterator[check.Result]:
    from jaxserve.cli.bench import host_cost, serving
    from jaxserve.core.runtime.compiling.warmup import enable_compile_cache

    enable_compile_cache()
    clients = sorted(args.concurrency or host_cost.CLIENTS)
    load = args.input_len or 32, args.output_len or 256, args.requests_per_client
    model = args.model or str(_CHECKPOINTS / "tiny-qwen3")
    yield {}, host_cost.SIMULATED_HEADING
    yield from host_cost.simulated(model, args.draft, clients, *load)
    yield {}, host_cost.HTTP_HEADING
    yield from host_cost.over_http(args.baseline, serving.Load(clients[-1], *load), args.repeats)
