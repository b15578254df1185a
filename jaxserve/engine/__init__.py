"""The thread that owns the device: one kind generates, and the other decides."""

import contextlib
import gc

from jaxserve.architectures.decision import DECISION_FILE
from jaxserve.config import EngineConfig
from jaxserve.engine.decisions import DecisionEngine
from jaxserve.engine.generation import Engine
from jaxserve.errors import release_frames
from jaxserve.loading.offloading import forget_programs, offload
from jaxserve.loading.placement import NativeKernelsError
from jaxserve.weights.checkpoint import Checkpoint, read_checkpoint
from jaxserve.weights.source import Source

__all__ = ["AnyEngine", "DecisionEngine", "Engine", "open_engine", "replace_engine"]

AnyEngine = Engine | DecisionEngine


def open_engine(config: EngineConfig) -> AnyEngine:
    """Loads the model, and returns when it is warm."""
    checkpoint = read_checkpoint(Source(config.model, config.revision))
    with contextlib.suppress(NativeKernelsError):
        return _kind(checkpoint)(config, checkpoint)
    gc.collect()
    return _kind(checkpoint)(config, checkpoint)


def replace_engine(old: AnyEngine, config: EngineConfig, checkpoint: Checkpoint) -> AnyEngine:
    """`old` must have no requests. If the new model fails to load, the old one is as it was."""
    kind, limits = _kind(checkpoint), None
    if isinstance(old, kind) and old.shape == (checkpoint.arch, checkpoint.vision):
        limits = old.limits  # they shape the programs, and free memory is never quite the same
    restore = old.between_steps(lambda: offload(old.holders)).result()
    if not limits:
        forget_programs()
    try:
        return kind(config, checkpoint, limits)
    except Exception as error:
        release_frames(error)
        gc.collect()
        for work in (restore, old.restart):
            old.between_steps(work, is_vital=True).result()
        raise


def _kind(checkpoint: Checkpoint) -> type[Engine] | type[DecisionEngine]:
    return DecisionEngine if (checkpoint.folder / DECISION_FILE).exists() else Engine
