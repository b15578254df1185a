"""Parse the command line and run a command."""

import argparse
import logging
import sys
from collections.abc import Sequence

from jaxserve.cli import batch, bench, convert, serve
from jaxserve.errors import StartError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jaxserve", description="An LLM serving engine in JAX.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in {
        "serve": serve,
        "batch": batch,
        "convert": convert,
        "bench": bench,
    }.items():
        summary = command.__doc__
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    args = parser.parse_args(argv)
    _log_to_stderr()
    try:
        return args.run(args)
    except StartError as error:
        print("error:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _log_to_stderr() -> None:
    """Only our own logger: a root handler would repeat what JAX and the hub client print."""
    logger = logging.getLogger("jaxserve")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
