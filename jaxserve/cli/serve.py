"""Serve a model over the OpenAI API."""

import argparse
import asyncio
import contextlib
import gc
import logging
import os
import queue
import resource
import signal
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from jaxserve.cli.engine_flags import add_engine_flags, engine_config, positive
from jaxserve.config import MAX_QUEUED_REQUESTS
from jaxserve.errors import StartError

if TYPE_CHECKING:
    from jaxserve.engine import AnyEngine

logger = logging.getLogger(__name__)

T = TypeVar("T")
EXIT_SECONDS = 15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=int, default=8000, help="default: %(default)s")
    add("--api-key", help="the bearer token to demand (default: $JAXSERVE_API_KEY)")
    add("--enable-admin", action="store_true", help="let POST /v1/models/load swap the model")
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
        default=25,
        help="how long SIGTERM waits for requests in flight (default: %(default)s)",
    )
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    """HTTP gets a thread. The main one loads the model, and then watches it and the signals."""
    config = engine_config(args)
    # Nothing needs saving yet, and JAX's garbage collection hook can swallow a KeyboardInterrupt.
    _on_signals(lambda _: os._exit(0))
    gc.disable()  # starting makes millions of objects, and little garbage
    # JAX takes seconds to import, which --help and other commands should not pay.
    from jaxserve.api.server import Server
    from jaxserve.engine import open_engine
    from jaxserve.runtime.profiling import Profiler

    with contextlib.suppress(OSError, ValueError):  # the usual 1,024 is fewer than the queue holds
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="http", daemon=True).start()

    def start(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, loop)

    keys = args.api_key, os.environ.get("JAXSERVE_API_KEY"), os.environ.get("DECISION_API_KEY")
    profiler = args.profile_dir and Profiler(args.profile_dir)
    server = Server(
        next(filter(None, keys), None),
        enable_admin=args.enable_admin,
        profiler=profiler,
        max_queued=args.max_queued_requests,
    )
    try:
        try:
            url = start(server.listen(args.host, args.port)).result()
        except (OSError, OverflowError) as error:
            raise StartError(
                f"cannot listen on {args.host}, --port {args.port}: {error}"
            ) from error
        host = server.attach(open_engine(config))
        gc.enable()
        signals: queue.SimpleQueue[int] = queue.SimpleQueue()
        _on_signals(signals.put)
        print(_banner(host.service.engine, url), flush=True)
        if _watch(host.stopped, signals) == signal.SIGTERM:
            logger.info("Draining for up to %g s", args.drain_seconds)
            _watch(start(server.drain(args.drain_seconds)), signals)
        status = int(host.stopped.done())  # only a failure stops the engine by itself
        if profiler and profiler.is_on:
            profiler.stop()
        # A hung device or a swap under way must not keep the process alive.
        deadline = threading.Timer(EXIT_SECONDS, os._exit, [status])
        deadline.daemon = True
        deadline.start()
        host.service.engine.close()
        return status
    finally:
        start(server.close()).result()


def _on_signals(handle: Callable[[int], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: handle(number))


def _watch(until: Future[Any], signals: queue.SimpleQueue[int]) -> int | None:
    """-> the signal, if one comes first."""
    while not until.done():
        with contextlib.suppress(queue.Empty):
            return signals.get(timeout=0.2)
    return None


def _banner(engine: "AnyEngine", url: str) -> str:
    ops, limits = engine.runner.ops, engine.limits
    facts = {
        "device": f"{ops.mesh.size} x {ops.mesh.devices.flat[0].device_kind}",
        "dtype": ops.dtype,
        "attention": ops.attention_name,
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
