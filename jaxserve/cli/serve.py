"""Serve models over OpenAI's and Anthropic's APIs."""

import argparse
import asyncio
import contextlib
import os
import re
import resource
import sys
from pathlib import Path
from typing import Any

from jaxserve.cli.engine_flags import add_engine_flags, positive
from jaxserve.cli.keys import read_keys
from jaxserve.cli.model_set import model_set
from jaxserve.config import MAX_QUEUED_REQUESTS, SWAP_WAIT_SECONDS, VERSION
from jaxserve.core.headless import follow
from jaxserve.errors import StartError
from jaxserve.frontend.server.options import ServerOptions, filled_in
from jaxserve.link.messages import ModelSet


def _names_in(text: str) -> list[str]:
    """Parse one name, several with commas between, or vLLM's JSON list."""
    return re.findall(r"""\[[\da-f]*:[\da-f:]+\]|[^\s,"'\[\]]+(?:\[[\da-f:]+\][:\d]*)?""", text)


def _hosts(text: str) -> list[str]:
    if "/" in text.replace("://", "").rstrip("/") or os.path.isdir(text):
        raise argparse.ArgumentTypeError(f"{text} is not a host's name; put the model first")
    return _names_in(text)


def _origins(text: str) -> list[str]:
    origins = _names_in(text)
    if not all(each == "*" or "://" in each for each in origins):
        raise argparse.ArgumentTypeError(f"{text} is neither * nor like https://example.org")
    return origins


def _prefix(text: str) -> str:
    if not re.fullmatch(r"/?([\w~-][\w.~-]*(/|$))*", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"{text} is not a path like /llm")
    return f"/{text.strip('/')}".rstrip("/")


def _path(text: str) -> Path:
    if not text.strip():  # which would leave the server open, or without TLS
        raise argparse.ArgumentTypeError("is empty; give a file, or leave it out")
    return Path(text).expanduser()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("named_models", nargs="*", metavar="MODEL", help="the same as --model, or several models")
    add("--models", nargs="+", help=argparse.SUPPRESS)  # carries the list of a --config file
    add(
        "--max-loaded-models",
        type=positive,
        help="load models on demand, and unload the least recently used to stay within this",
    )
    add("--headless", action="store_true", help="be a host other than 0 of a model on --nnodes")
    add("--version", action="version", version=f"jaxserve {VERSION}")
    add("--config", metavar="FILE", help="YAML that maps flags to values; the command line wins")
    add("--speculative-config", metavar="JSON", help="vLLM's spelling of --draft and its depth")
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=int, default=8000, help="default: %(default)s")
    add("--root-path", type=_prefix, default="", help="a prefix of all paths, behind a proxy")
    paths: dict[str, Any] = {"type": _path, "metavar": "FILE"}
    add("--ssl-certfile", help="serve HTTPS with this certificate chain, in PEM", **paths)
    add("--ssl-keyfile", help="its private key, unless that is in the same file", **paths)
    add(
        "--api-key",
        action="append",
        metavar="KEY",
        help="the keys that clients may use (default: $JAXSERVE_API_KEY or $VLLM_API_KEY)",
    )
    add(
        "--api-key-file", help="more keys, as LABEL: KEY lines; it is read when it changes", **paths
    )
    add("--admin-key", help="the key that the admin routes need (default: $JAXSERVE_ADMIN_KEY)")
    add(
        "--enable-admin",
        action="store_true",
        help="open the routes that swap the model, load adapters and sleep",
    )
    add(
        "--allowed-origins",
        type=_origins,
        nargs="+",
        action="extend",
        default=[],
        metavar="ORIGIN",
        help="the origins of web pages that may call the API, or *",
    )
    add(
        "--allowed-hosts",
        type=_hosts,
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="the names by which clients may reach the server, beside its own, or *",
    )
    add("--otlp-traces-endpoint", metavar="URL", help="send OpenTelemetry spans to this collector")
    add(
        "--access-log", action=argparse.BooleanOptionalAction, default=True, help="log each request"
    )
    add(
        "--metrics-prefix", choices=("jaxserve", "vllm"), default="jaxserve", help="of every series"
    )
    add("--profile-dir", type=Path, help="where /start_profile and /stop_profile write traces")
    add(
        "--max-queued-requests",
        type=positive,
        default=MAX_QUEUED_REQUESTS,
        help="more than this many waiting get a 429 (default: %(default)s)",
    )
    add(
        "--drain-seconds",
        type=float,
        default=ServerOptions().drain_seconds,
        help="how long SIGTERM waits for requests in flight (default: %(default)s)",
    )
    add(
        "--swap-wait-seconds",
        type=float,
        default=SWAP_WAIT_SECONDS,
        help="how long a swap waits for requests that generate (default: %(default)s)",
    )
    add_engine_flags(parser)


def server_options(args: argparse.Namespace) -> ServerOptions:
    api_keys, admin_key = read_keys(args)
    if args.ssl_keyfile and not args.ssl_certfile:
        raise StartError("--ssl-keyfile needs --ssl-certfile")
    return ServerOptions(
        host=filled_in("--host", args.host),
        port=args.port,
        root_path=args.root_path,
        ssl_certfile=args.ssl_certfile,
        ssl_keyfile=args.ssl_keyfile,
        api_keys=api_keys,
        api_key_file=args.api_key_file,
        admin_key=admin_key,
        allowed_origins=[origin for group in args.allowed_origins for origin in group],
        allowed_hosts=[name for group in args.allowed_hosts for name in group],
        enable_admin=args.enable_admin,
        profile_dir=args.profile_dir,
        max_queued=args.max_queued_requests,
        swap_wait_seconds=args.swap_wait_seconds,
        drain_seconds=args.drain_seconds,
        access_log=args.access_log,
        metrics_prefix=args.metrics_prefix,
        otlp_traces_endpoint=args.otlp_traces_endpoint,
    )


def _check_hosts(models: ModelSet, is_headless: bool) -> None:
    if len(models.configs) > 1 and any(config.nnodes > 1 for config in models.configs):
        raise StartError("--nnodes takes one model")
    if is_headless != (models.configs[0].node_rank > 0):
        raise StartError("--headless goes with a --node-rank above 0, and only host 0 serves")


def run(args: argparse.Namespace) -> int:
    """Be the front end's process. It returns only if the server cannot start."""
    options = server_options(args)
    with contextlib.suppress(OSError, ValueError):  # the usual 1,024 is fewer than the queue holds
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        models = model_set(args)
        _check_hosts(models, args.headless)
        if args.headless:
            follow(models.configs[0], options.drain_seconds)
        from jaxserve.frontend.server.running import serve  # which other commands do not wait for
    except KeyboardInterrupt:
        return 0

    async def serve_and_exit() -> int:
        status = await serve(options, models)
        sys.stdout.flush()
        os._exit(status)  # a thread that still prepares a request or fetches a model would hold it

    return asyncio.run(serve_and_exit())
