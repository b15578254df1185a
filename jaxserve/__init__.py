"""An LLM serving engine in JAX. Its public surface is the `jaxserve` command and its routes."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxserve.offline.llm import LLM

__all__ = ["LLM"]


def __getattr__(name: str) -> Any:
    """JAX takes seconds to import, which `--help` should not pay."""
    if name == "LLM":
        from jaxserve.offline.llm import LLM

        return LLM
    raise AttributeError(f"module 'jaxserve' has no attribute {name!r}")
