"""Write a model as a self-contained Orbax checkpoint."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a Hugging Face id or a folder")
    parser.add_argument("--revision", help="the hub branch, tag or commit")
    parser.add_argument("--output", type=Path, help="a new folder (default: checkpoints/NAME)")


def run(args: argparse.Namespace) -> int:
    from jaxserve.offline.convert import convert
    from jaxserve.weights.source import Source

    output = args.output or Path("checkpoints") / Path(args.model).resolve().name
    count = convert(Source(args.model, args.revision), output.expanduser())
    print(f"Wrote {count} tensors to {output}. Serve them with --model {output}")
    return 0
