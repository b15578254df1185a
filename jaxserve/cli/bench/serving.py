"""A server as `serve` runs it, with its core in this process and its clients in a third."""

import contextlib
import gc
import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxserve.config import EngineConfig
from jaxserve.core.engine.generation import GenerationEngine
from jaxserve.core.engine_core import Core
from jaxserve.errors import StartError
from jaxserve.link.channel import Channel
from jaxserve.link.remote import serve_core, start_peer
from jaxserve.processes import SWITCH_SECONDS, start_module


class Load(NamedTuple):
    clients: int
    num_in: int
    num_out: int
    rounds: int  # requests of each client


@contextlib.contextmanager
def served(config: EngineConfig) -> Iterator[tuple[GenerationEngine, str]]:
    """Serve a model inside the block, and yield its engine and the server's URL."""
    process, connection, bulk = start_peer("jaxserve.cli.bench.front_end", stdout=subprocess.PIPE)
    with process, contextlib.ExitStack() as on_exit:
        on_exit.callback(process.kill)
        core, channel = Core(config), Channel(connection, None)
        on_exit.callback(core.engine.release)
        if not isinstance(core.engine, GenerationEngine):
            raise StartError("this benchmark needs a model that generates")
        serve_core(core, channel, bulk)
        threading.Thread(target=lambda: all(iter(channel.read, False)), daemon=True).start()
        sys.setswitchinterval(SWITCH_SECONDS)
        core.freeze_heap()
        on_exit.callback(gc.unfreeze)
        channel.notify("on_started", core.card)
        assert process.stdout
        if not (url := process.stdout.readline().decode().strip()):
            raise StartError("the benchmark's front end failed to start")
        yield core.engine, url


def run_clients(urls: Sequence[str], load: Load, *flags: str) -> list[dict[str, Any]]:
    """Run `jaxserve bench` and return its result for each server. `flags` may ask for repeats."""
    names = "--concurrency", "--input-len", "--output-len", "--requests-per-client"
    words = [str(word) for pair in zip(names, load, strict=True) for word in pair]
    words += ["--json", "--repeats", "1", *flags, "--url", *urls]
    with start_module("jaxserve", "bench", *words, stdout=subprocess.PIPE) as process:
        # Real clients are on other machines, and take no core from the server when it wants one.
        os.setpriority(os.PRIO_PROCESS, process.pid, 19)
        output, _ = process.communicate()
    if process.returncode:
        raise StartError("the benchmark's clients failed")
    return list(map(json.loads, output.splitlines()))
