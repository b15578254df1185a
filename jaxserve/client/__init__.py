"""The core's client: it turns tokens into text and keeps the metrics. It knows no JAX."""

from jaxserve.client.decisions import DecisionClient
from jaxserve.client.generation import GenerationClient
from jaxserve.messages import CoreLink

__all__ = ["AnyClient", "DecisionClient", "GenerationClient", "connect"]

AnyClient = GenerationClient | DecisionClient


def connect(core: CoreLink) -> AnyClient:
    """A client for the model that the core has now. It takes over from any earlier one."""
    return DecisionClient(core) if core.card.decision else GenerationClient(core)
