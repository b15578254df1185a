"""The core's client. It sends requests, turns tokens into text and keeps the metrics."""

from jaxserve.frontend.client.pooling import PoolingClient
from jaxserve.frontend.client.streaming import GenerationClient
from jaxserve.link.messages import CoreLink, ModelCard
from jaxserve.text.settings import TextSettings, read_model_text
from jaxserve.text.tokenizer.tokenizer import Tokenizer

__all__ = ["AnyClient", "GenerationClient", "PoolingClient", "connect"]

AnyClient = GenerationClient | PoolingClient


def connect(
    core: CoreLink, card: ModelCard, text: TextSettings | Tokenizer | None = None
) -> AnyClient:
    """Make a client for the model that the core has now. It takes over from any earlier one."""
    text = text or card.text or read_model_text(card.checkpoint, card.config)
    if isinstance(text, Tokenizer):
        return PoolingClient(core, card, text)
    return GenerationClient(core, card, text)
