"""An LLM serving engine in JAX. Its public names are these two; its modules are private."""

from typing import TYPE_CHECKING, Any

from jaxserve.config import VERSION
from jaxserve.request import SamplingParams

if TYPE_CHECKING:
    from jaxserve.offline.llm import LLM

__version__ = VERSION
__all__ = ["LLM", "SamplingParams"]


def __getattr__(name: str) -> Any:
    """JAX takes seconds to import, which `--help` should not pay."""
    if name == "LLM":
        from jaxserve.offline.llm import LLM

        return LLM
    raise AttributeError(f"module 'jaxserve' has no attribute {name!r}")
