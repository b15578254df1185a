"""Serve a model over the OpenAI API."""

import argparse
import asyncio
import concurrent.futures
import os
import signal
import threading
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from jaxserve.cli.engine_flags import add_engine_flags, engine_config
from jaxserve.errors import StartError

if TYPE_CHECKING:
    from jaxserve.engine import AnyEngine

T = TypeVar("T")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=8000, help="default: %(default)s")
    parser.add_argument("--api-key", help="the bearer token to demand (default: $JAXSERVE_API_KEY)")
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    """HTTP gets a thread and loading keeps the main one, where Ctrl-C can interrupt it."""
    config = engine_config(args)
    # JAX takes seconds to import, which --help and other commands should not pay.
    from jaxserve.api.server import Server
    from jaxserve.engine import open_engine

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="http", daemon=True).start()

    def call(coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.default_int_handler)
    keys = args.api_key, os.environ.get("JAXSERVE_API_KEY"), os.environ.get("DECISION_API_KEY")
    server, engine = Server(next(filter(None, keys), None)), None
    try:
        try:
            url = call(server.listen(args.host, args.port))
        except (OSError, OverflowError) as error:
            raise StartError(
                f"cannot listen on {args.host}, --port {args.port}: {error}"
            ) from error
        engine = open_engine(config)
        server.attach(engine)
        print(_banner(engine, url), flush=True)
        concurrent.futures.wait([engine.stopped])
        return 1  # only a failure stops the engine by itself
    except KeyboardInterrupt:
        return 0
    finally:
        if engine:
            engine.close()
        call(server.close())


def _banner(engine: "AnyEngine", url: str) -> str:
    runner, limits = engine.runner, engine.limits
    backend = runner.backend
    facts = {
        "device": backend.mesh.devices.flat[0].device_kind,
        "dtype": runner.dtype,
        "attention": backend.name + (" (interpreted)" if backend.interpret else ""),
        "KV cache": f"{limits.kv_cache_tokens:,} tokens",
        "context": f"{limits.max_model_len:,} tokens",
        "batch": f"{limits.max_num_seqs} requests, {limits.max_num_batched_tokens} tokens a step",
    }
    if not limits.num_pages:  # a decision model
        del facts["KV cache"]
        facts["batch"] = f"{limits.max_num_seqs} questions, {limits.max_num_batched_tokens} tokens"
    if draft := engine.config.draft:
        facts["drafts"] = f"{draft}, up to {limits.max_drafts}, {limits.num_chains - 1} hedges"
    lines = (f"  {name:<10} {value}" for name, value in facts.items())
    return "\n".join([f"Serving {engine.model_name} at {url}", *lines])
