"""An LLM serving engine in JAX. Only the names here are public; its modules are private."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxserve.config import VERSION
from jaxserve.request import LoRARequest, SamplingParams

if TYPE_CHECKING:
    from jaxserve.offline.dataset.generator import BatchGenerator
    from jaxserve.offline.llm import LLM
    from jaxserve.training.model import Model

__version__ = VERSION
__all__ = ["LLM", "BatchGenerator", "LoRARequest", "Model", "SamplingParams"]


def __getattr__(name: str) -> Any:
    """Import what needs JAX on first use, so that `--help` does not wait seconds for it."""
    if name == "LLM":
        from jaxserve.offline.llm import LLM

        return LLM
    if name == "BatchGenerator":
        from jaxserve.offline.dataset.generator import BatchGenerator

        return BatchGenerator
    if name == "Model":
        from jaxserve.training.model import Model

        return Model
    if name == "tunix":
        return importlib.import_module("jaxserve.tunix")
    raise AttributeError(f"module 'jaxserve' has no attribute {name!r}")
