"""The engine of the moment, behind the link that a client has to it."""

import contextlib
import functools
import gc
import logging
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import jax

from jaxserve.checkpoint.checkpoint import Checkpoint, configured_checkpoint
from jaxserve.checkpoint.configs.decision import DECISION_FILE
from jaxserve.config import EngineConfig, Limits
from jaxserve.core.engine.adapters import Adapters
from jaxserve.core.engine.generation import GenerationEngine
from jaxserve.core.engine.pooling import PoolingEngine
from jaxserve.core.loading.offloader import forget_programs
from jaxserve.errors import EngineError, StartError, release_frames
from jaxserve.link.messages import CoreOutput, CoreRequest, Listener
from jaxserve.ops.cpu.library import NativeKernelsError
from jaxserve.ops.jax_settings import default_jax_settings

logger = logging.getLogger(__name__)

AnyEngine = GenerationEngine | PoolingEngine


class Core:
    """A `CoreLink`. It loads the model, and is warm when constructed."""

    def __init__(self, config: EngineConfig) -> None:
        self.listener: Listener = lambda _: None
        self.stopped: Future[EngineError] = Future()  # set if the engine of the moment ends
        checkpoint = configured_checkpoint(config)
        self.is_swapping = False
        start = functools.partial(self._start, config, checkpoint)
        with contextlib.suppress(NativeKernelsError):
            self._adopt(start())
            return
        gc.collect()
        self._adopt(start())

    def submit(self, requests: Sequence[CoreRequest]) -> None:
        self.engine.submit(requests)

    def abort(self, request_ids: Sequence[int]) -> None:
        self.engine.abort(request_ids)

    def replace(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self.is_swapping = True
        try:
            old = self.engine
            self._adopt(self._load_beside(old, config, checkpoint))
            old.release()
            del old
            gc.collect()
        except (StartError, EngineError):
            raise
        except Exception as error:
            logger.exception("The new model's loader failed")
            raise StartError(repr(error)) from None
        finally:
            self.is_swapping = False

    def prepare_updates(self) -> None:
        if isinstance(engine := self.engine, GenerationEngine):
            engine.between_steps(engine.worker.prepare_updates).result()

    def update_weights(self, tree: Any) -> None:
        """No request may be running."""
        engine = self.engine
        assert isinstance(engine, GenerationEngine)
        engine.between_steps(functools.partial(engine.worker.replace_weights, tree)).result()

    def sleep(self, level: int) -> None:
        engine = self.engine

        def sleep() -> None:
            engine.restart()
            engine.offloader.offload() if level == 2 else engine.offloader.free_pools()

        engine.between_steps(sleep).result()

    def wake_up(self) -> None:
        offloader = self.engine.offloader

        def wake_up() -> None:
            try:
                offloader.restore()
            except (MemoryError, jax.errors.JaxRuntimeError) as error:
                offloader.free_pools()
                raise EngineError(
                    f"there is too little memory to wake up: {error!s:.300}"
                ) from None

        self.engine.between_steps(wake_up).result()

    def load_adapter(self, name: str, source: Any) -> int:
        return self._adapters.load(name, source)

    def drop_adapter(self, adapter_id: int) -> None:
        if isinstance(self.engine, GenerationEngine) and self.engine.adapters:
            self.engine.adapters.drop(adapter_id)

    @property
    def _adapters(self) -> Adapters:
        if not (isinstance(self.engine, GenerationEngine) and self.engine.adapters):
            raise StartError("adapters need --enable-lora")
        return self.engine.adapters

    def close(self) -> None:
        """Unfinished requests get an error."""
        self.engine.close()

    @default_jax_settings()
    def _start(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        limits: Limits | None = None,
        *,
        is_swap: bool = False,
    ) -> AnyEngine:
        engine = _kind(checkpoint)(config, checkpoint, limits, is_swap=is_swap)
        try:
            engine.begin(self._hear)
        except EngineError as error:
            engine.release()
            raise StartError(f"{config.model} cannot answer a request: {error}") from None
        return engine

    def _load_beside(
        self, old: AnyEngine, config: EngineConfig, checkpoint: Checkpoint
    ) -> AnyEngine:
        """If the new model fails to load, the old one is as it was."""
        kind, limits = _kind(checkpoint), None
        if isinstance(old, kind) and old.shape == checkpoint.shape:
            limits = old.card.limits  # they shape the programs, and free memory is never the same
        old.between_steps(old.offloader.offload).result()
        if not limits:
            forget_programs()
        try:
            return self._start(config, checkpoint, limits, is_swap=True)
        except BaseException as error:  # a panic in Rust is not an Exception
            release_frames(error)
            gc.collect()
            for work in (old.offloader.restore, old.restart):
                old.between_steps(work, is_vital=True).result()
            raise

    def _adopt(self, engine: AnyEngine) -> None:
        self.engine, self.card = engine, engine.card
        engine.stopped.add_done_callback(self._pass_on)

    def _hear(self, output: CoreOutput | EngineError) -> None:
        self.listener(output)

    def _pass_on(self, stopped: Future[EngineError]) -> None:
        if stopped is self.engine.stopped and not self.stopped.done():
            self.stopped.set_result(stopped.result())
            self.listener(stopped.result())


def _kind(checkpoint: Checkpoint) -> type[GenerationEngine] | type[PoolingEngine]:
    retrieves = checkpoint.retrieval and checkpoint.retrieval.kind != "judge"
    return (
        PoolingEngine
        if retrieves or (checkpoint.folder / DECISION_FILE).exists()
        else GenerationEngine
    )
