"""A server as `serve` runs it, with its core in this process and its clients in a third."""

import contextlib
import json
import os
import subprocess
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxserve.cli.front_process import FrontProcess
from jaxserve.config import EngineConfig
from jaxserve.core.engine.generation import GenerationEngine
from jaxserve.core.engine_core import Core
from jaxserve.errors import StartError
from jaxserve.link.messages import ServerOptions
from jaxserve.processes import start_module


class Load(NamedTuple):
    clients: int
    num_in: int
    num_out: int
    rounds: int  # requests of each client


@contextlib.contextmanager
def served(config: EngineConfig) -> Iterator[tuple[GenerationEngine, str]]:
    """Serve a model inside the block, and yield its engine and the server's URL."""
    with FrontProcess(ServerOptions()) as front:
        core = Core(config)
        try:
            if not isinstance(core.engine, GenerationEngine):
                raise StartError("this benchmark needs a model that generates")
            front.attach(core)
            yield core.engine, front.url
        finally:
            core.engine.release()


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
