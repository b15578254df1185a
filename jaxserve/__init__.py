"""An LLM serving engine in JAX. Only the names here are public; its modules are private."""

from typing import TYPE_CHECKING, Any

from jaxserve.config import VERSION
from jaxserve.request import LoRARequest, SamplingParams

if TYPE_CHECKING:
    from jaxserve.offline.llm import LLM
    from jaxserve.training.model import Model

__version__ = VERSION
__all__ = ["LLM", "LoRARequest", "Model", "SamplingParams"]


def __getattr__(name: str) -> Any:
    """Import `LLM` and `Model` on first use, so that `--help` does not wait seconds for JAX."""
    if name == "LLM":
        from jaxserve.offline.llm import LLM

        return LLM
    if name == "Model":
        from jaxserve.training.model import Model

        return Model
    raise AttributeError(f"module 'jaxserve' has no attribute {name!r}")
