"""A host that serves nobody: it holds its part of a model, and launches what the leader does."""

import logging
import os
import signal
import threading
from typing import NoReturn

from jaxserve.config import EngineConfig
from jaxserve.errors import StartError
from jaxserve.processes import SIGNALS

logger = logging.getLogger(__name__)

LEADERS_EXIT_SECONDS = 5


def follow(config: EngineConfig, drain_seconds: float) -> NoReturn:
    """Run until the leader stops. Any failure ends the process, for a supervisor to restart."""
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    is_ready = threading.Event()
    threading.Thread(target=_run, args=(config, is_ready), daemon=True).start()
    if signal.sigwait(SIGNALS) == signal.SIGTERM and is_ready.is_set():
        logger.info("Going on for up to %g s, while host 0 drains", drain_seconds)
        deadline = threading.Timer(drain_seconds + LEADERS_EXIT_SECONDS, os._exit, [0])
        deadline.start()
        signal.sigwait(SIGNALS)
    os._exit(0)


def _run(config: EngineConfig, is_ready: threading.Event) -> NoReturn:
    try:
        import jax

        from jaxserve.core.engine_core import Core
        from jaxserve.core.runtime.compiling.warmup import enable_compile_cache

        enable_compile_cache()
        core = Core(config)
        assert core.hosts
        core.freeze_heap()
        is_ready.set()
        logger.info("Host %d of %d is ready", config.node_rank, config.nnodes)
        failure = core.hosts.follow()
        jax.distributed.shutdown()
        if not failure:
            os._exit(0)
        logger.error("Host 0 has stopped: %s", failure)
    except StartError as error:
        logger.error("%s", " ".join(str(error).split()))
    except BaseException:
        logger.exception("This host has failed, or has lost another")
    os._exit(1)
