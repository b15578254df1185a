"""The thread that owns the device: one kind generates, and the other decides."""

from jaxserve.config import EngineConfig
from jaxserve.decision_config import DECISION_FILE
from jaxserve.engine.decisions import DecisionEngine
from jaxserve.engine.generation import Engine
from jaxserve.weights.checkpoint import read_checkpoint
from jaxserve.weights.source import Source

__all__ = ["AnyEngine", "DecisionEngine", "Engine", "open_engine"]

AnyEngine = Engine | DecisionEngine


def open_engine(config: EngineConfig) -> AnyEngine:
    """Loads the model, and returns when it is warm."""
    checkpoint = read_checkpoint(Source(config.model, config.revision))
    kind = DecisionEngine if (checkpoint.folder / DECISION_FILE).exists() else Engine
    return kind(config, checkpoint)
