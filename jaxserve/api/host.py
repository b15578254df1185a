"""The model of the moment, and the gate that lets it be swapped between requests."""

import asyncio
import contextlib
import dataclasses
import gc
import logging
from collections.abc import AsyncIterator

from jaxserve.api.schemas import LoadBody
from jaxserve.api.service import Service
from jaxserve.client import AnyClient, connect
from jaxserve.errors import EngineError, RequestError, StartError
from jaxserve.weights.checkpoint import Checkpoint, read_checkpoint
from jaxserve.weights.source import Source

logger = logging.getLogger(__name__)


class Host:
    """Its coroutines belong to one event loop."""

    def __init__(self, engine: AnyClient, *, cuts_to_window: bool = False) -> None:
        self._cuts_to_window = cuts_to_window
        self.stopped = engine.stopped  # which is the core's, and outlasts a swap
        self._turnstile = asyncio.Lock()
        self._num_users = 0
        self._is_drained = asyncio.Event()
        self._is_drained.set()
        self.service = Service(engine, cuts_to_window=cuts_to_window)

    @contextlib.asynccontextmanager
    async def using(self) -> AsyncIterator[Service]:
        """Waits out a swap, and holds off the next."""
        async with self._turnstile:
            self._num_users += 1
            self._is_drained.clear()
        try:
            yield self.service
        finally:
            self._num_users -= 1
            if not self._num_users:
                self._is_drained.set()

    async def load(self, body: LoadBody) -> None:
        """It goes on to its end even if the caller leaves."""
        await asyncio.shield(self._try_load(body))

    async def _try_load(self, body: LoadBody) -> None:
        try:
            await self._load(body)
        except Exception as error:
            cause = " ".join(str(error).split()) if isinstance(error, StartError) else repr(error)
            logger.error("Loading failed: %r", cause, exc_info=not isinstance(error, StartError))
            raise RequestError("model", cause) from None

    async def _load(self, body: LoadBody) -> None:
        config = self.service.engine.config
        name = body.served_model_name or config.served_model_name
        config = dataclasses.replace(
            config, model=body.model, revision=body.revision, served_model_name=name
        )

        def fetch() -> Checkpoint:
            checkpoint = read_checkpoint(Source(config.model, config.revision))
            if config.load_format != "dummy":
                checkpoint.source.weights_folder()
            return checkpoint

        checkpoint = await asyncio.to_thread(fetch)
        async with self.alone():
            core = self.service.engine.core
            await asyncio.to_thread(core.replace, config, checkpoint)
            try:
                engine = await asyncio.to_thread(connect, core)
            except Exception:  # the old tokenizer must not serve the new weights
                self.stopped.set_result(EngineError("the model's files changed during its swap"))
                raise
            self.service = Service(engine, cuts_to_window=self._cuts_to_window)
            gc.collect()  # the old tokenizer and grammars
        logger.info("Now serving %r", engine.model_name)

    @contextlib.asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        """Waits for the requests in flight, and holds off new ones."""
        async with self._turnstile:
            await self._is_drained.wait()
            yield
