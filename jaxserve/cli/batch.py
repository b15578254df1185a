"""Run a file of requests, and write OpenAI's batch output. The same command resumes a job."""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

from jaxserve.cli.engine_flags import add_engine_flags, engine_config, with_runner
from jaxserve.errors import StartError

SOME_ROWS_FAILED = 3


def _shard(text: str) -> slice:
    match = re.fullmatch(r"([0-9]+)/([0-9]+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 0 to N-1")
    return slice(int(match[1]), None, int(match[2]))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    paths: dict[str, Any] = {"type": Path, "required": True, "action": "extend"}
    add("-i", "--input", help="files with one JSON request on each line", nargs="+", **paths)
    add("-o", "--output", help="rows are appended as they finish", nargs=1, **paths)
    add("--shard", type=_shard, default="0/1", metavar="I/N", help="every Nth request from the Ith")
    add("--profile-dir", type=Path, help="write a trace of the job's first seconds here")
    add(
        "--allow-other-model",
        action="store_true",
        help="resume an output of other weights or flags",
    )
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    if len({*args.output}) > 1:
        raise StartError("a job has one --output")
    config, output = with_runner(engine_config(args), args.runner), args.output[0]
    from jaxserve.core.runtime.compiling.warmup import enable_compile_cache
    from jaxserve.core.runtime.profiling import Profiler
    from jaxserve.offline.batch import run_batch

    enable_compile_cache()
    profiler = args.profile_dir and Profiler(args.profile_dir)
    summary = run_batch(
        config,
        args.input,
        output,
        args.shard,
        profiler,
        allows_other_model=args.allow_other_model,
    )
    lines = [
        f"{output}: {summary.num_rows - summary.num_failed:,} succeeded, "
        f"{summary.num_failed:,} failed, {summary.num_resumed:,} from earlier runs"
    ]
    if summary.num_failed:
        lines.append(f"The first error is on {summary.first_error:.300}")
    if summary.seconds:
        rate = summary.output_tokens / summary.seconds
        lines.append(
            f"{summary.input_tokens:,} tokens in and {summary.output_tokens:,} out "
            f"in {summary.seconds:.1f} s ({rate:,.0f} out a second)"
        )
    print(*lines, sep="\n", file=sys.stderr)
    return SOME_ROWS_FAILED if summary.num_failed else 0
