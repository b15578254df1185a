"""The core as its client sees it: the current engine, and every operation on it."""

import contextlib
import gc
import logging
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import jax

from jaxserve.checkpoint.checkpoint import Checkpoint, configured_checkpoint
from jaxserve.checkpoint.fingerprint import sampled_fingerprint
from jaxserve.config import EngineConfig, Limits
from jaxserve.core.engine.generation import GenerationEngine
from jaxserve.core.engine.pooling import PoolingEngine
from jaxserve.core.loading.cluster import join, spans_hosts
from jaxserve.core.loading.loader import load_model
from jaxserve.core.loading.model_worker import GenerationWorker
from jaxserve.core.loading.offloader import forget_programs
from jaxserve.core.runtime.hosts.replay import SeveralHosts
from jaxserve.core.runtime.profiling import Profiler
from jaxserve.errors import EngineError, RequestError, StartError, release_frames
from jaxserve.link.messages import Listener, ModelCard, ignore_output
from jaxserve.ops.cpu.library import NativeKernelsError
from jaxserve.ops.jax_settings import default_jax_settings

logger = logging.getLogger(__name__)

AnyEngine = GenerationEngine | PoolingEngine


@contextlib.contextmanager
def _blamed_on_the_path() -> Iterator[None]:
    try:
        yield
    except (StartError, ValueError, OSError) as error:
        raise RequestError("model_path", " ".join(str(error).split())) from None


class Core:
    """Owns the engine, and replaces it in a swap. It is a `CoreLink` within one process.

    Constructing it loads the model and warms it up. With `takes_updates`, that includes the
    programs of `update_weights`.

    To add an operation, write a method here. A client in either process reaches it with `call`.
    """

    def __init__(
        self, config: EngineConfig, profiler: Profiler | None = None, *, takes_updates: bool = False
    ) -> None:
        self.stopped: Future[EngineError] = Future()  # set if the current engine ends
        self.profiler, self._takes_updates = profiler, takes_updates
        self._is_heap_frozen = False
        self._staged: Any = None
        self._weights_digest: str | None = None
        self._listener: Listener = ignore_output
        self.hosts: SeveralHosts | None = None  # all but the leader's core can only `follow` it
        if spans_hosts(config):
            config, self._takes_updates = join(config, takes_updates)
        checkpoint = configured_checkpoint(config)
        with contextlib.suppress(NativeKernelsError):
            self._adopt(self._start(config, checkpoint), checkpoint)
            return
        gc.collect()
        self._adopt(self._start(config, checkpoint), checkpoint)  # now on XLA's kernels

    def listen(self, listener: Listener) -> None:
        self._listener = self.engine.listener = listener

    def call(self, operation: str, *args: Any) -> Future[Any]:
        """Run an operation on a daemon thread, since an executor's would keep the process alive."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(getattr(self, operation)(*args))
            except BaseException as error:  # a panic in Rust is not an Exception
                future.set_exception(error)

        threading.Thread(target=run, name=operation, daemon=True).start()
        return future

    def replace(self, config: EngineConfig, checkpoint: Checkpoint) -> ModelCard:
        """Swap the model, with no request running. After a StartError the old one still serves."""
        if self.hosts:
            raise StartError("a model on several hosts cannot be swapped; restart them")
        if self._is_heap_frozen:
            gc.unfreeze()  # so that the old model can be collected
        try:
            old = self.engine
            self._adopt(self._load_beside(old, config, checkpoint), checkpoint)
            old.release()
            del old
            gc.collect()
        except (StartError, EngineError):
            raise
        except Exception as error:
            logger.exception("The new model's loader failed")
            raise StartError(repr(error)) from None
        finally:
            if self._is_heap_frozen:
                gc.freeze()
        return self.card

    @default_jax_settings()
    def update_weights(self, source: Any, version: int | None = None) -> int:
        """Replace weights from a tree or a checkpoint's folder, and return their version.

        Requests that are running go on with the KV that they have.
        """
        engine = self.engine
        assert isinstance(engine, GenerationEngine)
        if isinstance(source, str | os.PathLike):
            self.stage_weights(source)
            return self.apply_weights(version)
        version = engine.between_steps(lambda: engine.update_weights(source, version)).result()
        self._weights_digest = f"update {version}"
        return version

    @default_jax_settings()
    def stage_weights(self, folder: str | os.PathLike[str] | None) -> None:
        """Read a checkpoint to the host for `apply_weights`, or with None drop it again."""
        engine = self.engine
        assert isinstance(engine, GenerationEngine)
        self._staged = None
        if folder is not None:
            with _blamed_on_the_path():
                self._staged = engine.worker.read_weights(Path(folder).expanduser())

    def apply_weights(self, version: int | None) -> int:
        tree, self._staged = self._staged, None
        with _blamed_on_the_path():
            return self.update_weights(tree, version)

    def contents(self) -> tuple[str | None, dict[int, bytes]]:
        """A replica's digests of its weights, and of each adapter."""
        adapters = self.engine.adapters if isinstance(self.engine, GenerationEngine) else None
        return self._weights_digest, adapters.digests.copy() if adapters else {}

    def set_paused(self, is_paused: bool) -> None:
        """Stop planning steps, once the running one is committed, or start again."""
        engine = self.engine
        engine.between_steps(lambda: setattr(engine, "is_paused", is_paused)).result()

    def sleep(self, level: int) -> None:
        """Free the pools, and at level 2 the weights. Any requests wait for `wake_up`."""
        engine = self.engine

        def sleep() -> None:
            engine.clear_cache()
            engine.offloader.offload() if level == 2 else engine.offloader.free_pools()
            engine.is_sleeping = True

        engine.between_steps(sleep).result()

    def wake_up(self) -> None:
        offloader = self.engine.offloader

        def wake_up() -> None:
            try:
                offloader.restore()
                self.engine.is_sleeping = False
            except (MemoryError, jax.errors.JaxRuntimeError) as error:
                offloader.free_pools()
                raise EngineError(
                    f"there is too little memory to wake up: {error!s:.300}"
                ) from None

        self.engine.between_steps(wake_up).result()

    def load_adapter(self, name: str, source: Any, adapter_id: int | None = None) -> int:
        """Load an adapter from a path, or within one process from memory, and return its id."""
        if not (isinstance(self.engine, GenerationEngine) and self.engine.adapters):
            raise StartError("adapters need --enable-lora")
        return self.engine.adapters.load(name, source, adapter_id)

    def drop_adapter(self, adapter_id: int) -> None:
        """Unload an adapter. Requests that the engine has already accepted finish with it."""
        if isinstance(self.engine, GenerationEngine) and self.engine.adapters:
            self.engine.adapters.drop(adapter_id)

    def allow_drafts(self, is_allowed: bool) -> None:
        """Turn the drafter off or on again, to compare the speeds."""
        engine = self.engine
        assert isinstance(engine, GenerationEngine)
        speculator = engine.worker.speculator if is_allowed else None
        engine.between_steps(lambda: setattr(engine, "speculator", speculator)).result()

    def start_profile(self) -> None:
        assert self.profiler
        self.profiler.start()

    def stop_profile(self) -> Path:
        assert self.profiler
        return self.profiler.stop()

    def freeze_heap(self) -> None:
        """Hide what is loaded from the garbage collector, whose full pass would stall the steps.

        It changes the whole process, so the server calls it and the library does not.
        """
        self._is_heap_frozen = True
        gc.freeze()

    def close(self) -> None:
        """Stop the engine. Unfinished requests get an error."""
        failure = str(self.stopped.result()) if self.stopped.done() else None
        self.engine.close()
        if self.hosts and self.hosts.is_leader and self.card.config.nnodes > 1:
            self.hosts.close(failure)

    @default_jax_settings()
    def _start(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        limits: Limits | None = None,
        *,
        is_swap: bool = False,
    ) -> AnyEngine:
        """Load a model, start its engine, and check that it answers a request."""
        card, worker = load_model(config, checkpoint, limits, is_swap=is_swap)
        if self._takes_updates and isinstance(worker, GenerationWorker):
            worker.prepare_updates()
        engine = (
            GenerationEngine(card, worker)
            if isinstance(worker, GenerationWorker)
            else PoolingEngine(card, worker)
        )
        if isinstance(hosts := worker.hosts, SeveralHosts):
            self.hosts = hosts
            hosts.leave_lockstep()
        if refusal := self._probe(engine):
            engine.release()
            raise StartError(f"{config.model} cannot answer a request: {refusal}")
        if self.hosts and hosts.is_leader and config.nnodes > 1:
            self.hosts.keep_alive(engine.stop)
        return engine

    def _probe(self, engine: AnyEngine) -> str | None:
        """Have the engine answer a request, and return why it could not, on every host."""
        if self.hosts and not self.hosts.is_leader:
            engine.release()  # its arrays now live as long as the leader's do
            return self.hosts.follow()
        refusal = None
        try:
            engine.answer_probe()
        except EngineError as error:
            refusal = str(error)
        if self.hosts:
            self.hosts.end(refusal)
        return refusal

    def _load_beside(
        self, old: AnyEngine, config: EngineConfig, checkpoint: Checkpoint
    ) -> AnyEngine:
        """Start the new model with the old one offloaded, and bring that back if it fails."""
        # Limits shape the programs, and free memory is never the same twice, so they carry over.
        limits = old.card.limits if self._shape == checkpoint.shape else None
        old.between_steps(old.offloader.offload).result()
        if not limits:
            forget_programs()
        try:
            return self._start(config, checkpoint, limits, is_swap=True)
        except BaseException as error:  # a panic in Rust is not an Exception
            release_frames(error)
            gc.collect()
            for work in (old.offloader.restore, old.clear_cache):
                old.between_steps(work, is_vital=True).result()
            raise

    def _adopt(self, engine: AnyEngine, checkpoint: Checkpoint) -> None:
        """Make `engine` the current one."""
        self.engine, self.card, self._shape = engine, engine.card, checkpoint.shape
        self.submit, self.abort = engine.submit, engine.abort
        has_peers = (
            self.card.config.data_parallel_size > 1 and self.card.config.load_format != "dummy"
        )
        self._weights_digest = sampled_fingerprint(checkpoint.source) if has_peers else None
        engine.listener = self._listener
        engine.stopped.add_done_callback(self._on_engine_stop)

    def _on_engine_stop(self, stopped: Future[EngineError]) -> None:
        if stopped is self.engine.stopped and not self.stopped.done():
            self.stopped.set_result(stopped.result())
