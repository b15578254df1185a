"""The core's client: it turns tokens into text and keeps the metrics. It knows no JAX."""

from pathlib import Path

from jaxserve.checkpoint.configs.decision import DECISION_FILE, read_decision_config
from jaxserve.checkpoint.configs.retrieval import Retrieval
from jaxserve.checkpoint.source import read_json
from jaxserve.config import EngineConfig
from jaxserve.frontend.client.pooling import PoolingClient
from jaxserve.frontend.client.streaming import GenerationClient
from jaxserve.link.messages import CoreLink
from jaxserve.text.decision_prompt import read_decision_tokenizer
from jaxserve.text.settings import TextSettings, read_text_settings
from jaxserve.text.tokenizer.tokenizer import Tokenizer, read_tokenizer

__all__ = ["AnyClient", "GenerationClient", "PoolingClient", "connect", "read_text"]

AnyClient = GenerationClient | PoolingClient


def read_text(
    folder: Path,
    config: EngineConfig,
    vocab_size: int,
    retrieval: Retrieval | None,
    template: str | None = None,
) -> TextSettings | Tokenizer:
    """All that a client needs of a model's files."""
    if retrieval and retrieval.kind != "judge":
        return read_tokenizer(folder, for_retrieval=True)
    if (path := folder / DECISION_FILE).exists():
        return read_decision_tokenizer(folder, read_decision_config(read_json(path)))
    return read_text_settings(folder, config, vocab_size, template)


def connect(core: CoreLink, text: TextSettings | Tokenizer | None = None) -> AnyClient:
    """A client for the model that the core has now. It takes over from any earlier one."""
    card = core.card
    own = (
        text
        or card.text
        or read_text(card.folder, card.config, card.arch.vocab_size, card.retrieval, card.template)
    )
    return PoolingClient(core, own) if isinstance(own, Tokenizer) else GenerationClient(core, own)
