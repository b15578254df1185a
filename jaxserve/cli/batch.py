"""Answer a file of requests, or the prompts of a data set. The same command resumes a job."""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

from jaxserve.cli.engine_flags import add_engine_flags, engine_config, positive, with_runner
from jaxserve.errors import RequestError, StartError
from jaxserve.request import SamplingParams

SOME_ROWS_FAILED = 3
_SAMPLING_FLAGS = {
    **dict.fromkeys(["temperature", "top_p", "min_p"], float),
    **dict.fromkeys(["repetition_penalty", "frequency_penalty", "presence_penalty"], float),
    **dict.fromkeys(["top_k", "min_tokens"], int),
    "max_tokens": positive,
}
_TABLES = ".parquet", ".csv", ".tsv"


def _shard(text: str) -> slice:
    match = re.fullmatch(r"([0-9]+)/([0-9]+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 0 to N-1")
    return slice(int(match[1]), None, int(match[2]))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    paths: dict[str, Any] = {"type": Path, "required": True, "action": "extend"}
    add("-i", "--input", help="files of JSON requests, or data sets", nargs="+", **paths)
    add(
        "-o", "--output", help="JSON lines, or for a data set also Parquet or CSV", nargs=1, **paths
    )
    add("--shard", type=_shard, default="0/1", metavar="I/N", help="every Nth row from the Ith")
    add("--profile-dir", type=Path, help="write a trace of the job's first seconds here")
    add(
        "--allow-other-model",
        action="store_true",
        help="resume an output of other weights or flags",
    )
    add("--ray", metavar="ADDRESS", help="run the engines on this Ray cluster, or on a local one")
    add("--replicas", type=positive, metavar="N", help="how many engines --ray runs (default: 1)")
    add = parser.add_argument_group("data sets: Parquet, CSV or JSON lines").add_argument
    add("--prompt-column", metavar="NAME", help="the column of text, messages or token ids")
    add("--raw", action="store_true", help="continue the text, without the chat template")
    add = parser.add_argument_group("defaults for each row's request").add_argument
    for name, kind in _SAMPLING_FLAGS.items():
        add(f"--{name.replace('_', '-')}", type=kind, metavar="X")
    add("--stop", action="append", metavar="TEXT", help="a stop string; it may be repeated")
    add("--system", metavar="TEXT", help="the system message of a chat that has none")
    add("--json-schema", metavar="SCHEMA", help="JSON, or a file of it, that replies must match")
    add("--reasoning-effort", metavar="EFFORT", help="none turns thinking off")
    add_engine_flags(parser)


def _sampling(args: argparse.Namespace) -> dict[str, Any]:
    given = {name: vars(args)[name] for name in (*_SAMPLING_FLAGS, "stop")}
    given = {name: value for name, value in given.items() if value is not None}
    try:
        SamplingParams(**given)
    except RequestError as error:
        raise StartError(f"--{str(error.param).replace('_', '-')} {error.reason}") from None
    return given


def _json_schema(source: str | None) -> dict[str, Any] | None:
    if source is None:
        return None
    try:
        is_inline = source.lstrip().startswith("{")
        schema = json.loads(source if is_inline else Path(source).expanduser().read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise StartError(f"cannot read --json-schema: {error}") from None
    if not isinstance(schema, dict):
        raise StartError("--json-schema must be a JSON object")
    return schema


def _is_table(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(_TABLES)


def _is_data_set(args: argparse.Namespace) -> bool:
    """Whether the input is a data set. The flags that only such a job takes are refused if not."""
    if args.raw and args.system is not None:
        raise StartError("--system needs the chat template, which --raw leaves out")
    if args.prompt_column is not None or any(map(_is_table, args.input)):
        return True
    if args.raw:
        raise StartError("--raw needs --prompt-column")
    output = args.output[0]
    if (_is_table(output) or output.suffix == ".gz") and not output.exists():
        raise StartError(f"without --prompt-column the output is plain JSON lines, unlike {output}")
    return False


def _check_placement(args: argparse.Namespace) -> None:
    if args.node_rank:
        raise StartError("a job runs on host 0; start the others with `jaxserve serve --headless`")
    if args.ray is None and args.replicas:
        raise StartError("--replicas needs --ray, whose address may be local")
    if args.ray is not None and not args.ray.strip():
        raise StartError("--ray is empty; give an address, auto or local")
    if args.ray and (args.nnodes > 1 or args.profile_dir):
        raise StartError("--ray takes neither --nnodes nor --profile-dir")


def run(args: argparse.Namespace) -> int:
    if len({*args.output}) > 1:
        raise StartError("a job has one --output")
    config, output = with_runner(engine_config(args), args.runner), args.output[0]
    _check_placement(args)
    is_data_set, sampling = _is_data_set(args), _sampling(args)
    schema = _json_schema(args.json_schema)
    from jaxserve.core.runtime.compiling.warmup import enable_compile_cache
    from jaxserve.core.runtime.profiling import Profiler
    from jaxserve.offline.batch import Settings, run_batch
    from jaxserve.offline.batch_defaults import Defaults
    from jaxserve.offline.dataset.job import run_data_set

    enable_compile_cache()
    profiler = args.profile_dir and Profiler(args.profile_dir)
    defaults = Defaults(sampling, args.system, schema, args.reasoning_effort)
    files = args.input, output, args.shard
    placement = args.ray, args.replicas or 1
    settings = Settings(
        config, *files, defaults, profiler, args.allow_other_model, *placement
    ).checked()
    if is_data_set:
        summary = run_data_set(settings, args.prompt_column, is_raw=args.raw)
    else:
        summary = run_batch(settings)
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
