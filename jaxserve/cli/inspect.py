"""Say whether a model loads, what memory it takes and what fits, with no weights downloaded."""

import argparse
import logging

from jaxserve.cli.engine_flags import add_engine_flags, engine_config, with_runner
from jaxserve.errors import StartError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("named_models", nargs="*", metavar="MODEL", help="the same as --model")
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    from jaxserve.core.loading.inspection import inspect_model

    if len(args.named_models) > 1:
        raise StartError("inspect takes one model")
    logging.getLogger("jaxserve").setLevel(logging.ERROR)  # the report says what it would warn of
    report = inspect_model(with_runner(engine_config(args), args.runner))
    for label, text in report.lines.items():
        print(f"{label + ':':<10}", " ".join(text.split()), sep="")
    return 0 if report.can_serve else 1
