"""The engine as a Python object."""

import asyncio
import threading
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, Self, TypeVar

from jaxserve.api.service import Service
from jaxserve.config import DEFAULT_MODEL, EngineConfig
from jaxserve.engine import open_engine
from jaxserve.errors import EngineError

T = TypeVar("T")


class LLM:
    """Loads a model, given as a hub id or a folder. `options` are the engine's flags."""

    def __init__(self, model: Any = DEFAULT_MODEL, **options: Any) -> None:
        self._service: Service | None = Service(open_engine(EngineConfig(str(model), **options)))
        # A loop of its own, so that it also works where one is running, as in a notebook.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="llm", daemon=True)
        self._thread.start()

    def decide(
        self,
        state: Any,
        questions: Mapping[str, Any],
        *,
        images: Sequence[str] | None = None,
        videos: Sequence[str] | None = None,
    ) -> dict[str, Any]:
        """What POST /v1/systemone would answer. A refusal raises a ValueError with its `detail`."""
        fields = {"state": state, "questions": questions, "images": images, "videos": videos}
        return self._call(self._call(self._open.decision(fields)).whole())

    def close(self) -> None:
        """Release the device."""
        service, self._service = self._service, None
        if service:
            service.engine.close()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _open(self) -> Service:
        if self._service is None:
            raise EngineError("this LLM is closed")
        return self._service

    def _call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, this aborts the requests
