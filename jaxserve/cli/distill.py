"""Train a drafter for a model, for --draft. The same command resumes a job."""

import argparse
import math
import shlex
import sys
from pathlib import Path

from jaxserve.cli.engine_flags import add_engine_flags, engine_config
from jaxserve.config import EngineConfig
from jaxserve.errors import StartError
from jaxserve.processes import keep_freed_memory

MIN_SPEED_UP = 1.05  # less is within the noise of a short timing


def _minutes(text: str) -> float:
    if not 0 < (minutes := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return minutes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, help="a folder for the drafter and its job")
    add("--minutes", type=_minutes, default=60, help="for the whole job (default: %(default)s)")
    add(
        "--prompts",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="requests as for `jaxserve batch` (default: the model writes its own)",
    )
    add("--from", dest="parent", metavar="DRAFTER", help="fine-tune this DSpark or DFlash drafter")
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    config = engine_config(args)
    if config.draft:
        raise StartError("--draft does not apply here; to fine-tune a drafter, use --from")
    if config.enable_lora:
        raise StartError("--enable-lora does not apply here; merge the adapter into the model")
    keep_freed_memory()
    from jaxserve.core.runtime.compiling.warmup import enable_compile_cache
    from jaxserve.distill.job import distill

    enable_compile_cache()
    record = distill(config, args.output.expanduser(), args.minutes, args.prompts, args.parent)
    assert record.speed
    plain, drafting = record.speed["plain"], record.speed["drafting"]
    model = [
        f"--{name}={value}"
        for name in ("model", "revision", "tokenizer", "dtype", "quantization")
        if (value := getattr(config, name)) != getattr(EngineConfig, name)
    ]
    lines = [
        f"{args.output}: {record.curve[-1]['tokens_a_round']:.2f} tokens a round on held-out "
        f"prompts, without hedges, after {record.seconds / 60:.1f} minutes",
        f"One greedy client gets {drafting:.0f} tokens a second with it and {plain:.0f} without, "
        f"which is {drafting / plain:.2f} times the speed.",
        f"Use it with: {shlex.join(['jaxserve', 'serve', *model, '--draft', str(args.output)])}"
        if drafting >= MIN_SPEED_UP * plain
        else "This drafter does not pay on this machine. With more --minutes, it trains on.",
    ]
    print(*lines, sep="\n", file=sys.stderr)
    return 0
