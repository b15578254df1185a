"""The process that speaks HTTP and turns tokens into text. Nothing here imports JAX."""
