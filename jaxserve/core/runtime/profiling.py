"""XLA traces, and the names that a step's parts have in them."""

import threading
from pathlib import Path

import jax

from jaxserve.errors import EngineError, RequestError, StartError

span = jax.profiler.TraceAnnotation
step_span = jax.profiler.StepTraceAnnotation


class Profiler:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser().resolve()
        self.is_on = False
        self._switching = threading.Lock()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StartError(f"--profile-dir {folder}: {error.strerror}") from error

    def start(self) -> None:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # it would slow the host, which is what is being measured
        with self._switching:
            if self.is_on:
                raise RequestError(None, "a trace is being recorded already", status=409)
            jax.profiler.start_trace(self.folder, profiler_options=options)
            self.is_on = True

    def stop(self) -> Path:
        """Write the trace, and return its folder."""
        with self._switching:
            if not self.is_on:
                raise RequestError(None, "no trace is being recorded", status=409)
            self.is_on = False
            try:
                jax.profiler.stop_trace()
            except RuntimeError as error:
                raise EngineError(f"cannot write the trace to {self.folder}: {error}") from error
        return max(self.folder.glob("plugins/profile/*"), key=lambda run: run.stat().st_mtime)
