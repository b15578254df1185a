"""Serve a model over the OpenAI API."""

import argparse
import contextlib
import gc
import logging
import os
import queue
import re
import resource
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from jaxserve.cli.engine_flags import add_engine_flags, engine_config, positive, with_runner
from jaxserve.cli.front_process import FrontProcess
from jaxserve.cli.keys import filled_in, read_keys
from jaxserve.config import MAX_QUEUED_REQUESTS, SWAP_WAIT_SECONDS, VERSION
from jaxserve.link.messages import ServerOptions
from jaxserve.processes import SIGNALS

if TYPE_CHECKING:
    from jaxserve.core.engine_core import Core

logger = logging.getLogger(__name__)

EXIT_SECONDS = 15
_PASSED_ON = object()  # a SIGTERM that the front end got
POLL_SECONDS = 0.2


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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("named_model", nargs="?", metavar="MODEL", help="the same as --model")
    add("--version", action="version", version=f"jaxserve {VERSION}")
    add("--config", metavar="FILE", help="YAML that maps flags to values; the command line wins")
    add("--speculative-config", metavar="JSON", help="vLLM's spelling of --draft and its depth")
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=int, default=8000, help="default: %(default)s")
    add("--api-key", help="the key that clients need (default: $JAXSERVE_API_KEY or $VLLM_API_KEY)")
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
    add(
        "--enable-request-id-headers",
        action="store_true",
        help="give a reply the X-Request-Id that its request brought",
    )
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
        default=25,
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
    api_key, admin_key = read_keys(args)
    return ServerOptions(
        host=filled_in("--host", args.host),
        port=args.port,
        api_key=api_key,
        admin_key=admin_key,
        enable_admin=args.enable_admin,
        has_profiler=bool(args.profile_dir),
        max_queued=args.max_queued_requests,
        swap_wait_seconds=args.swap_wait_seconds,
        allowed_origins=[origin for group in args.allowed_origins for origin in group],
        allowed_hosts=[name for group in args.allowed_hosts for name in group],
        access_log=args.access_log,
        echoes_request_ids=args.enable_request_id_headers,
        metrics_prefix=args.metrics_prefix,
    )


def run(args: argparse.Namespace) -> int:
    """Be the core's process: load the model, then wait for a signal or a failure, and shut down."""
    config, options = engine_config(args), server_options(args)
    # Nothing needs saving yet, and JAX's garbage collection hook can swallow a KeyboardInterrupt.
    _on_signals(lambda _: os._exit(0))
    gc.disable()  # starting makes millions of objects, and little garbage
    with contextlib.suppress(OSError, ValueError):  # the usual 1,024 is fewer than the queue holds
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with FrontProcess(options) as front:
        with _exiting_at_once(front):
            # JAX takes seconds to import, which --help and other commands should not pay.
            from jaxserve.core.engine_core import Core
            from jaxserve.core.runtime.compiling.warmup import enable_compile_cache
            from jaxserve.core.runtime.profiling import Profiler

            enable_compile_cache()
            profiler, url = args.profile_dir and Profiler(args.profile_dir), front.url
            core = Core(with_runner(config, args.runner), profiler, takes_updates=args.enable_admin)
            front.attach(core)
        gc.enable()
        events: queue.SimpleQueue[object] = queue.SimpleQueue()
        _on_signals(events.put)
        front.on_signal = lambda got: events.put(_PASSED_ON if got == signal.SIGTERM else got)
        core.stopped.add_done_callback(events.put)
        front.ended.add_done_callback(events.put)
        print(_banner(core, url, options), flush=True)
        if (first := _next_event(events)) in (signal.SIGTERM, _PASSED_ON):
            logger.info("Draining for up to %g s", args.drain_seconds)
            front.drain(args.drain_seconds).add_done_callback(events.put)
            _wait_for_drain(events, first)
        if front.ended.done():
            logger.error("The front end's process has ended")
        # Neither the core nor the front end ends by itself unless it has failed.
        status = int(core.stopped.done() or front.ended.done())
        if profiler and profiler.is_on:
            profiler.stop()

        # A hung device or a swap under way must not keep the processes alive.
        deadline = threading.Timer(EXIT_SECONDS, _exit, [front, status])
        deadline.daemon = True
        deadline.start()
        core.close()
    if core.is_swapping:  # the swap's thread would abort a normal exit
        os._exit(status)
    return status


def _on_signals(handle: Callable[[int], None]) -> None:
    for number in SIGNALS:
        signal.signal(number, lambda number, _: handle(number))


def _exit(front: FrontProcess, status: int) -> None:
    front.kill()
    os._exit(status)


@contextlib.contextmanager
def _exiting_at_once(front: FrontProcess) -> Iterator[None]:
    """While the model loads, a signal or the front end's death ends both processes."""
    is_loading = True

    def leave(*_: object) -> None:
        nonlocal is_loading
        is_loading = False
        _exit(front, 0)

    def check(_: object) -> None:
        if is_loading:
            logger.error("The front end's process has ended")
            _exit(front, 1)

    _on_signals(leave)
    front.on_signal = leave
    front.ended.add_done_callback(check)
    try:
        yield
    finally:
        is_loading = False


def _wait_for_drain(events: queue.SimpleQueue[object], first: object) -> None:
    """Wait for the drain or a second signal. A SIGTERM that both processes got counts once."""
    if _next_event(events) == (signal.SIGTERM if first is _PASSED_ON else _PASSED_ON):
        _next_event(events)


def _next_event(events: queue.SimpleQueue[object]) -> object:
    """Wait for an event by polling.

    A signal that reaches another thread does not wake this one, which must run its handler.
    """
    while True:
        with contextlib.suppress(queue.Empty):
            return events.get(timeout=POLL_SECONDS)


def _banner(core: "Core", url: str, options: ServerOptions) -> str:
    ops, limits = core.engine.runner.ops, core.card.limits
    facts = {
        "device": f"{ops.mesh.size} x {ops.mesh.devices.flat[0].device_kind}",
        "dtype": ops.dtype,
        "attention": ", ".join(filter(None, [ops.attention_name, ops.gpu_kernels])),
        "KV cache": f"{limits.kv_cache_tokens:,} tokens",
        "context": f"{limits.max_model_len:,} tokens",
        "batch": f"{limits.max_num_seqs} requests, {limits.max_num_batched_tokens} tokens a step",
    }
    if not limits.num_pages:  # a model for decisions or retrieval
        del facts["KV cache"]
        rows = "questions" if core.card.checkpoint.decision else "inputs"
        facts["batch"] = f"{limits.max_num_seqs} {rows}, {limits.max_num_batched_tokens} tokens"
    facts["access"] = "a key is needed" if options.api_key else "no key is needed"
    if options.enable_admin or options.has_profiler:
        facts["admin"] = "the admin key is needed" if options.admin_key else "no key is needed"
    if draft := core.card.config.draft:
        facts["drafts"] = f"{draft}, up to {limits.max_drafts}, {limits.num_chains - 1} hedges"
    lines = (f"  {name:<10} {value}" for name, value in facts.items())
    return "\n".join([f"Serving {core.card.name} at {url}", *lines])
