"""Measure OpenAI-compatible servers, or this device's kernels and steps."""

import argparse
import json
from typing import Any

from jaxserve.cli.bench import http
from jaxserve.cli.bench.tasks import TASKS
from jaxserve.cli.engine_flags import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, default: Any, text: str, **options: Any) -> None:
        parser.add_argument(flag, default=default, help=f"{text} (default: {default})", **options)

    add("--mode", "http", "load servers, or time this device", choices=("http", "kernel", "step"))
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
        help="clients (default: 1 8 32), or rows of a step (1 8 64)",
    )
    add("--task", ["random"], "json is chat under a schema; edit copies", choices=TASKS, nargs="+")
    add("--input-len", 128, "words in a random prompt, about a token each", type=positive)
    add("--output-len", 128, "tokens in a reply; natural ones may end sooner", type=positive)
    add("--requests-per-client", 2, "requests that a client sends in turn", type=positive)
    add("--kernel-tokens", 2048, "the length of a kernel's rows", type=positive)
    add("--repeats", 3, "runs on each server, alternating; medians are shown", type=positive)
    parser.add_argument(
        "--model", help="default: the first that a server lists; for steps, a built-in shape"
    )
    parser.add_argument("--json", action="store_true", help="print JSON lines, not a table")
    parser.epilog = "OPENAI_API_KEY is sent as a bearer token if it is set."


def run(args: argparse.Namespace) -> int:
    if args.mode == "http":
        http.run(args)
        return 0
    from jaxserve.cli.bench import device, kernels, steps

    roofline = device.Roofline.measure()
    if args.mode == "kernel":
        heading, results = (
            kernels.HEADING,
            kernels.results(roofline, args.kernel_tokens),
        )
    else:
        sizes = args.concurrency or (1, 8, 64), args.input_len, args.output_len
        heading, results = steps.HEADING, steps.results(roofline, args.model, *sizes)
    print(json.dumps(roofline._asdict()) if args.json else f"{roofline}\n{heading}", flush=True)
    for row, text in results:
        print(json.dumps(row) if args.json else text, flush=True)
    return 0
