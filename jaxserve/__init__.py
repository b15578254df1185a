"""An LLM serving engine in JAX. Its public surface is the `jaxserve` command and its routes."""
