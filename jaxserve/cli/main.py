"""Parse the command line and run a command."""

import argparse
import sys
from collections.abc import Sequence

from jaxserve.cli import batch, bench, convert, distill, inspect, serve
from jaxserve.cli.vllm_flags import ADVICE, normalise, settle_model
from jaxserve.config import VERSION
from jaxserve.errors import StartError
from jaxserve.processes import log_to_stderr


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jaxserve", description="An LLM serving engine in JAX.")
    parser.add_argument("-v", "--version", action="version", version=f"jaxserve {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in {
        "serve": serve,
        "batch": batch,
        "inspect": inspect,
        "convert": convert,
        "distill": distill,
        "bench": bench,
    }.items():
        summary = command.__doc__
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    words = [*(sys.argv[1:] if argv is None else argv)]
    try:
        with log_to_stderr():
            takes_vllm_flags = words[:1] in (["serve"], ["batch"], ["inspect"])
            args, unknown = parser.parse_known_args(
                [words[0], *normalise(words[1:], commands.choices[words[0]])]
                if takes_vllm_flags
                else words
            )
            if unknown:  # only flags are shown, since a stray word may be a key
                shown = (word.partition("=")[0] if word[:1] == "-" else "..." for word in unknown)
                advice = f"; {ADVICE}" * takes_vllm_flags
                parser.error(f"unrecognized arguments: {' '.join(shown)}{advice}")
            settle_model(args, words)
            return args.run(args)
    except StartError as error:
        print("error:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
