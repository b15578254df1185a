"""Write a model as a self-contained Orbax checkpoint."""

import argparse
from pathlib import Path

from jaxserve.config import CHOICES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a Hugging Face id, a folder or a GGUF file")
    parser.add_argument("--revision", help="the hub branch, tag or commit")
    parser.add_argument("--output", type=Path, help="a new folder (default: checkpoints/NAME)")
    parser.add_argument(
        "--quantization", choices=CHOICES["quantization"], help="store the matrices quantised"
    )


def run(args: argparse.Namespace) -> int:
    from jaxserve.checkpoint.source import Source
    from jaxserve.offline.convert import convert

    name = Path(args.model).resolve().name.removesuffix(".gguf").replace(":", "-")
    output = args.output or Path("checkpoints") / "-".join(filter(None, [name, args.quantization]))
    count = convert(Source(args.model, args.revision), output.expanduser(), args.quantization)
    print(f"Wrote {count} tensors to {output}. Serve them with --model {output}")
    return 0
