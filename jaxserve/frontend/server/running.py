"""A server's life: listen, load the models, serve until a signal or a failure, and shut down."""

import asyncio
import logging
import signal
import sys
from collections import Counter
from collections.abc import Awaitable
from typing import Any

from jaxserve.config import EngineConfig
from jaxserve.frontend.client import AnyClient
from jaxserve.frontend.core_process import CoreProcess
from jaxserve.frontend.server.app import Server
from jaxserve.frontend.server.options import ServerOptions
from jaxserve.link.messages import CoreOptions, ModelPlan, ModelSet
from jaxserve.processes import SIGNALS, SWITCH_SECONDS

logger = logging.getLogger(__name__)

SAME_SIGNAL_SECONDS = 1  # within which a supervisor has signalled all of the server's processes


class _Signals:
    """The signals that the server's processes have had. One that all of them got counts once."""

    def __init__(self, *, has_one_core: bool) -> None:
        self.stop, self.hurry = asyncio.Event(), asyncio.Event()
        self._has_one_core, self._counts = has_one_core, Counter[CoreProcess | None]()
        for number in SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, self._count, None, number)

    def from_core(self, core: CoreProcess, number: int) -> None:
        """A signal to one core among several is for that core, which is then started again."""
        if self._has_one_core:
            self._count(core, number)
        else:
            asyncio.get_running_loop().call_later(SAME_SIGNAL_SECONDS, self._end_core, core)

    def _end_core(self, core: CoreProcess) -> None:
        if not self.stop.is_set():
            core.kill()

    def _count(self, receiver: CoreProcess | None, number: int) -> None:
        self._counts[receiver] += 1
        self.stop.set()
        if number == signal.SIGINT or self._counts[receiver] > 1:
            self.hurry.set()


async def serve(options: ServerOptions, models: ModelSet) -> int:
    """Serve until told to stop, and return the exit status."""
    sys.setswitchinterval(SWITCH_SECONDS)
    num_cores = sum(config.data_parallel_size for config in models.configs)
    server, signals = Server(options), _Signals(has_one_core=num_cores == 1)
    try:
        url = await server.listen()
        await _first(_start(server, options, models, signals), signals.stop.wait())
        if signals.stop.is_set():
            return 0
        print(_banner(server, url, options), flush=True)
        failure = server.models.has_failed
        await _first(signals.stop.wait(), failure.wait())
        if not (signals.hurry.is_set() or failure.is_set()):
            logger.info("Draining for up to %g s", options.drain_seconds)
            await _first(server.drain(options.drain_seconds), signals.hurry.wait(), failure.wait())
        return int(failure.is_set())
    finally:
        signals.stop.set()
        await server.close()


async def _start(
    server: Server, options: ServerOptions, models: ModelSet, signals: _Signals
) -> None:
    def launch(config: EngineConfig) -> CoreProcess:
        traces, rank = options.profile_dir, config.data_parallel_rank
        traces = traces / f"replica-{rank}" if traces and rank else traces
        return CoreProcess(CoreOptions(config, traces, options.enable_admin), signals.from_core)

    plans = [ModelPlan(config, config.model_names[0]) for config in models.configs]
    if len(plans) > 1:
        planner = CoreProcess(models, signals.from_core)
        try:
            plans = await planner.started()
        finally:
            await planner.close()
    await server.models.start(plans, launch, models.max_loaded)


async def _first(*works: Awaitable[Any]) -> None:
    """Wait until one of them has ended, raise what it raised, and cancel the others."""
    tasks = [*map(asyncio.ensure_future, works)]
    done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    await asyncio.gather(*pending, return_exceptions=True)
    for task in done:
        task.result()


def _banner(server: Server, url: str, options: ServerOptions) -> str:
    access = {"access": "a key is needed" if options.needs_key else "no key is needed"}
    if options.enable_admin or options.profile_dir:
        access["admin"] = "the admin key is needed" if options.admin_key else "no key is needed"
    lines = []
    for model in server.models:
        facts = _facts(model.host.service.client) if model.host else {"loaded": "on demand"}
        lines += [f"Serving {model.names[0]} at {url}", *_table(facts)]
    return "\n".join([*lines, *_table(access)])


def _table(facts: dict[str, str]) -> list[str]:
    return [f"  {name:<10} {value}" for name, value in facts.items()]


def _facts(client: AnyClient) -> dict[str, str]:
    limits = client.limits
    facts = {
        **client.card.placement,
        "KV cache": f"{limits.kv_cache_tokens:,} tokens",
        "context": f"{limits.max_model_len:,} tokens",
        "batch": f"{limits.max_num_seqs} requests, {limits.max_num_batched_tokens} tokens a step",
    }
    if not limits.num_pages:  # a model for decisions or retrieval
        del facts["KV cache"]
        rows = "questions" if client.decision else "inputs"
        facts["batch"] = f"{limits.max_num_seqs} {rows}, {limits.max_num_batched_tokens} tokens"
    if (count := client.config.data_parallel_size) > 1:
        facts["replicas"] = f"{count}, each with the above"
    if draft := client.config.draft:
        facts["drafts"] = f"{draft}, up to {limits.max_drafts}, {limits.num_chains - 1} hedges"
    return facts
