"""Answer a batch's rows on engines that are Ray's actors.

Ray places them, carries the rows, and restarts one that dies. The job's own process still reads the
input and writes the output, so each row is written once however often it was sent.
"""

import asyncio
import contextlib
import json
import logging
import os
import secrets
import socket
from collections.abc import Iterator
from typing import Any

from jaxserve.checkpoint.fingerprint import sampled_fingerprint
from jaxserve.checkpoint.source import Source
from jaxserve.config import EngineConfig
from jaxserve.core.runtime.compiling.warmup import enable_compile_cache
from jaxserve.errors import StartError
from jaxserve.frontend.protocols.json_writer import Writer
from jaxserve.frontend.protocols.reply import Json
from jaxserve.offline.batch_engine import Answered, EngineFacts, LocalEngine
from jaxserve.ops.cpu.library import MAX_THREADS
from jaxserve.processes import exported

logger = logging.getLogger(__name__)

MAX_RESTARTS = 3  # of each engine, so that a row which kills engines ends the job
WAIT_SECONDS = 120  # between the lines that say that no engine has started
_PROXY_VARIABLES = "http_proxy", "no_proxy", "NO_PROXY"


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    """Join a Ray cluster. The address "local" starts one that only this job can reach."""
    with contextlib.ExitStack() as stack:
        options: dict[str, Any] = {"logging_level": logging.ERROR}
        if address == "local":
            options |= {"include_dashboard": False, "object_store_memory": 2**30}
            # Ray asks the clouds' metadata servers where it runs, even with its statistics off.
            # A proxy that refuses keeps that request on this machine. Workers get the usual one.
            usual = {name: os.environ[name] for name in _PROXY_VARIABLES if name in os.environ}
            usual.setdefault("http_proxy", os.environ.get("HTTP_PROXY", ""))
            usual.setdefault("no_proxy", usual.setdefault("NO_PROXY", ""))
            options["runtime_env"] = {"env_vars": usual}
            (dead_end := stack.enter_context(socket.socket())).bind(("127.0.0.1", 0))
            variables = {
                **dict.fromkeys(_PROXY_VARIABLES, "localhost"),
                "http_proxy": f"http://127.0.0.1:{dead_end.getsockname()[1]}",
                "RAY_USAGE_STATS_ENABLED": "0",
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which means loopback, on any system
                "RAY_AUTH_MODE": "token",
                "RAY_AUTH_TOKEN": secrets.token_hex(),
            }
        with exported(variables if address == "local" else {}):
            try:
                import ray

                ray.init(address, **options)
            except ImportError:
                raise StartError("--ray needs `pip install jaxserve[ray]`") from None
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise StartError(f"cannot reach Ray at {address}: {error}") from error
        stack.callback(ray.shutdown)
        yield


class EngineActor:
    """An engine in a worker of Ray. It loads when first asked, so also after a restart."""

    def __init__(self, config: EngineConfig, cuts_to_window: bool, weights: str | None) -> None:
        self._arguments, self._weights = (config, cuts_to_window), weights
        self._loading: asyncio.Future[LocalEngine] | None = None

    async def start(self) -> EngineFacts | StartError:
        try:
            return (await self._engine()).facts
        except Exception as error:
            cause = error if isinstance(error, StartError) else repr(error)
            return StartError(f"on {socket.gethostname()}: {cause}")

    async def answer(self, url: str, fields: Json, only_checks: bool) -> Answered:
        try:
            answered = await (await self._engine()).answer(url, fields, only_checks)
        except Exception:  # the engine has stopped, or did not load; a row's own error is a reply
            logger.exception("The engine failed")
            os._exit(1)  # for Ray to restart it
        # A long reply has parts that are made only as it is written.
        return answered._replace(body=json.loads(b"".join(Writer().blocks_here(answered.body))))

    def _engine(self) -> asyncio.Future[LocalEngine]:
        self._loading = self._loading or asyncio.ensure_future(asyncio.to_thread(self._load))
        return self._loading

    def _load(self) -> LocalEngine:
        if _weights_of(self._arguments[0]) != self._weights:
            raise StartError("the model's files differ from those that the job sees")
        enable_compile_cache()
        return LocalEngine(*self._arguments)


class RayEngines:
    """A `BatchEngine` that sends each row to an engine which has room for it."""

    facts: EngineFacts

    def __init__(self, config: EngineConfig, count: int, cuts_to_window: bool) -> None:
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        options = resources(nodes, count, config.tensor_parallel_size)
        logger.info("Asking Ray for %d engines, each with %s", count, options)
        options |= {"max_restarts": MAX_RESTARTS, "max_concurrency": 2**16}
        kind: Any = ray.remote(**options)(EngineActor)
        weights = _weights_of(config)
        self._actors = [kind.remote(config, cuts_to_window, weights) for _ in range(count)]
        self._ray_error, self._task_error = ray.exceptions.RayError, ray.exceptions.RayTaskError
        # An entry for each further row that an engine may take, with the event of its failure.
        self._room: asyncio.Queue[tuple[Any, asyncio.Event] | StartError] = asyncio.Queue()
        self._num_left = count

    async def start(self) -> None:
        """Wait for the first engine. The others join when they are ready."""
        self._keepers = [asyncio.create_task(self._keep(actor)) for actor in self._actors]
        first = asyncio.create_task(self._take_room())
        while not (await asyncio.wait([first], timeout=WAIT_SECONDS))[0]:
            logger.info("No engine is ready yet; `ray status` shows whether they have been placed")
        self._room.put_nowait(first.result())

    async def answer(self, url: str, fields: Json, only_checks: bool = False) -> Answered:
        while True:
            actor, failure = room = await self._take_room()
            try:
                answered = await actor.answer.remote(url, fields, only_checks)
            except self._task_error as error:
                raise StartError(f"a worker failed: {error}; the same command resumes") from error
            except self._ray_error:
                failure.set()
                continue
            except (RecursionError, TypeError) as error:  # the row is nested too deeply to send
                answered = Answered.failure(url, error)
            self._room.put_nowait(room)
            return answered

    async def _take_room(self) -> tuple[Any, asyncio.Event]:
        while not isinstance(room := await self._room.get(), StartError):
            if not room[1].is_set():
                return room
        self._room.put_nowait(room)  # for all others that wait
        raise room

    async def _keep(self, actor: Any) -> None:
        """Offer an engine's room whenever it is up, until Ray gives up on it."""
        try:
            while True:
                facts = await actor.start.options(max_task_retries=-1).remote()
                if isinstance(facts, StartError):
                    return self._room.put_nowait(facts)
                self.facts = facts._replace(num_slots=facts.num_slots * len(self._actors))
                failure = asyncio.Event()
                for _ in range(2 * facts.num_slots):
                    self._room.put_nowait((actor, failure))
                await failure.wait()
                logger.warning("An engine has died, so its rows go to another")
        except Exception as error:
            self._num_left -= 1
            if not self._num_left:
                self._room.put_nowait(StartError(f"no engine is left: {error!s:.500}"))


def resources(nodes: list[dict[str, float]], count: int, num_devices: int) -> dict[str, Any]:
    """What each of `count` engines asks for: its cards, or else an even share of the cores."""

    def num_fitting(name: str, amount: int) -> int:
        return sum(int(node.get(name, 0)) // amount for node in nodes)

    if num_fitting("GPU", 1):
        kind, amounts = "GPU", [num_devices]
    else:
        asked = os.environ.get("OMP_NUM_THREADS", "")
        is_asked = asked.isdecimal() and int(asked)
        kind, amounts = "CPU", [int(asked)] if is_asked else [*range(MAX_THREADS, 0, -1)]
    for amount in (amount for amount in amounts if num_fitting(kind, amount) >= count):
        return {"num_gpus": amount, "num_cpus": 0} if kind == "GPU" else {"num_cpus": amount}
    most = num_fitting(kind, amounts[-1])
    raise StartError(f"--replicas {count} is over the {most} that fit the cluster's {kind}s")


def _weights_of(config: EngineConfig) -> str | None:
    """The digest of a local model. One on the hub is left for the workers to download."""
    is_local = os.path.exists(os.path.expanduser(config.model)) and config.load_format != "dummy"
    return sampled_fingerprint(Source(config.model)) if is_local else None
